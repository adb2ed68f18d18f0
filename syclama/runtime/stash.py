"""A sequence's states in host memory, as a prompt cache would hold them."""

from collections.abc import Hashable

import numpy as np

from syclama.runtime.executor import ModelExecutor
from syclama.runtime.reuse import longest_agreed
from syclama.runtime.states.state import Saved, State


def bytes_to_stash(executor: ModelExecutor, length: int) -> int:
    n_exact = int(executor.memory_plan.settings.kv_exact)
    return sum(int(np.prod(saved.shape)) for _, saved in executor.memory_plan.saved(length, n_exact))


class Stash:
    """A copy of one sequence, with those of its exact ends that it still has."""

    def __init__(self, executor: ModelExecutor, seq_id: Hashable) -> None:
        self._executor = executor
        self.length = executor.length(seq_id)
        self._tensors: list[tuple[State, Saved, np.ndarray]] = []
        self._exact_pages: dict[State, set[int]] = {state: set() for state in executor.states}
        for state, whole in executor.memory_plan.saved(self.length, int(executor.memory_plan.settings.kv_exact)):
            if saved := state.only_exact(seq_id, whole):
                self._tensors.append((state, saved, state.save(seq_id, saved)))
                self._exact_pages[state].update(saved.pages)
        # Restoring the first exact ends dequantizes the pages of all layers, so those must be in place by then.
        self._tensors.sort(key=lambda tensor: bool(tensor[1].pages))
        self.nbytes = sum(data.nbytes for *_, data in self._tensors)

    def offers(self, length: int, position: int | None = None) -> int:
        """Return how much of its first `length` positions it can give back.

        If the logits at a `position` are needed, this leaves out what must be evaluated again for them to be exact.
        """
        if position is None:
            return self._restorable(length)
        exactness = {state: pages.__contains__ for state, pages in self._exact_pages.items()}
        return longest_agreed(length, position, self._restorable, exactness)

    def _restorable(self, length: int) -> int:
        length = min(length, self.length)
        return length if all(state.can_restore(self.length, length) for state in self._executor.states) else 0

    def has_room(self, seq_id: Hashable, length: int) -> bool:
        return all(state.has_room({seq_id: state.n_restored(length)}) for state in self._executor.states)

    def restore(self, seq_id: Hashable, length: int) -> None:
        """Into an empty sequence."""
        for state in self._executor.states:
            state.start_at(seq_id, length)
        for state, saved, data in self._tensors:
            state.restore(seq_id, saved, data)
