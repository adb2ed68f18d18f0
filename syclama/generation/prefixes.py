"""Finished sequences and checkpoints: in the cache while nothing needs their pages, and then in host memory."""

from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from syclama.runtime.executor import ModelExecutor
from syclama.runtime.head import MtpDrafter
from syclama.runtime.reuse import reusable_length
from syclama.runtime.stash import Stash, bytes_to_stash

MIN_CACHED_PREFIX = 48  # tokens; evaluating fewer again costs less than a checkpoint or a copy
_MOST_STASHED = 256
_ENDS_SHARE = 4  # Up to one part in this many of the host memory holds the exact ends of kept sequences.
_FAR_AHEAD = 1 << 40  # A position so late that a prompt which reaches it needs none of a prefix's last exact rows.
_TEMPORARY = "a sequence that is being kept"


class CheckpointPriority(IntEnum):
    """A sequence takes the place of those that it continues, unless they outrank it."""

    PLAIN = 0
    TURN = 1  # where a template may rewrite the conversation once the user speaks again
    BRANCH = 2  # where conversations part. Nothing takes its place


class _Stashed(NamedTuple):
    tokens: np.ndarray
    rank: CheckpointPriority
    own: Stash
    of_head: Stash | None

    @property
    def nbytes(self) -> int:
        return self.own.nbytes + (self.of_head.nbytes if self.of_head else 0)


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


