"""The sequences that are in device memory, across all layers and all devices of this process.

Each kind of layer keeps its own `LayerState`: a paged KV cache, a sliding window, or a recurrent state. This module
applies each operation to all of them, so that they always agree on every sequence's length.
"""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from syclama.runtime.batch import BatchShape
from syclama.runtime.kv_cache.exactness import longest_exact_prefix
from syclama.runtime.runner import DeviceRunner
from syclama.runtime.states import PageCounts, SavedTensor

_ANY_LENGTH = 1 << 62


class CacheObserver(Protocol):
    """Something that keeps data of its own for each sequence, such as a draft head or the other ranks."""

    def truncate(self, length: int, seq_id: Hashable) -> None: ...
    def fork(self, source: Hashable, target: Hashable) -> None: ...
    def free(self, seq_id: Hashable) -> None: ...


class DeviceKVStore:
    """Allocates, truncates, forks, frees, reads and restores sequences. It decides nothing about which to keep."""

    def __init__(self, runners: Sequence[DeviceRunner]) -> None:
        self._runners = runners
        self.states = [state for runner in runners for state in runner.memory_plan.states]
        self._state_of_layer = {layer: state for state in self.states for layer in state.layers}
        self.observers: list[CacheObserver] = []
        # A sliding window or a recurrent state cannot go back to an arbitrary earlier length.
        self.can_rewind = all(state.can_rewind for state in self.states)
        # A quantized cache also keeps this many of each sequence's last positions in FP16.
        self.n_exact = int(runners[-1].memory_plan.settings.kv_exact)

    def length(self, seq_id: Hashable) -> int:
        return self.resumable_length(seq_id, _ANY_LENGTH)

    def resumable_length(self, seq_id: Hashable, length: int) -> int:
        """Round `length` down to one that every state can go back to and continue from."""
        while True:
            shortest = min(state.resumable_length(seq_id, length) for state in self.states)
            if shortest == length or len(self.states) == 1:
                return shortest
            length = shortest

    def reusable_length(self, seq_id: Hashable, length: int, position: int) -> int:
        """Round `length` down to a resumable one that leaves the logits at `position` as accurate as fresh ones."""
        is_exact = {state: partial(state.is_exact, seq_id) for state in self.states}
        return longest_exact_prefix(length, position, partial(self.resumable_length, seq_id), is_exact)

    def allocate(self, shape: BatchShape, runner: DeviceRunner) -> None:
        """The devices take a batch one after another, and agree on its sequences' lengths again once all have."""
        for state in runner.memory_plan.states:
            state.append(shape)

    def truncate(self, length: int, seq_id: Hashable) -> None:
        length = self.resumable_length(seq_id, length)
        for runner in self._runners:
            runner.truncate(seq_id, length)
        for observer in self.observers:
            observer.truncate(length, seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        for state in self.states:
            state.fork(source, target)
        for observer in self.observers:
            observer.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        for state in self.states:
            state.free(seq_id)
        for observer in self.observers:
            observer.free(seq_id)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        """Say whether each sequence can grow by its count of tokens now."""
        return all(state.has_room(counts) for state in self.states)

    def count_pages(self, seq_ids: Collection[Hashable] = ()) -> PageCounts:
        """Count the pages of all states. The `used` ones are those of `seq_ids`."""
        counts = [state.count_pages(seq_ids) for state in self.states]
        return PageCounts(
            total=sum(each.total for each in counts),
            free=sum(each.free for each in counts),
            used=sum(each.used for each in counts),
        )

    def saved_tensors(self, length: int, n_exact: int) -> list[SavedTensor]:
        """List the tensors that a sequence of `length` is saved as, by a context whose `kv_exact` is `n_exact`."""
        return [tensor for state in self.states for tensor in state.saved_tensors(length, n_exact)]

    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        return self._state_of_layer[tensor.layer].read_tensor(seq_id, tensor)

    def can_restore(self, saved_length: int, length: int) -> bool:
        """Say whether a sequence that was saved at `saved_length` can give back its first `length` positions."""
        return all(state.can_restore(saved_length, length) for state in self.states)

    def has_room_to_restore(self, seq_id: Hashable, length: int) -> bool:
        return all(state.has_room({seq_id: state.n_restored(length)}) for state in self.states)

    def restore(self, seq_id: Hashable, length: int, tensors: Iterable[tuple[SavedTensor, np.ndarray]]) -> None:
        """Give the empty `seq_id` that length, and fill it from `tensors`.

        All layers' quantized tensors must come before any FP16 pages, since restoring the first FP16 page dequantizes
        the pages of all layers.
        """
        for state in self.states:
            state.start_at(seq_id, length)
        for tensor, data in tensors:
            self._state_of_layer[tensor.layer].write_tensor(seq_id, tensor, data)


class DraftHeadCache(CacheObserver, Protocol):
    """The cache of a draft head, which is saved and restored together with its model's."""

    store: DeviceKVStore
    # A sequence has this many fewer entries than tokens. An MTP head's entry for a position needs the token after it.
    n_entries_behind: int

    def catch_up_fully(self, seq_id: Hashable, length: int) -> bool:
        """Make the entries that are pending, and say whether `store` then has all of the sequence's entries."""

    def resume_at(self, seq_id: Hashable, length: int) -> object:
        """Continue a sequence of `length` tokens from the entries that were restored to `store`."""
