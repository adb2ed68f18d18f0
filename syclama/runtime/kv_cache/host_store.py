"""Cached prefixes that have lost their pages on the device, and wait in host memory (`--cache-ram`)."""

from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np

from syclama.runtime.kv_cache.device_store import DeviceKVStore
from syclama.runtime.kv_cache.exactness import longest_exact_prefix
from syclama.runtime.kv_cache.request import CheckpointPriority
from syclama.runtime.states import LayerState, SavedTensor

_MAX_ENTRIES = 256


class HostCopy:
    """One sequence's cache in host memory, in the tensors that a prompt cache file would have.

    A quantized cache keeps the pages at a sequence's two ends in FP16 too. The copy includes those that are left.
    """

    def __init__(self, store: DeviceKVStore, seq_id: Hashable) -> None:
        self._store = store
        self.length = store.length(seq_id)
        self._tensors: list[tuple[SavedTensor, np.ndarray]] = []
        self._exact_pages: dict[LayerState, set[int]] = {state: set() for state in store.states}
        for state in store.states:
            for whole in state.saved_tensors(self.length, store.n_exact):
                tensor = state.without_lost_pages(seq_id, whole)
                if tensor:
                    self._tensors.append((tensor, state.read_tensor(seq_id, tensor)))
                    self._exact_pages[state].update(tensor.exact_pages)
        # The FP16 pages must be restored last.
        self._tensors.sort(key=lambda pair: bool(pair[0].exact_pages))
        self.nbytes = sum(data.nbytes for _, data in self._tensors)

    @staticmethod
    def max_bytes(store: DeviceKVStore, length: int) -> int:
        """Return the most that a copy of a sequence of `length` takes."""
        return sum(prod(tensor.shape) for tensor in store.saved_tensors(length, store.n_exact))

    def restorable_length(self, length: int) -> int:
        """Return how many of the first `length` positions can be restored. A window or recurrent state may give 0."""
        length = min(length, self.length)
        return length if self._store.can_restore(self.length, length) else 0

    def reusable_length(self, length: int, position: int) -> int:
        """Round `length` down to a restorable one that leaves the logits at `position` as accurate as fresh ones."""
        is_exact = {state: pages.__contains__ for state, pages in self._exact_pages.items()}
        return longest_exact_prefix(length, position, self.restorable_length, is_exact)

    def has_room(self, seq_id: Hashable, length: int) -> bool:
        """Say whether the device has room for `restore`."""
        return self._store.has_room_to_restore(seq_id, length)

    def restore(self, seq_id: Hashable, length: int) -> None:
        """Give the empty `seq_id` the first `length` positions."""
        self._store.restore(seq_id, length, self._tensors)


class HostEntry(NamedTuple):
    """One prefix in host memory."""

    keys: np.ndarray  # There is one for each token, and prompts are matched against them.
    priority: CheckpointPriority
    model_copy: HostCopy
    draft_head_copy: HostCopy | None

    @property
    def nbytes(self) -> int:
        head_bytes = self.draft_head_copy.nbytes if self.draft_head_copy else 0
        return self.model_copy.nbytes + head_bytes


class HostKVStore:
    """Keeps entries within a budget of bytes, and evicts the least recently used ones first."""

    def __init__(self) -> None:
        self.max_bytes = 0
        self.nbytes = 0
        self.entries: dict[Hashable, HostEntry] = {}  # The least recently used one comes first.

    def make_room(self, nbytes: int) -> None:
        """Evict entries until one more of `nbytes` fits. It must not exceed `max_bytes`."""
        while self.nbytes + nbytes > self.max_bytes or len(self.entries) >= _MAX_ENTRIES:
            self.remove(next(iter(self.entries)))

    def add(self, seq_id: Hashable, entry: HostEntry) -> None:
        self.entries[seq_id] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self.max_bytes:
            self.remove(next(iter(self.entries)))

    def remove(self, seq_id: Hashable) -> None:
        self.nbytes -= self.entries.pop(seq_id).nbytes

    def touch(self, seq_id: Hashable) -> None:
        """Mark an entry as the most recently used, if it is here."""
        if seq_id in self.entries:
            self.entries[seq_id] = self.entries.pop(seq_id)
