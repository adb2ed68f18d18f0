"""The interface of what layers keep between batches: a KV cache, a sliding window of one, or a recurrent state.

A quantized KV cache also keeps the pages at each sequence's start and end in FP16. These are its "exact ends". The
methods about them do nothing by default.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphs.cache.exact_ends import IsExact
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts
from syclama.runtime.batch import BatchShape


class SavedTensor(NamedTuple):
    """Describes one layer's part of a saved sequence, in a prompt cache file or in host memory."""

    layer: int
    # This is "kv", "kv_exact" for the FP16 pages, "state" for a recurrent state, or "indexer_keys" or "indexer_open".
    name: str
    shape: tuple[int, ...]  # The last dimension counts bytes.
    exact_pages: tuple[int, ...] = ()  # A "kv_exact" tensor holds these of the sequence's pages, counted from 0.
    of_draft_head: bool = False


def in_file_order(tensors: Iterable[SavedTensor]) -> list[SavedTensor]:
    """Sort tensors as a prompt cache file has them: the indexers', the KV caches, FP16 pages and recurrent states."""
    return sorted(tensors, key=lambda tensor: (tensor.name, tensor.layer))


class PageCounts(NamedTuple):
    """Numbers of a cache's pages."""

    total: int = 0
    free: int = 0
    used: int = 0  # The sequences that were asked about have these.


class LayerState(ABC):
    """The state of all layers of one kind on one device. It is sized without the device, and used after `attach`."""

    layers: Collection[int]
    buffers: list[Buffer]  # These hold what the layers keep.
    index_buffers: list[Buffer]  # These tell the kernels where a batch's sequences are.
    can_rewind = False  # If this is true, a sequence can go back to any earlier length.
    # This is true if the latest batch fills a page that is quantized only once it is full, as in kv4, kv3 and kv2.
    quantizes_pages = False
    exact_page_bytes = 0  # This is the size of one FP16 page in all layers, or 0 if there are none.
    max_cached_prefixes = 64  # There is room for this many finished sequences.

    @abstractmethod
    def attach(self, device: Device) -> None:
        """Start to use `device`, on which the buffers have been allocated."""

    @abstractmethod
    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        """Say whether each sequence can grow by its count of positions now."""

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        """Say whether these sequences could grow by their counts and a little more, if all others were freed."""
        return True

    @abstractmethod
    def append(self, batch: BatchShape) -> None:
        """Make room for the batch's rows, and tell the kernels where they go."""

    @abstractmethod
    def resumable_length(self, seq_id: Hashable, length: int) -> int:
        """Round `length` down to one that the sequence can go back to and continue from."""

    @abstractmethod
    def truncate(self, seq_id: Hashable, length: int) -> bool:
        """Go back to a resumable `length`. Return True if the caller must then run `rollback_graph`."""

    def rollback_graph(self, facts: DeviceFacts) -> CommandGraph:
        """Build the graph that recomputes the state from those rows of the latest batch that `truncate` has kept."""
        return CommandGraph(facts)

    @abstractmethod
    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source`. They share memory until one of them writes."""

    @abstractmethod
    def free(self, seq_id: Hashable) -> None:
        """Release a sequence, if it exists."""

    def is_exact(self, seq_id: Hashable, page_number: int) -> bool:
        """Say whether that page of the sequence still has the FP16 rows that exact ends need."""
        return True

    def reusable_length(self, length: int, position: int, is_exact: IsExact) -> int:
        """Return how much of a prefix may be kept without making the logits at `position` less accurate."""
        return length

    def keep_exact_ends_on_host(self, n_pages: int) -> int:
        """Let up to `n_pages` evicted FP16 pages wait in host memory. Return the most bytes that they will take."""
        return 0

    @abstractmethod
    def saved_tensors(self, length: int, n_exact: int) -> Iterator[SavedTensor]:
        """List the tensors that a sequence of `length` is saved as, by a context whose `kv_exact` is `n_exact`."""

    def unpaged_tensors(self, length: int) -> list[SavedTensor]:
        """List those of `saved_tensors` that belong to no page, and are valid at that length only."""
        return []

    def without_lost_pages(self, seq_id: Hashable, tensor: SavedTensor) -> SavedTensor | None:
        """Leave out of `tensor` the FP16 pages that the sequence has lost. Return None if nothing remains."""
        return tensor

    @abstractmethod
    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        """Read one of `saved_tensors` from the device, as bytes of `tensor.shape`."""

    @abstractmethod
    def can_restore(self, saved_length: int, length: int) -> bool:
        """Say whether a sequence that was saved at `saved_length` can give back its first `length` positions."""

    def n_restored(self, length: int) -> int:
        """Return how many positions `start_at` needs room for."""
        return length

    @abstractmethod
    def start_at(self, seq_id: Hashable, length: int) -> None:
        """Give an empty sequence that length, for `write_tensor` to fill."""

    @abstractmethod
    def write_tensor(self, seq_id: Hashable, tensor: SavedTensor, data: np.ndarray) -> None:
        """Restore what `read_tensor` returned."""

    @abstractmethod
    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        """Append copies of the last `count` positions, which are whole pages, to give a benchmark a long context."""

    def count_pages(self, seq_ids: Collection[Hashable] = ()) -> PageCounts:
        return PageCounts()

    @abstractmethod
    def traffic(self, first: int, count: int) -> int:
        """Return the bytes of this state that decoding `count` tokens reads, from position `first` on."""

    @abstractmethod
    def figures(self) -> Counter[str]:
        """Return the counts of layers and bytes that `syclama plan` prints."""
