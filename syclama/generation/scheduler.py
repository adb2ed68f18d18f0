"""Continuous batching. Each step decodes a token of every answer, and the requests in prefill share the rest evenly."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from sycl_backend import Error, ceil_div
from syclama.generation.admission import Admission
from syclama.generation.checkpoints import Checkpoints
from syclama.generation.job import Ending, Job, JobGroup, by_group
from syclama.generation.pacer import Pacer
from syclama.generation.prefixes import Prefixes
from syclama.runtime.batch import Input, hidden_by_input
from syclama.runtime.engine import Engine
from syclama.runtime.head import Head

# A chat template often rewrites the last few tokens of a prompt when it renders the next turn.
_REWRITTEN_TOKENS = 8
# A cancelled prompt is kept from this many tokens on, since its client may well ask again.
_WORTH_RESUMING = 256
# While answers are being decoded, prefill gets one of this many pieces of a batch, so that they stay fluent.
_PIECES = 4


class Drafter(Protocol):
    def propose(self, job: Job, most: int) -> list[int]: ...


class _Work(NamedTuple):
    """One job's rows in a batch, of which `draft` are the last."""

    batch: Input
    draft: list[int]


def _split_evenly(budget: int, wanted: Mapping[JobGroup, int]) -> dict[JobGroup, int]:
    """Give each an equal share. What one does not want goes to the others."""
    shares: dict[JobGroup, int] = {}
    for group in sorted(wanted, key=wanted.__getitem__):
        shares[group] = min(wanted[group], budget // (len(wanted) - len(shares)))
        budget -= shares[group]
    return shares


class Scheduler:
    """Runs the jobs in `waiting`, one batch a step. One thread uses it at a time, which a `Loop` sees to."""

    def __init__(
        self,
        engine: Engine,
        drafter: Drafter | Head | None = None,
        rewritten: int = _REWRITTEN_TOKENS,
        host_bytes: int = 0,
    ) -> None:
        self.engine = engine
        self.drafter = drafter
        self._network = engine.layout.network
        self._settings = engine.layout.settings
        self.head = drafter if isinstance(drafter, Head) else None
        self.pacer = Pacer(self._settings.n_draft) if drafter and self._settings.n_draft else None
        self.prefixes = Prefixes(engine, self.head, host_bytes)
        self.totals = Counter[str]()
        self._checkpoints = Checkpoints(engine, self.prefixes, rewritten)
        self._admission = Admission(engine, self.prefixes, self._checkpoints, self.totals)
        self.waiting = self._admission.waiting
        self.running = self._admission.running
        self._logits = np.empty((0, self._network.n_logits), np.float32)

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
            if job.asked_to_end or job.group.is_abandoned:
                self.end(job, job.asked_to_end or "cancelled")

    def step(self) -> None:
        try:
            self._step()
        except BaseException:  # Whatever a callback raises, every job must have a token left to go on from.
            for job in self.running:
                self.engine.truncate(len(job.tokens) - 1, job.seq)
            raise

    def _step(self) -> None:
        self.end_those_asked()
        began = perf_counter()
        if self.waiting:
            self._admission.admit(self._prefill_budget(self._decoding()))
        decoding = self._decoding()
        prefill = self._prefill_counts(decoding)
        drafting_began = perf_counter()
        drafts = self._drafts(decoding, self._settings.n_ubatch - sum(prefill.values()))
        drafted = perf_counter()
        # Drafts come first, since a recurrent state can go back only within a batch's first rows.
        work = {job: self._work(job, 1, drafts.get(job, [])) for job in decoding}
        work |= {job: self._work(job, count, []) for job, count in prefill.items()}
        self._run(work, began)
        if self.pacer and work and not prefill:
            lengths = [len(part.draft) for part in work.values()]
            self.pacer.time(lengths, drafted - drafting_began, perf_counter() - drafted)

    def _decoding(self) -> list[Job]:
        return [job for job in self.running if self._admission.is_decoding(job)]

    def _prefill_budget(self, decoding: list[Job]) -> int:
        n_ubatch = self._settings.n_ubatch
        if not decoding:
            return n_ubatch
        n_prefilling = len(self.running) - len(decoding)
        return min(max(ceil_div(n_ubatch, _PIECES), n_prefilling), n_ubatch - len(decoding))

    def _prefill_counts(self, decoding: list[Job]) -> dict[Job, int]:
        """Return how many tokens of each prompt this step takes. A request spends its share on its jobs in order."""
        if len(decoding) == len(self.running):
            return {}
        wanted = {}
        for job in self.running:
            if job not in decoding:
                length = self.engine.length(job.seq)
                wanted[job] = self._checkpoints.next_pause(job, length) - length
        totals = {group: sum(wanted[job] for job in jobs) for group, jobs in by_group(wanted).items()}
        shares = _split_evenly(self._prefill_budget(decoding), totals)
        counts = {}
        for job in wanted:
            if count := min(wanted[job], shares[job.group]):
                counts[job] = count
                shares[job.group] -= count
        return counts

    def _drafts(self, jobs: list[Job], n_rows: int) -> dict[Job, list[int]]:
        """The jobs' own tokens and their drafts have `n_rows` of the batch."""
        if not self.drafter or not jobs:
            return {}
        most = self.pacer.length(len(jobs)) if self.pacer else self._settings.n_draft or self._settings.n_ubatch
        most = min(most, n_rows // len(jobs) - 1)
        counts = {job: count for job in jobs if (count := min(most, job.room(self._settings.n_ctx) - 1)) > 0}
        if not isinstance(self.drafter, Head):
            return {job: self.drafter.propose(job, count) for job, count in counts.items()}
        drafts = self.drafter.draft({job.seq: job.tokens for job in counts}, {job.seq: n for job, n in counts.items()})
        return {job: drafts[job.seq] for job in counts}

    def _work(self, job: Job, count: int, draft: list[int]) -> _Work:
        start = self.engine.length(job.seq)
        tokens = job.tokens[start : start + count] + draft
        n_wanted, n_silent = job.wants(start, start + count)
        if self.head and self.head.has_cache and job.generates:
            n_silent = count - n_wanted
        positions = job.positions(start, start + len(tokens))
        return _Work(Input(tokens, positions, n_wanted + len(draft), job.seq, n_silent), draft)

    def _make_room(self, work: dict[Job, _Work]) -> None:
        """Finished sequences give up their pages first. Then jobs are preempted, and leave `work`."""
        while work and not self.engine.has_room({job.seq: len(part.batch.tokens) for job, part in work.items()}):
            if self.prefixes.kept:
                self.prefixes.drop_oldest()
            else:
                work.pop(self._admission.evict(), None)

    def _run(self, work: dict[Job, _Work], began: float) -> None:
        self._make_room(work)
        if not work:
            return
        batch = [part.batch for part in work.values()]
        try:
            logits, hidden = self._forward(batch)
        except Error as error:
            return self._run_apart(work, began, error)
        if hidden is not None:
            for job, each, rows in zip(work, batch, hidden_by_input(batch, hidden), strict=True):
                self._take_hidden(job, each, rows)
        for job, (each, draft) in work.items():
            job.n_evaluated = self.engine.length(job.seq)
            job.paths.update(dict.fromkeys(self.engine.latest_paths))
            job.times.setdefault("began", began)
            if job.n_evaluated >= job.n_prompt and "read" not in job.times:
                job.times["read"] = perf_counter()
            try:
                self._advance(job, logits[: each.n_wanted], draft)
            except Error as error:
                self.fail(job, error)
            logits = logits[each.n_wanted :]

    def _run_apart(self, work: dict[Job, _Work], began: float, error: Error) -> None:
        """The batch was refused, as an attention path may do. Only a job that is refused by itself fails."""
        for job, part in work.items():
            if len(work) == 1:
                self.fail(job, error)
            elif job in self.running:
                self._run({job: part}, began)

    def _forward(self, batch: list[Input]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the wanted logits, and the hidden states if anything needs them."""
        n_wanted = sum(each.n_wanted for each in batch)
        n_silent = sum(each.n_silent for each in batch)
        if n_wanted > len(self._logits):
            self._logits = np.empty((n_wanted, self._network.n_logits), np.float32)
        logits = self._logits[:n_wanted]
        hidden = None
        if self.head or n_silent:
            hidden = np.empty((n_wanted + n_silent, self._network.width), np.float32)
            self.engine.forward(batch, logits, hidden)
        else:
            self.engine.forward(batch, logits)
        if self._network.generates:
            logits[:, self._network.suppressed] = -np.inf
        return logits, hidden

    def _take_hidden(self, job: Job, evaluated: Input, rows: np.ndarray) -> None:
        start = self.engine.length(job.seq) - len(evaluated.tokens)
        job.take_hidden(start, rows)
        if self.head and job.generates:
            self.head.follow(job.seq, start, list(evaluated.tokens), rows)

    def _advance(self, job: Job, logits: np.ndarray, draft: list[int]) -> None:
        """Each token is sampled as it would be with no draft, so a draft changes only how many a step yields."""
        if not job.generates:
            for row in logits:
                job.choose(row, self._settings.n_ctx)
            if not self._admission.n_pending(job):
                self.end(job, "stop")
            return
        if not job.n_generated:
            self._checkpoints.keep_if_reached(job)
        ending = None
        before = len(job.tokens)
        accepted = 0
        for row, guess in zip(logits, [*draft, None], strict=False):
            ending = job.choose(row, self._settings.n_ctx)
            if job.error:
                ending = "error"
            if ending or job.tokens[-1] != guess:
                break
            accepted += 1
        job.n_drafted += len(draft)
        job.n_accepted += accepted
        self.totals["generated_tokens"] += len(job.tokens) - before
        self.totals["drafted_tokens"] += len(draft)
        self.totals["accepted_tokens"] += accepted
        if self.pacer:
            self.pacer.judge(accepted if ending else len(draft), accepted)
        if accepted < len(draft):
            self.engine.truncate(before + accepted, job.seq)
        if ending:
            self.end(job, ending)

    def fail(self, job: Job, error: Exception) -> None:
        job.error = error
        self.end(job, "error")

    def end(self, job: Job, ending: Ending) -> None:
        self._admission.remove(job)
        is_resumable = ending == "cancelled" and min(job.n_evaluated, job.n_prompt) >= _WORTH_RESUMING
        if job.generates and (ending in ("stop", "length") or is_resumable):
            self._checkpoints.keep_whole(job)
        else:
            self.engine.free(job.seq)
        self._checkpoints.forget(job)
        job.times["ended"] = perf_counter()
        job.ending = ending
        try:
            job.on_end()
        except Error as error:
            job.error = job.error or error
            job.ending = "error"
            with suppress(Error):
                job.on_end()  # Its caller has yet to hear of the end.
