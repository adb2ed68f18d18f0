"""Finished sequences and checkpoints: in the cache while nothing needs their pages, and then in host memory."""

from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from syclama.runtime.executor import ModelExecutor
from syclama.runtime.head import MtpDrafter
from syclama.runtime.reuse import reusable_length
from syclama.runtime.stash import Stash, bytes_to_stash

WORTH_KEEPING = 48  # tokens; evaluating fewer again costs less than a checkpoint or a copy
_MOST_STASHED = 256
_ENDS_SHARE = 4  # Up to one part in this many of the host memory holds the exact ends of kept sequences.
_FAR_AHEAD = 1 << 40  # A position so late that a prompt which reaches it needs none of a prefix's last exact rows.
_TEMPORARY = "a sequence that is being kept"


class Rank(IntEnum):
    """A sequence takes the place of those that it continues, unless they outrank it."""

    PLAIN = 0
    TURN = 1  # where a template may rewrite the conversation once the user speaks again
    BRANCH = 2  # where conversations part. Nothing takes its place


class _Stashed(NamedTuple):
    tokens: np.ndarray
    rank: Rank
    own: Stash
    of_head: Stash | None

    @property
    def nbytes(self) -> int:
        return self.own.nbytes + (self.of_head.nbytes if self.of_head else 0)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


class Prefixes:
    def __init__(self, executor: ModelExecutor, head: MtpDrafter | None = None, host_bytes: int = 0) -> None:
        self._executor, self._head, self.host_bytes = executor, head, host_bytes
        self._limit = min(state.most_kept for state in executor.states) if executor.memory_plan.settings.n_slots else 0
        self.kept: dict[Hashable, np.ndarray] = {}  # each one's tokens, the least recently used first
        self._ranks: dict[Hashable, Rank] = {}
        self.stashed: dict[Hashable, _Stashed] = {}  # likewise
        self.stashed_bytes = 0
        self._exact_page_bytes = sum(state.exact_page_bytes for state in executor.states)
        self._ends_bytes = 0  # The part of `host_bytes` that is set aside for exact ends.
        if self._exact_page_bytes:
            n_pages = host_bytes // _ENDS_SHARE // self._exact_page_bytes
            self._ends_bytes = sum(state.keep_ends_on_host(n_pages) for state in executor.states)

    def keep(self, seq: Hashable, tokens: Sequence[int], beside: Hashable = None, rank: Rank = Rank.PLAIN) -> None:
        """Keep `seq` in place of those that it continues, other than `beside`."""
        own = np.array(tokens[: self._executor.length(seq)], np.int32)

        def replaces(other: Hashable, theirs: np.ndarray, their_rank: Rank) -> bool:
            outranked = their_rank > min(rank, Rank.TURN) and not self._executor.rewinds
            return other != beside and not outranked and common_length(own, theirs) == len(theirs)

        for other in [other for other, theirs in self.kept.items() if replaces(other, theirs, self._ranks[other])]:
            self.drop(other)
        for other in [other for other, entry in self.stashed.items() if replaces(other, entry.tokens, entry.rank)]:
            self._unstash(other)
        self.kept[seq], self._ranks[seq] = own, rank
        if not len(own):
            self.drop(seq)
        elif self._exact_page_bytes:
            self._make_idle(seq)
        self.touch(beside)
        while len(self.kept) > self._limit:
            self.drop_oldest()

    def _make_idle(self, seq: Hashable) -> None:
        """Replace `seq` with a fork of itself, since a fork gives up its exact ends before a running sequence does."""
        try:
            self._executor.fork(seq, _TEMPORARY)
            self._executor.free(seq)
            self._executor.fork(_TEMPORARY, seq)
        finally:
            self._executor.free(_TEMPORARY)

    def touch(self, seq: Hashable) -> None:
        if seq in self.kept:
            self.kept[seq] = self.kept.pop(seq)
        if seq in self.stashed:
            self.stashed[seq] = self.stashed.pop(seq)

    def promote(self, seq: Hashable, rank: Rank) -> None:
        if seq in self.kept:
            self._ranks[seq] = max(self._ranks[seq], rank)

    def drop(self, seq: Hashable) -> None:
        del self.kept[seq], self._ranks[seq]
        self._executor.free(seq)

    def drop_oldest(self) -> None:
        if self.host_bytes:
            self._stash(next(iter(self.kept)))
        self.drop(next(iter(self.kept)))

    def _unstash(self, seq: Hashable) -> None:
        self.stashed_bytes -= self.stashed.pop(seq).nbytes

    def _stash(self, seq: Hashable) -> None:
        executor, head, tokens = self._executor, self._head, self.kept[seq]
        # What a state that cannot go back offers today, it may have lost tomorrow.
        others = (other for other in (*self.stashed, *(self.kept if executor.rewinds else ())) if other != seq)
        best_other = max((self._offer(tokens, other, _FAR_AHEAD) for other in others), default=0)
        gain = self._offer(tokens, seq, _FAR_AHEAD) - best_other
        room = self.host_bytes - self._ends_bytes
        size = bytes_to_stash(executor, len(tokens))
        if gain < (WORTH_KEEPING if executor.rewinds or len(tokens) < WORTH_KEEPING else 1) or size > room:
            return
        while self.stashed_bytes + size > room or len(self.stashed) >= _MOST_STASHED:
            self._unstash(next(iter(self.stashed)))
        of_head = Stash(head.executor, seq) if head and head.is_whole(seq, len(tokens)) else None
        self.stashed[seq] = entry = _Stashed(tokens, self._ranks[seq], Stash(executor, seq), of_head)
        self.stashed_bytes += entry.nbytes
        while self.stashed_bytes > room:
            self._unstash(next(iter(self.stashed)))

    def _offer(self, tokens: np.ndarray, seq: Hashable, position: int) -> int:
        """Return how many of `tokens` a prompt can take from `seq`, if it first needs logits at `position`."""
        if seq in self.stashed:
            entry = self.stashed[seq]
            return entry.own.offers(common_length(tokens, entry.tokens), position)
        return reusable_length(self._executor, seq, common_length(tokens, self.kept[seq]), position)

    def best(self, tokens: np.ndarray, running: Iterable[tuple[Hashable, np.ndarray]]) -> tuple[int, Hashable]:
        """The most of `tokens` that any sequence can provide, and which. The last is always left out, since its logits
        are needed."""
        prefix = tokens[:-1]
        position = len(prefix)
        offers = [(self._offer(prefix, seq, position), seq) for seq in reversed(self.kept)]
        for seq, theirs in running:
            offers.append((reusable_length(self._executor, seq, common_length(prefix, theirs), position), seq))
        best = max(offers, key=lambda offer: offer[0], default=(0, None))
        stashed_offers = [(self._offer(prefix, seq, position), seq) for seq in self.stashed]
        stashed = max(stashed_offers, key=lambda offer: offer[0], default=best)
        return stashed if stashed[0] >= best[0] + WORTH_KEEPING // 3 else best

    def longest_shared(self, tokens: np.ndarray) -> int:
        """With any sequence, whether or not that can go back there."""
        known = (*self.kept.values(), *(entry.tokens for entry in self.stashed.values()))
        return max((common_length(tokens[:-1], theirs) for theirs in known), default=0)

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
