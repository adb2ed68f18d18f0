"""Continuous batching. Each step takes one token of every job that is generating, and a piece of the prompts."""

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np

from sycl_backend import Error, ceil_div
from syclama.generation.job import Ending, Job, new_sequence
from syclama.generation.prefixes import Prefixes, common_length
from syclama.runtime.batch import Input
from syclama.runtime.engine import Engine
from syclama.runtime.states import PAGE_SIZE

# A chat template often rewrites the last few tokens of a prompt when it renders the next turn.
_REWRITTEN_TOKENS = 8
_PIECES = 4  # into which a batch of prompt is cut while others are generating


class Drafter(Protocol):
    def propose(self, job: Job, most: int) -> list[int]: ...


class _Work(NamedTuple):
    batch: Input
    draft: list[int]


class Scheduler:
    def __init__(self, engine: Engine, drafter: Drafter | None = None, rewritten: int = _REWRITTEN_TOKENS) -> None:
        self.engine, self.drafter, self._rewritten = engine, drafter, rewritten
        self._layout, self._settings = engine.layout, engine.layout.settings
        self.prefixes = Prefixes(engine)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # the oldest first
        self.totals = Counter[str]()
        self._snapshots: dict[Job, Hashable] = {}
        self._logits = np.empty((0, self._layout.network.n_vocab), np.float32)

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
        work = self._gather()
        while work and not self.engine.has_room({job.seq: len(part.batch.tokens) for job, part in work.items()}):
            self._make_room(work)
        if not work:
            return
        n_wanted = sum(part.batch.n_wanted for part in work.values())
        if n_wanted > len(self._logits):
            self._logits = np.empty((n_wanted, self._logits.shape[1]), np.float32)
        logits = self._logits[:n_wanted]
        try:
            self.engine.forward([part.batch for part in work.values()], logits)
        except Error as error:
            return self.fail([*work][-1], error)  # the newest prompt is what a path may refuse
        logits[:, self._layout.network.suppressed] = -np.inf
        for job, (batch, draft) in work.items():
            job.n_evaluated = self.engine.length(job.seq)
            try:
                self._advance(job, logits[: batch.n_wanted], draft)
            except Error as error:
                self.fail(job, error)
            logits = logits[batch.n_wanted :]

    def _gather(self) -> dict[Job, _Work]:
        work, budget = {}, self._settings.n_ubatch
        generating = [job for job in self.running if job.n_generated and self._pending(job) == 1][:budget]
        for job in generating:
            most = min(budget // len(generating), job.room(self._settings.n_ctx)) - 1
            draft = self.drafter.propose(job, most) if self.drafter and most > 0 else []
            work[job] = self._work(job, 1, draft)
        if generating:
            budget = min(budget - sum(len(part.batch.tokens) for part in work.values()), ceil_div(budget, _PIECES))
        prompting = deque(job for job in self.running if job not in work)
        while budget > 0 and (taken := prompting.popleft() if prompting else self._admit()):
            length, pause = self.engine.length(taken.seq), self._pause(taken)
            count = min(budget, (pause if length < pause else len(taken.tokens)) - length)
            work[taken], budget = self._work(taken, count, []), budget - count
        return work

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - self.engine.length(job.seq)

    def _work(self, job: Job, count: int, draft: list[int]) -> _Work:
        start = self.engine.length(job.seq)
        tokens, reaches_end = job.tokens[start : start + count] + draft, start + count == len(job.tokens)
        return _Work(
            Input(tokens, job.positions(start, start + len(tokens)), reaches_end * (1 + len(draft)), job.seq), draft
        )

    def _pause(self, job: Job) -> int:
        """The length at which the prompt's cache is kept. A sequence that cannot go back is kept a little early."""
        worth_it = job.on_prompt or (self._settings.n_slots and job.n_prompt > PAGE_SIZE)
        return max(job.n_prompt - self._rewritten, 1) if worth_it and not self.engine.rewinds else job.n_prompt

    def _admit(self) -> Job | None:
        if not self.waiting or len(self.running) >= max(self._settings.n_slots, 1):
            return None
        job, engine = self.waiting[0], self.engine
        if job.is_lent:
            self.running.append(self.waiting.popleft())
            return job
        tokens = np.array(job.tokens, np.int32)
        running = {other: np.array(other.tokens, np.int32) for other in self.running}
        length, source = self.prefixes.best(tokens, ((other.seq, theirs) for other, theirs in running.items()))
        for other, theirs in running.items():
            coming = min(common_length(tokens, theirs), self._pause(other))
            if coming >= max(length, engine.length(other.seq)) + PAGE_SIZE:
                return None  # it is about to evaluate what this one needs
        if length > engine.length(job.seq):
            engine.free(job.seq)
            engine.fork(source, job.seq)
            engine.truncate(length, job.seq)
        if self.running and not engine.could_hold({each.seq: self._pending(each) for each in (*self.running, job)}):
            engine.free(job.seq)
            return None
        self.prefixes.touch(source if length else None)
        if length >= self._pause(job) and not self.engine.rewinds:
            self._snapshots[job] = source
        if job.n_cached is None:
            job.n_cached = engine.length(job.seq)
            self.totals.update(prompt_tokens=job.n_prompt, cached_tokens=job.n_cached)
        self.running.append(self.waiting.popleft())
        return job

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
        if not job.n_generated and self.engine.length(job.seq) == self._pause(job):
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
        if accepted < len(draft):
            self.engine.truncate(before + accepted, job.seq)
        if ending:
            self.end(job, ending)

    def _keep_prompt(self, job: Job) -> None:
        if job.on_prompt:
            job.on_prompt()
        if self._settings.n_slots and not self.engine.rewinds:
            self._snapshots[job] = seq = new_sequence()
            self.engine.fork(job.seq, seq)
            self.prefixes.keep(seq, job.tokens)

    def fail(self, job: Job, error: Exception) -> None:
        job.error = error
        self.end(job, "error")

    def end(self, job: Job, ending: Ending) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        snapshot = self._snapshots.pop(job, None)
        if ending in ("stop", "length") and not job.is_lent:
            self.prefixes.keep(job.seq, job.tokens, beside=snapshot)
        elif not job.is_lent:
            self.engine.free(job.seq)
        job.ending = ending
        job.on_end()
