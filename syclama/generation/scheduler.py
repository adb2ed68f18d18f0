"""Continuous batching. Each step takes one token of every job that is generating, and a piece of the prompts."""

from collections import Counter, deque
from collections.abc import Hashable
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from sycl_backend import Error, ceil_div
from syclama.generation.job import Ending, Job, new_sequence
from syclama.generation.pacer import Pacer
from syclama.generation.prefixes import WORTH_KEEPING, Prefixes, Rank, common_length
from syclama.runtime.batch import Input, hidden_by_input
from syclama.runtime.engine import Engine
from syclama.runtime.head import Head
from syclama.runtime.states import PAGE_SIZE

# A chat template often rewrites the last few tokens of a prompt when it renders the next turn.
_REWRITTEN_TOKENS = 8
_WORTH_RESUMING = 256  # tokens of a prompt whose client has left, and may well ask again
_PIECES = 4  # into which a batch of prompt is cut while others are generating


class Drafter(Protocol):
    def propose(self, job: Job, most: int) -> list[int]: ...


class _Work(NamedTuple):
    batch: Input
    draft: list[int]


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        drafter: Drafter | Head | None = None,
        rewritten: int = _REWRITTEN_TOKENS,
        host_bytes: int = 0,
    ) -> None:
        self.engine, self.drafter, self._rewritten = engine, drafter, rewritten
        self._layout, self._settings = engine.layout, engine.layout.settings
        self.head = drafter if isinstance(drafter, Head) else None
        self.pacer = Pacer(self._settings.n_draft) if drafter and self._settings.n_draft else None
        self.prefixes = Prefixes(engine, self.head, host_bytes)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self.totals = Counter[str]()
        self._snapshots: dict[Job, Hashable] = {}
        self._logits = np.empty((0, self._layout.network.n_logits), np.float32)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def finish(self, job: Job) -> None:
        """Run `job` to its end, and raise what it failed with."""
        self.waiting.append(job)
        try:
            while not job.ending:
                self.step()
        finally:
            if job in (*self.running, *self.waiting):
                self.end(job, "cancelled")
        if job.error:
            raise job.error

    def end_those_asked(self) -> None:
        for job in (*self.running, *self.waiting):
            if job.asked_to_end:
                self.end(job, job.asked_to_end)

    def step(self) -> None:
        try:
            self._step()
        except BaseException:  # an interrupt must leave every job a token to go on from
            for job in self.running:
                self.engine.truncate(len(job.tokens) - (not job.is_lent), job.seq)
            raise

    def _step(self) -> None:
        self.end_those_asked()
        began = perf_counter()
        work = self._gather()
        drafted = perf_counter()
        while work and not self.engine.has_room({job.seq: len(part.batch.tokens) for job, part in work.items()}):
            self._make_room(work)
        if not work:
            return
        n_wanted = sum(part.batch.n_wanted for part in work.values())
        if n_wanted > len(self._logits):
            self._logits = np.empty((n_wanted, self._logits.shape[1]), np.float32)
        logits, only_generating = (
            self._logits[:n_wanted],
            all(job.n_generated and len(part.batch.tokens) == part.batch.n_wanted for job, part in work.items()),
        )
        try:
            self._forward(work, logits)
        except Error as error:
            return self.fail([*work][-1], error)  # the newest prompt is what a path may refuse
        if self._layout.network.generates:
            logits[:, self._layout.network.suppressed] = -np.inf
        for job, (batch, draft) in work.items():
            job.n_evaluated = self.engine.length(job.seq)
            job.paths.update(dict.fromkeys(self.engine.latest_paths))
            job.times.setdefault("began", began)
            if job.n_evaluated >= job.n_prompt and "read" not in job.times:
                job.times["read"] = perf_counter()
            try:
                self._advance(job, logits[: batch.n_wanted], draft)
            except Error as error:
                self.fail(job, error)
            logits = logits[batch.n_wanted :]
        if self.pacer and only_generating:
            self.pacer.time([len(part.draft) for part in work.values()], drafted - began, perf_counter() - drafted)

    def _forward(self, work: dict[Job, _Work], logits: np.ndarray) -> None:
        batch = [part.batch for part in work.values()]
        if not self.head and not any(each.n_silent for each in batch):
            return self.engine.forward(batch, logits)
        hidden = np.empty(
            (sum(each.n_wanted + each.n_silent for each in batch), self._layout.network.width), np.float32
        )
        self.engine.forward(batch, logits, hidden)
        for job, each, rows in zip(work, batch, hidden_by_input(batch, hidden), strict=True):
            job.take_hidden(start := self.engine.length(job.seq) - len(each.tokens), rows)
            if self.head and job.generates:
                self.head.follow(job.seq, start, list(each.tokens), rows)

    def _drafts(self, jobs: list[Job]) -> dict[Job, list[int]]:
        if not self.drafter or not jobs:
            return {}
        most = self.pacer.length(len(jobs)) if self.pacer else self._settings.n_draft or self._settings.n_ubatch
        most = min(most, self._settings.n_ubatch // len(jobs) - 1)
        counts = {job: count for job in jobs if (count := min(most, job.room(self._settings.n_ctx) - 1)) > 0}
        if not isinstance(self.drafter, Head):
            return {job: self.drafter.propose(job, count) for job, count in counts.items()}
        drafts = self.drafter.draft({job.seq: job.tokens for job in counts}, {job.seq: n for job, n in counts.items()})
        return {job: drafts[job.seq] for job in counts}

    def _gather(self) -> dict[Job, _Work]:
        budget = self._settings.n_ubatch
        generating = [job for job in self.running if job.n_generated and self._pending(job) == 1][:budget]
        drafts = self._drafts(generating)
        work = {job: self._work(job, 1, drafts.get(job, [])) for job in generating}
        if generating:
            budget = min(budget - sum(len(part.batch.tokens) for part in work.values()), ceil_div(budget, _PIECES))
        prompting = deque(job for job in self.running if job not in work)
        while budget > 0 and (taken := prompting.popleft() if prompting else self._admit(budget)):
            length = self.engine.length(taken.seq)
            pauses = (pause for pause in (self._pause(taken), *taken.checkpoints) if pause > length)
            count = min(budget, min(pauses, default=len(taken.tokens)) - length)
            work[taken], budget = self._work(taken, count, []), budget - count
        return work

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - self.engine.length(job.seq)

    def _work(self, job: Job, count: int, draft: list[int]) -> _Work:
        start = self.engine.length(job.seq)
        tokens, (n_wanted, n_silent) = job.tokens[start : start + count] + draft, job.wants(start, start + count)
        if self.head and self.head.has_cache and job.generates:
            n_silent = count - n_wanted
        positions = job.positions(start, start + len(tokens))
        return _Work(Input(tokens, positions, n_wanted + len(draft), job.seq, n_silent), draft)

    def _pause(self, job: Job) -> int:
        """The length at which the prompt's cache is kept. A sequence that cannot go back is kept a little early."""
        worth_it = job.on_prompt or (self._settings.n_slots and job.n_prompt > PAGE_SIZE and job.generates)
        return max(job.n_prompt - self._rewritten, 1) if worth_it and not self.engine.rewinds else job.n_prompt

    def _admit(self, budget: int) -> Job | None:
        if not self.waiting or len(self.running) >= max(self._settings.n_slots, 1):
            return None
        job, engine = self.waiting[0], self.engine
        if not job.generates and self.running and job.n_prompt > budget:
            return None  # an encoder must see a text whole, and a decoder loses little by it
        if job.is_lent or not job.generates:
            self.running.append(self.waiting.popleft())
            return job
        tokens = np.array(job.tokens, np.int32)
        running = {other: np.array(other.tokens, np.int32) for other in self.running if other.generates}
        length, source = self.prefixes.best(tokens, ((other.seq, theirs) for other, theirs in running.items()))
        for other, theirs in running.items():
            coming = min(common_length(tokens, theirs), self._pause(other))
            if coming >= max(length, engine.length(other.seq)) + PAGE_SIZE:
                return None  # it is about to evaluate what this one needs
        if length > engine.length(job.seq):
            engine.free(job.seq)
            self.prefixes.give(source, job.seq, length)
        if self.running and not engine.could_hold({each.seq: self._pending(each) for each in (*self.running, job)}):
            engine.free(job.seq)
            return None
        self.prefixes.touch(source if length else None)
        if length >= self._pause(job) and not self.engine.rewinds:
            self._snapshots[job] = source
        self._choose_checkpoints(job, tokens, source if length else None)
        if job.n_cached is None:
            job.n_cached = engine.length(job.seq)
            self.totals.update(prompt_tokens=job.n_prompt, cached_tokens=job.n_cached)
        self.running.append(self.waiting.popleft())
        return job

    def _choose_checkpoints(self, job: Job, tokens: np.ndarray, source: Hashable) -> None:
        """Those that it asks for, and where it has parted from another sequence that could not go back there."""
        wanted, job.checkpoints = job.checkpoints, {}
        if self.engine.rewinds or not self._settings.n_slots or not self._rewritten:
            return
        start, pause = self.engine.length(job.seq), self._pause(job)
        if start + WORTH_KEEPING <= (shared := self.prefixes.longest_shared(tokens)) < pause - WORTH_KEEPING:
            wanted = wanted | {shared: Rank.BRANCH}
        previous = start
        for length, rank in sorted((min(length, pause), rank) for length, rank in wanted.items()):
            if length == pause or (length >= previous + WORTH_KEEPING // 3 and length >= WORTH_KEEPING):
                job.checkpoints[previous := length] = rank
            elif start <= length and previous == start:
                self.prefixes.promote(source, rank)
            elif previous in job.checkpoints:
                job.checkpoints[previous] = max(job.checkpoints[previous], rank)

    def _make_room(self, work: dict[Job, _Work]) -> None:
        """Finished sequences go first. Then the newest job waits, and is evaluated again when there is room."""
        if self.prefixes.kept:
            return self.prefixes.drop_oldest()
        assert len(self.running) > 1, "a layout holds any one sequence"
        job = self.running.pop()
        work.pop(job, None)
        self.engine.free(job.seq)
        self.waiting.appendleft(job)
        self.totals["preemptions"] += 1

    def _advance(self, job: Job, logits: np.ndarray, draft: list[int]) -> None:
        """Each token is sampled as it would be with no draft, so a draft changes only how many a step yields."""
        if not job.generates:
            for row in logits:
                job.choose(row, self._settings.n_ctx)
            return None if self._pending(job) else self.end(job, "stop")
        if not job.n_generated and job.n_evaluated in (self._pause(job), *job.checkpoints):
            self._keep_prompt(job)
        ending, before, accepted = None, len(job.tokens), 0
        for row, guess in zip(logits, [*draft, None], strict=False):
            if (ending := job.choose(row, self._settings.n_ctx)) or job.tokens[-1] != guess:
                break
            accepted += 1
        job.n_drafted, job.n_accepted = job.n_drafted + len(draft), job.n_accepted + accepted
        self.totals.update(
            generated_tokens=len(job.tokens) - before, drafted_tokens=len(draft), accepted_tokens=accepted
        )
        if self.pacer:
            self.pacer.judge(accepted if ending else len(draft), accepted)
        if accepted < len(draft):
            self.engine.truncate(before + accepted, job.seq)
        if ending:
            self.end(job, ending)

    def _keep_prompt(self, job: Job) -> None:
        if job.on_prompt and job.n_evaluated == self._pause(job):
            job.on_prompt()
        if self._settings.n_slots and not self.engine.rewinds:
            self._snapshots[job] = seq = new_sequence()
            self.engine.fork(job.seq, seq)
            self.prefixes.keep(seq, job.tokens, rank=job.checkpoints.get(job.n_evaluated, Rank.PLAIN))

    def fail(self, job: Job, error: Exception) -> None:
        job.error = error
        self.end(job, "error")

    def end(self, job: Job, ending: Ending) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        snapshot = self._snapshots.pop(job, None)
        resumable = ending == "cancelled" and min(job.n_evaluated, job.n_prompt) >= _WORTH_RESUMING
        if job.generates and not job.is_lent and (ending in ("stop", "length") or resumable):
            self.prefixes.keep(job.seq, job.tokens, beside=snapshot)
        elif not job.is_lent:
            self.engine.free(job.seq)
        job.ending, job.times["ended"] = ending, perf_counter()
        job.on_end()
