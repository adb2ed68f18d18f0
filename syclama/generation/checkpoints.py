"""Where a prompt is kept for later requests, on a model whose window or recurrent state cannot go back at will."""

from collections.abc import Hashable

from syclama.generation.prefixes import MIN_CACHED_PREFIX, CheckpointPriority, Prefixes
from syclama.generation.sequence import Sequence, new_seq_id
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.states import PAGE_SIZE


class Checkpoints:
    """Chooses the lengths at which a job's prefill pauses, and keeps a copy of its sequence at each."""

    def __init__(self, executor: ModelExecutor, prefixes: Prefixes, n_rewritten: int) -> None:
        """The next request may differ in the last `n_rewritten` tokens of a prompt."""
        self._executor = executor
        self._prefixes = prefixes
        self._n_rewritten = n_rewritten
        self._keeps_copies = bool(executor.memory_plan.settings.n_slots) and not executor.can_rewind
        self._latest: dict[
            Sequence, Hashable
        ] = {}  # Each job's latest copy, which its whole sequence must not replace.

    def last(self, sequence: Sequence) -> int:
        """Return the length at which the prompt is kept: a little early, if the sequence cannot go back."""
        is_worth_a_copy = self._keeps_copies and sequence.n_prompt > PAGE_SIZE and sequence.generates
        if not self._executor.can_rewind and (sequence.on_prefilled or is_worth_a_copy):
            return max(sequence.n_prompt - self._n_rewritten, 1)
        return sequence.n_prompt

    def next_pause(self, sequence: Sequence, length: int) -> int:
        """Return how far one batch may take a job that has `length` tokens in the cache."""
        pauses = [pause for pause in (self.last(sequence), *sequence.checkpoints) if pause > length]
        return min(pauses, default=len(sequence.tokens))

    def plan(self, sequence: Sequence, source: Hashable) -> None:
        """Choose the checkpoints of a job that starts from a prefix of `source`.

        They are those that it asks for, and the place where it parts from a sequence that could not go back there.
        """
        wanted = sequence.checkpoints
        sequence.checkpoints = {}
        if not self._keeps_copies or sequence.n_generated:
            return
        start = self._executor.length(sequence.seq_id)
        last = self.last(sequence)
        if start >= last:
            self._latest.setdefault(sequence, source)
        if not self._n_rewritten:
            return
        shared = self._prefixes.longest_shared(sequence.token_array())
        if start + MIN_CACHED_PREFIX <= shared < last - MIN_CACHED_PREFIX:
            wanted = wanted | {shared: CheckpointPriority.BRANCH}
        previous = start
        for length, rank in sorted((min(length, last), rank) for length, rank in wanted.items()):
            if length == last or (length >= previous + MIN_CACHED_PREFIX // 3 and length >= MIN_CACHED_PREFIX):
                sequence.checkpoints[length] = rank
                previous = length
            elif start <= length and previous == start:
                self._prefixes.promote(source, rank)
            elif previous in sequence.checkpoints:
                sequence.checkpoints[previous] = max(sequence.checkpoints[previous], rank)

    def keep_if_reached(self, sequence: Sequence) -> None:
        """Call after each batch of a job's prefill."""
        is_last = sequence.n_evaluated == self.last(sequence)
        if is_last and sequence.on_prefilled:
            sequence.on_prefilled()
        if self._keeps_copies and (is_last or sequence.n_evaluated in sequence.checkpoints):
            copy = new_seq_id()
            self._executor.fork(sequence.seq_id, copy)
            self._prefixes.keep(
                copy, sequence.tokens, rank=sequence.checkpoints.get(sequence.n_evaluated, CheckpointPriority.PLAIN)
            )
            self._latest[sequence] = copy

    def keep_whole(self, sequence: Sequence) -> None:
        """Hand the job's own sequence to the prefix cache."""
        self._prefixes.keep(sequence.seq_id, sequence.tokens, beside=self._latest.get(sequence))

    def forget(self, sequence: Sequence) -> None:
        self._latest.pop(sequence, None)
