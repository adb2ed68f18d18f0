"""Finished sequences, kept in the cache for as long as nothing needs their pages."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from syclama.runtime.engine import Engine


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size


class Prefixes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._limit = min(state.most_kept for state in engine.states) if engine.layout.settings.n_slots else 0
        self.kept: dict[Hashable, np.ndarray] = {}  # each one's tokens, the least recently used first

    def keep(self, seq: Hashable, tokens: Sequence[int], beside: Hashable = None) -> None:
        """Keep `seq` in place of those that it continues, other than `beside`."""
        own = np.array(tokens[: self._engine.length(seq)], np.int32)
        for other, theirs in list(self.kept.items()):
            if other != beside and common_length(own, theirs) == len(theirs):
                self.drop(other)
        self.kept[seq] = own
        if not len(own):
            self.drop(seq)
        self.touch(beside)
        while len(self.kept) > self._limit:
            self.drop_oldest()

    def touch(self, seq: Hashable) -> None:
        if seq in self.kept:
            self.kept[seq] = self.kept.pop(seq)

    def drop(self, seq: Hashable) -> None:
        del self.kept[seq]
        self._engine.free(seq)

    def drop_oldest(self) -> None:
        self.drop(next(iter(self.kept)))

    def best(self, tokens: np.ndarray, running: Iterable[tuple[Hashable, np.ndarray]]) -> tuple[int, Hashable]:
        """The most of `tokens` that a kept or running sequence can provide, and which. The last is always left out,
        since its logits are needed."""
        offers = (
            (self._engine.keepable(common_length(tokens[:-1], theirs), seq), seq)
            for seq, theirs in (*reversed(self.kept.items()), *running)
        )
        return max(offers, key=lambda offer: offer[0], default=(0, None))
