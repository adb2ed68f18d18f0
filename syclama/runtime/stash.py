"""A sequence's states in host memory, as a prompt cache would hold them."""

from collections.abc import Hashable

import numpy as np

from syclama.runtime.engine import Engine


def bytes_to_stash(engine: Engine, length: int) -> int:
    n_exact = int(engine.layout.settings.kv_exact)
    return sum(int(np.prod(saved.shape)) for _, saved in engine.layout.saved(length, n_exact))


class Stash:
    def __init__(self, engine: Engine, seq: Hashable) -> None:
        self._engine, self.length, n_exact = engine, engine.length(seq), int(engine.layout.settings.kv_exact)
        tensors = engine.layout.saved(self.length, n_exact)
        self._tensors = [(state, saved, state.save(seq, saved)) for state, saved in tensors]
        self.nbytes = sum(data.nbytes for *_, data in self._tensors)

    def offers(self, length: int) -> int:
        """How much of its first `length` positions it can give back."""
        length = min(length, self.length)
        return length * all(state.can_restore(self.length, length) for state in self._engine.states)

    def has_room(self, seq: Hashable, length: int) -> bool:
        return all(state.has_room({seq: state.n_restored(length)}) for state in self._engine.states)

    def restore(self, seq: Hashable, length: int) -> None:
        """Into an empty sequence."""
        for state in self._engine.states:
            state.start_at(seq, length)
        for state, saved, data in self._tensors:
            state.restore(seq, saved, data)