class Prefixes:
    def __init__(self, executor: ModelExecutor, head: MtpDrafter | None = None, host_bytes: int = 0) -> None:
        self._executor, self._head, self.host_bytes = executor, head, host_bytes
        self._limit = min(state.most_kept for state in executor.states) if executor.memory_plan.settings.n_slots else 0
        self.kept: dict[Hashable, np.ndarray] = {}  # each one's tokens, the least recently used first
        self._ranks: dict[Hashable, CheckpointPriority] = {}
        self.stashed: dict[Hashable, _Stashed] = {}  # likewise
        self.stashed_bytes = 0
        self._exact_page_bytes = sum(state.exact_page_bytes for state in executor.states)
        self._ends_bytes = 0  # The part of `host_bytes` that is set aside for exact ends.
        if self._exact_page_bytes:
            n_pages = host_bytes // _ENDS_SHARE // self._exact_page_bytes
            self._ends_bytes = sum(state.keep_ends_on_host(n_pages) for state in executor.states)

    def keep(
        self,
        seq_id: Hashable,
        tokens: Sequence[int],
        beside: Hashable = None,
        rank: CheckpointPriority = CheckpointPriority.PLAIN,
    ) -> None:
        """Keep `seq_id` in place of those that it continues, other than `beside`."""
        own = np.array(tokens[: self._executor.length(seq_id)], np.int32)

        def replaces(other: Hashable, theirs: np.ndarray, their_rank: CheckpointPriority) -> bool:
            outranked = their_rank > min(rank, CheckpointPriority.TURN) and not self._executor.can_rewind
            return other != beside and not outranked and common_prefix_length(own, theirs) == len(theirs)

        for other in [other for other, theirs in self.kept.items() if replaces(other, theirs, self._ranks[other])]:
            self.drop(other)
        for other in [other for other, entry in self.stashed.items() if replaces(other, entry.tokens, entry.rank)]:
            self._unstash(other)
        self.kept[seq_id], self._ranks[seq_id] = own, rank
        if not len(own):
            self.drop(seq_id)
        elif self._exact_page_bytes:
            self._make_idle(seq_id)
        self.touch(beside)
        while len(self.kept) > self._limit:
            self.drop_oldest()

    def _make_idle(self, seq_id: Hashable) -> None:
        """Replace `seq_id` with a fork of itself, since a fork gives up its exact ends before a running sequence does."""
        try:
            self._executor.fork(seq_id, _TEMPORARY)
            self._executor.free(seq_id)
            self._executor.fork(_TEMPORARY, seq_id)
        finally:
            self._executor.free(_TEMPORARY)

    def touch(self, seq_id: Hashable) -> None:
        if seq_id in self.kept:
            self.kept[seq_id] = self.kept.pop(seq_id)
        if seq_id in self.stashed:
            self.stashed[seq_id] = self.stashed.pop(seq_id)

    def promote(self, seq_id: Hashable, rank: CheckpointPriority) -> None:
        if seq_id in self.kept:
            self._ranks[seq_id] = max(self._ranks[seq_id], rank)

    def drop(self, seq_id: Hashable) -> None:
        del self.kept[seq_id], self._ranks[seq_id]
        self._executor.free(seq_id)

    def drop_oldest(self) -> None:
        if self.host_bytes:
            self._stash(next(iter(self.kept)))
        self.drop(next(iter(self.kept)))

    def _unstash(self, seq_id: Hashable) -> None:
        self.stashed_bytes -= self.stashed.pop(seq_id).nbytes

    def _stash(self, seq_id: Hashable) -> None:
        executor, head, tokens = self._executor, self._head, self.kept[seq_id]
        # What a state that cannot go back offers today, it may have lost tomorrow.
        others = (other for other in (*self.stashed, *(self.kept if executor.can_rewind else ())) if other != seq_id)
        best_other = max((self._offer(tokens, other, _FAR_AHEAD) for other in others), default=0)
        gain = self._offer(tokens, seq_id, _FAR_AHEAD) - best_other
        room = self.host_bytes - self._ends_bytes
        size = bytes_to_stash(executor, len(tokens))
        if gain < (MIN_CACHED_PREFIX if executor.can_rewind or len(tokens) < MIN_CACHED_PREFIX else 1) or size > room:
            return
        while self.stashed_bytes + size > room or len(self.stashed) >= _MOST_STASHED:
            self._unstash(next(iter(self.stashed)))
        of_head = Stash(head.executor, seq_id) if head and head.is_whole(seq_id, len(tokens)) else None
        self.stashed[seq_id] = entry = _Stashed(tokens, self._ranks[seq_id], Stash(executor, seq_id), of_head)
        self.stashed_bytes += entry.nbytes
        while self.stashed_bytes > room:
            self._unstash(next(iter(self.stashed)))

    def _offer(self, tokens: np.ndarray, seq_id: Hashable, position: int) -> int:
        """Return how many of `tokens` a prompt can take from `seq_id`, if it first needs logits at `position`."""
        if seq_id in self.stashed:
            entry = self.stashed[seq_id]
            return entry.own.offers(common_prefix_length(tokens, entry.tokens), position)
        return reusable_length(self._executor, seq_id, common_prefix_length(tokens, self.kept[seq_id]), position)

    def best(self, tokens: np.ndarray, running: Iterable[tuple[Hashable, np.ndarray]]) -> tuple[int, Hashable]:
        """The most of `tokens` that any sequence can provide, and which. The last is always left out, since its logits
        are needed."""
        prefix = tokens[:-1]
        position = len(prefix)
        offers = [(self._offer(prefix, seq_id, position), seq_id) for seq_id in reversed(self.kept)]
        for seq_id, theirs in running:
            offers.append(
                (reusable_length(self._executor, seq_id, common_prefix_length(prefix, theirs), position), seq_id)
            )
        best = max(offers, key=lambda offer: offer[0], default=(0, None))
        stashed_offers = [(self._offer(prefix, seq_id, position), seq_id) for seq_id in self.stashed]
        stashed = max(stashed_offers, key=lambda offer: offer[0], default=best)
        return stashed if stashed[0] >= best[0] + MIN_CACHED_PREFIX // 3 else best

    def longest_shared(self, tokens: np.ndarray) -> int:
        """With any sequence, whether or not that can go back there."""
        known = (*self.kept.values(), *(entry.tokens for entry in self.stashed.values()))
        return max((common_prefix_length(tokens[:-1], theirs) for theirs in known), default=0)

    def give(self, source: Hashable, target: Hashable, length: int) -> None:
        """Start the empty `target` with what `best` found."""
        if not (entry := self.stashed.get(source)):
            self._executor.fork(source, target)
            return self._executor.truncate(length, target)
        self.touch(source)
        while not entry.own.has_room(target, length):
            if not self.kept:
                return
            self.drop_oldest()
        entry.own.restore(target, length)
        if self._head and entry.of_head and entry.of_head.offers(length - 1) and entry.of_head.has_room(target, length):
            entry.of_head.restore(target, length - 1)
            self._head.start_at(target, length)
