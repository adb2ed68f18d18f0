"""Where a prompt is kept for later requests, on a model whose window or recurrent state cannot go back at will."""

from collections.abc import Hashable

from syclama.generation.job import Job, new_sequence
from syclama.generation.prefixes import WORTH_KEEPING, Prefixes, Rank
from syclama.runtime.engine import Engine
from syclama.runtime.states import PAGE_SIZE


class Checkpoints:
    """Chooses the lengths at which a job's prefill pauses, and keeps a copy of its sequence at each."""

    def __init__(self, engine: Engine, prefixes: Prefixes, n_rewritten: int) -> None:
        """The next request may differ in the last `n_rewritten` tokens of a prompt."""
        self._engine = engine
        self._prefixes = prefixes
        self._n_rewritten = n_rewritten
        self._keeps_copies = bool(engine.layout.settings.n_slots) and not engine.rewinds
        self._latest: dict[Job, Hashable] = {}  # Each job's latest copy, which its whole sequence must not replace.

    def last(self, job: Job) -> int:
        """Return the length at which the prompt is kept: a little early, if the sequence cannot go back."""
        is_worth_a_copy = self._keeps_copies and job.n_prompt > PAGE_SIZE and job.generates
        if not self._engine.rewinds and (job.on_prompt or is_worth_a_copy):
            return max(job.n_prompt - self._n_rewritten, 1)
        return job.n_prompt

    def next_pause(self, job: Job, length: int) -> int:
        """Return how far one batch may take a job that has `length` tokens in the cache."""
        pauses = [pause for pause in (self.last(job), *job.checkpoints) if pause > length]
        return min(pauses, default=len(job.tokens))

    def plan(self, job: Job, source: Hashable) -> None:
        """Choose the checkpoints of a job that starts from a prefix of `source`.

        They are those that it asks for, and the place where it parts from a sequence that could not go back there.
        """
        wanted = job.checkpoints
        job.checkpoints = {}
        if not self._keeps_copies or job.n_generated:
            return
        start = self._engine.length(job.seq)
        last = self.last(job)
        if start >= last:
            self._latest.setdefault(job, source)
        if not self._n_rewritten:
            return
        shared = self._prefixes.longest_shared(job.token_array())
        if start + WORTH_KEEPING <= shared < last - WORTH_KEEPING:
            wanted = wanted | {shared: Rank.BRANCH}
        previous = start
        for length, rank in sorted((min(length, last), rank) for length, rank in wanted.items()):
            if length == last or (length >= previous + WORTH_KEEPING // 3 and length >= WORTH_KEEPING):
                job.checkpoints[length] = rank
                previous = length
            elif start <= length and previous == start:
                self._prefixes.promote(source, rank)
            elif previous in job.checkpoints:
                job.checkpoints[previous] = max(job.checkpoints[previous], rank)

    def keep_if_reached(self, job: Job) -> None:
        """Call after each batch of a job's prefill."""
        is_last = job.n_evaluated == self.last(job)
        if is_last and job.on_prompt:
            job.on_prompt()
        if self._keeps_copies and (is_last or job.n_evaluated in job.checkpoints):
            copy = new_sequence()
            self._engine.fork(job.seq, copy)
            self._prefixes.keep(copy, job.tokens, rank=job.checkpoints.get(job.n_evaluated, Rank.PLAIN))
            self._latest[job] = copy

    def keep_whole(self, job: Job) -> None:
        """Hand the job's own sequence to the prefix cache."""
        self._prefixes.keep(job.seq, job.tokens, beside=self._latest.get(job))

    def forget(self, job: Job) -> None:
        self._latest.pop(job, None)
