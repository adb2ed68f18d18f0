"""Which jobs have a slot and pages, and which wait.

One order decides it. Each request's first unfinished job comes before any request's second, and so on. Among equals,
the job that has waited longest comes first, where a request's next job starts to wait when the one before it starts.

A job starts as soon as it fits beside the running jobs that come before it. Until then it costs nothing, and later
jobs may pass it. They are preempted if it then needs their room, so nobody waits for a job that comes after it.
"""

import heapq
from collections import Counter, deque
from collections.abc import Collection, Hashable
from itertools import count
from typing import NamedTuple

import numpy as np

from syclama.generation.checkpoints import Checkpoints
from syclama.generation.prefixes import Prefixes, common_prefix_length
from syclama.generation.sequence import Sequence, SequenceGroup, by_group, new_seq_id
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.states import PAGE_SIZE


class _Priority(NamedTuple):
    """The lower one comes first."""

    n_siblings: int  # The running jobs of the same request that started before this one.
    ticket: int


class Admission:
    """Moves jobs between the queue and the slots."""

    def __init__(
        self, executor: ModelExecutor, prefixes: Prefixes, checkpoints: Checkpoints, totals: Counter[str]
    ) -> None:
        self._executor = executor
        self._prefixes = prefixes
        self._checkpoints = checkpoints
        self._totals = totals
        self._n_ubatch = executor.memory_plan.settings.n_ubatch
        self._n_slots = min(
            executor.memory_plan.settings.n_sequences, self._n_ubatch
        )  # Each needs a row in every batch.
        self._is_encoder = executor.memory_plan.network.is_encoder
        self.waiting = deque[Sequence]()
        self.running: list[Sequence] = []  # In the order in which they started.
        self._tickets: dict[Sequence, int] = {}
        self._next_ticket = count()
        # A job that did not fit beside some others is not tried again while all of them are running.
        self._blockers: dict[Sequence, set[Sequence]] = {}

    def n_pending(self, sequence: Sequence) -> int:
        """Return how many of the job's tokens are not in the cache."""
        return len(sequence.tokens) - self._executor.length(sequence.seq_id)

    def is_decoding(self, sequence: Sequence) -> bool:
        return sequence.n_generated > 0 and self.n_pending(sequence) == 1

    def admit(self, prefill_budget: int) -> None:
        """Start the jobs that can start. A request starts another only while its prompts leave room in the budget."""
        queues = by_group(self.waiting)
        heap = [(self._priority_in_queue(queue[0]), group) for group, queue in queues.items()]
        heapq.heapify(heap)
        while heap:
            priority, group = heapq.heappop(heap)
            if group not in queues:
                continue
            sequence = queues[group].popleft()
            ahead = [other for other, theirs in self._priorities().items() if theirs < priority]
            if len(ahead) >= self._n_slots:
                return
            if not self._has_rows_for(sequence, prefill_budget) or not self._can_start(sequence, ahead):
                continue
            while len(self.running) >= self._n_slots or not self._fits(sequence, self.running):
                queues.pop(self._preempt_last().group, None)
            self._start(sequence)
            if queues.get(group):
                heapq.heappush(heap, (self._priority_in_queue(queues[group][0]), group))

    def evict(self) -> Sequence:
        """Preempt the job that comes last, because the running ones have outgrown the pool."""
        assert len(self.running) > 1, "a layout holds any one sequence"
        sequence = self._preempt_last()
        self._blockers[sequence] = set(self.running)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)
        self._tickets.pop(sequence, None)
        self._blockers.pop(sequence, None)

    def _priority_in_queue(self, sequence: Sequence) -> _Priority:
        if sequence not in self._tickets:
            self._tickets[sequence] = next(self._next_ticket)
        siblings = [other for other in self.running if other.group is sequence.group]
        return _Priority(len(siblings), self._tickets[sequence])

    def _priorities(self) -> dict[Sequence, _Priority]:
        """Return those of the running jobs."""
        priorities = {}
        counts = Counter[SequenceGroup]()
        for sequence in self.running:
            priorities[sequence] = _Priority(counts[sequence.group], self._tickets[sequence])
            counts[sequence.group] += 1
        return priorities

    def _has_rows_for(self, sequence: Sequence, prefill_budget: int) -> bool:
        if self._is_encoder:  # It must see a text whole, in one batch.
            return not self.running or sum(other.n_prompt for other in (*self.running, sequence)) <= prefill_budget
        siblings = [other for other in self.running if other.group is sequence.group and not self.is_decoding(other)]
        return sum(map(self.n_pending, siblings)) < prefill_budget

    def _can_start(self, sequence: Sequence, ahead: list[Sequence]) -> bool:
        """Say whether `sequence` can start beside the jobs `ahead` of it. No page is copied or evicted to find out."""
        if sequence in self._blockers and self._blockers[sequence].issubset(self.running):
            return False
        self._blockers.pop(sequence, None)
        if sequence.generates and self.running:
            length, source = self._best_prefix(sequence)
            if self._is_prefix_coming(sequence, length, ahead):
                return False
            if source not in self._prefixes.stashed:
                self._take_prefix(sequence, length, source)  # Pages that it shares with running jobs count once.
        if self._fits(sequence, ahead):
            return True
        self._executor.free(sequence.seq_id)
        self._blockers[sequence] = set(ahead)
        return False

    def _fits(self, sequence: Sequence, others: Collection[Sequence]) -> bool:
        if not others or self._is_encoder:  # The layout holds any one sequence, and any batch of an encoder.
            return True
        counts = {each.seq_id: self.n_pending(each) for each in (*others, sequence)}
        if counts[sequence.seq_id] <= self._n_ubatch:
            # A short prompt may use pages that a long one will not reach for some steps.
            counts = {seq_id: min(n_tokens, self._n_ubatch) for seq_id, n_tokens in counts.items()}
        return self._executor.could_hold(counts)

    def _reusable_tokens(self, sequence: Sequence) -> np.ndarray:
        """A job that reuses no prefix still resumes where it was preempted. The last token is never reused."""
        return sequence.token_array() if sequence.reuses_prefix else sequence.token_array()[: sequence.n_evaluated + 1]

    def _best_prefix(self, sequence: Sequence) -> tuple[int, Hashable]:
        running = [(other.seq_id, other.token_array()) for other in self.running if other.generates]
        length, source = self._prefixes.best(self._reusable_tokens(sequence), running)
        return (length, source) if length else (0, None)

    def _is_prefix_coming(self, sequence: Sequence, n_cached: int, ahead: list[Sequence]) -> bool:
        """Say whether a job has yet to finish a page or more of prefill that this one needs too."""
        tokens = self._reusable_tokens(sequence)
        for other in ahead:
            if other.n_cached is None:
                continue  # It only reads its prompt, and shares nothing.
            shared = min(common_prefix_length(tokens, other.token_array()), self._checkpoints.last(other))
            if shared >= other.n_cached + PAGE_SIZE and shared > max(n_cached, self._executor.length(other.seq_id)):
                return True
        return False

    def _take_prefix(self, sequence: Sequence, length: int, source: Hashable) -> None:
        if length > self._executor.length(sequence.seq_id):
            self._executor.free(sequence.seq_id)
            self._prefixes.give(source, sequence.seq_id, length)

    def _start(self, sequence: Sequence) -> None:
        if sequence.generates:
            if not sequence.reuses_prefix:
                self._executor.free(sequence.seq_id)  # A prompt cache may have filled it.
            length, source = self._best_prefix(sequence)
            self._take_prefix(sequence, length, source)
            self._prefixes.touch(source)
            self._checkpoints.plan(sequence, source)
            if sequence.n_cached is None:
                sequence.n_cached = self._executor.length(sequence.seq_id)
                self._totals.update(prompt_tokens=sequence.n_prompt, cached_tokens=sequence.n_cached)
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _preempt_last(self) -> Sequence:
        """The prefix cache gets its sequence, so it is evaluated again only if neither the pool nor RAM keeps that."""
        priorities = self._priorities()
        sequence = max(self.running, key=priorities.__getitem__)
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)
        if sequence.generates:
            self._checkpoints.keep_whole(sequence)
            sequence.seq_id = new_seq_id()
        else:
            self._executor.free(sequence.seq_id)
        self._totals["preemptions"] += 1
        return sequence
