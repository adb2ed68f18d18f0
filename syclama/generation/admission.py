"""The scheduler's queue: which sequences have a slot and room in the cache, and which wait.

One order decides it. Each request's first unfinished sequence comes before any request's second, and so on. Among
equals, the one that has waited longest comes first. A request's next sequence starts to wait when the one before it
starts.

A sequence starts as soon as it fits beside the running sequences that come before it. Until then it costs nothing, and
later ones may pass it. They are preempted if it then needs their room, so nobody waits for a sequence that comes
later in the order.
"""

import heapq
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from syclama.generation.prompt_scores import RecentScores
from syclama.generation.sequence import Sequence, SequenceGroup, by_group
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.settings import ContextSettings


class _Priority(NamedTuple):
    """A sequence's place in the order. The lower one comes first."""

    n_siblings: int  # This many running sequences of the same request started before this one.
    ticket: int  # Tickets are numbered in the order in which sequences begin to wait.


@dataclass
class Admitted:
    """What one round of admission has changed."""

    new: list[Sequence] = field(default_factory=list)  # These have started to generate for the first time.
    n_preempted: int = 0


class Admission:
    """Moves sequences between the queue and the slots."""

    def __init__(self, cache: KVCacheManager, settings: ContextSettings, is_encoder: bool) -> None:
        self._cache = cache
        self._n_ubatch = settings.n_ubatch
        self._n_slots = min(settings.n_sequences, settings.n_ubatch)  # Each slot needs a row in every batch.
        self._is_encoder = is_encoder
        self.waiting = deque[Sequence]()
        self.running: list[Sequence] = []  # They are in the order in which they started.
        self._tickets: dict[Sequence, int] = {}
        self._next_ticket = count()
        # A sequence that did not fit beside some others is not tried again while all of them are running.
        self._blockers: dict[Sequence, set[Sequence]] = {}
        self._recent_scores = RecentScores(settings.n_ctx)

    def n_pending(self, sequence: Sequence) -> int:
        """Return how many of the sequence's tokens are not in the cache."""
        return len(sequence.tokens) - self._cache.length(sequence.seq_id)

    def is_decoding(self, sequence: Sequence) -> bool:
        return sequence.n_generated > 0 and self.n_pending(sequence) == 1

    def admit(self, prefill_budget: int) -> Admitted:
        """Start the sequences that can start, in order.

        A request starts another only while its running prompts have fewer than `prefill_budget` tokens to go.
        """
        admitted = Admitted()
        queues = by_group(self.waiting)
        heap = [(self._waiting_priority(queue[0]), group) for group, queue in queues.items()]
        heapq.heapify(heap)
        while heap:
            priority, group = heapq.heappop(heap)
            if group not in queues:
                continue
            sequence = queues[group].popleft()
            ahead = [other for other, theirs in self._running_priorities().items() if theirs < priority]
            if len(ahead) >= self._n_slots:
                break
            if not self._has_rows_for(sequence, prefill_budget) or not self._can_start(sequence, ahead):
                continue
            while len(self.running) >= self._n_slots or not self._fits(sequence, self.running):
                preempted = self._preempt_last()
                admitted.n_preempted += 1
                queues.pop(preempted.group, None)  # Its request starts nothing more in this round.
            if sequence.generates and sequence.n_cached is None:
                admitted.new.append(sequence)
            self._start(sequence)
            if queues.get(group):
                heapq.heappush(heap, (self._waiting_priority(queues[group][0]), group))
        return admitted

    def preempt_for_room(self) -> Sequence:
        """Preempt the sequence that comes last, because the running ones have outgrown the cache."""
        assert len(self.running) > 1, "the cache has room for any one sequence"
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

    def _waiting_priority(self, sequence: Sequence) -> _Priority:
        """Return the priority of a request's next sequence, and give it a ticket if it has none."""
        if sequence not in self._tickets:
            self._tickets[sequence] = next(self._next_ticket)
        siblings = [other for other in self.running if other.group is sequence.group]
        return _Priority(len(siblings), self._tickets[sequence])

    def _running_priorities(self) -> dict[Sequence, _Priority]:
        priorities = {}
        n_started = Counter[SequenceGroup]()
        for sequence in self.running:
            priorities[sequence] = _Priority(n_started[sequence.group], self._tickets[sequence])
            n_started[sequence.group] += 1
        return priorities

    def _has_rows_for(self, sequence: Sequence, prefill_budget: int) -> bool:
        """Say whether the next batch would have any rows for `sequence`."""
        if self._is_encoder:  # An encoder must see each text whole, in one batch.
            n_tokens = sum(other.n_prompt for other in (*self.running, sequence))
            return not self.running or n_tokens <= prefill_budget
        siblings = [other for other in self.running if other.group is sequence.group and not self.is_decoding(other)]
        return sum(map(self.n_pending, siblings)) < prefill_budget

    def _can_start(self, sequence: Sequence, ahead: list[Sequence]) -> bool:
        """Say whether `sequence` can start beside those `ahead` of it. Nothing is copied or evicted to find out."""
        if sequence in self._blockers and self._blockers[sequence].issubset(self.running):
            return False
        self._blockers.pop(sequence, None)
        scores = sequence.prompt_scores
        if scores and sequence.reuses_prefix:
            self._recent_scores.fill(scores)
            if any(other.prompt_scores and scores.gains_by_waiting_for(other.prompt_scores) for other in ahead):
                return False
        if sequence.generates and self.running:
            match = self._cache.find_prefix(sequence, self.running)
            if any(self._cache.will_have_longer_prefix(sequence, match, other) for other in ahead):
                return False  # Waiting for that prefill costs less than repeating it.
            self._cache.share_prefix(sequence, match)
        if self._fits(sequence, ahead):
            return True
        self._cache.free(sequence.seq_id)
        self._blockers[sequence] = set(ahead)
        return False

    def _fits(self, sequence: Sequence, others: Collection[Sequence]) -> bool:
        """Say whether the cache could hold `sequence` and `others` until their prefill is done."""
        if not others or self._is_encoder:  # The cache has room for any one sequence, and any batch of an encoder.
            return True
        counts = {each.seq_id: self.n_pending(each) for each in (*others, sequence)}
        if counts[sequence.seq_id] <= self._n_ubatch:
            # A short prompt may use room that a long one will not reach for some steps.
            counts = {seq_id: min(n_tokens, self._n_ubatch) for seq_id, n_tokens in counts.items()}
        return self._cache.could_hold(counts)

    def _start(self, sequence: Sequence) -> None:
        if sequence.prompt_scores:
            self._recent_scores.add(sequence.prompt_scores)
        self._cache.start(sequence, self.running)
        self.waiting.remove(sequence)
        self.running.append(sequence)

    def _preempt_last(self) -> Sequence:
        """Move the running sequence that comes last in the order back to the queue."""
        priorities = self._running_priorities()
        sequence = max(self.running, key=priorities.__getitem__)
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)
        self._cache.preempt(sequence)
        return sequence
