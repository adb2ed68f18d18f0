"""The calls that every kind of state answers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphs.cache.exact_ends import IsExact
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts
from syclama.runtime.batch import BatchShape

MOST_KEPT = 64


class Saved(NamedTuple):
    """One layer's tensor in a prompt cache."""

    layer: int
    name: str
    shape: tuple[int, ...]
    pages: tuple[int, ...] = ()  # the numbers of those that it holds, if not all


class State(ABC):
    """That of all layers of one kind on one device. It is sized without the device, and used once `attach`ed."""

    layers: Collection[int]
    buffers: list[Buffer]  # what the layers keep
    index_buffers: list[Buffer]  # what tells the kernels of a batch
    can_rewind = False  # a sequence can go back to any earlier length
    quantizes_pages = False  # the batch that was appended last completes a group of a centred cache
    exact_page_bytes = 0  # the size of one page of exact ends in all layers, or 0 if it keeps none
    most_kept = MOST_KEPT  # finished sequences that there is room for

    @abstractmethod
    def attach(self, device: Device) -> None:
        """Call once the buffers are allocated."""

    @abstractmethod
    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        """For that many more positions of each sequence."""

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        """Whether those sequences could grow by so much, and go on a little, if no other were kept."""
        return True

    @abstractmethod
    def append(self, batch: BatchShape) -> None:
        """Make room for the batch's rows, and tell the kernels where."""

    @abstractmethod
    def keepable(self, seq_id: Hashable, length: int) -> int:
        """The most of the first `length` positions that `seq_id` can go back to and continue from."""

    def is_exact(self, seq_id: Hashable, number: int) -> bool:
        """Say whether that page of `seq_id` still has the FP16 rows that exact ends need."""
        return True

    def reusable(self, length: int, position: int, is_exact: IsExact) -> int:
        """Return how much of a prefix may be kept without making the logits at `position` less exact."""
        return length

    def keep_ends_on_host(self, n_pages: int) -> int:
        """Let up to `n_pages` of evicted exact ends wait in host memory. Return the most bytes that they will take."""
        return 0

    @abstractmethod
    def go_back(self, seq_id: Hashable, length: int) -> bool:
        """To a length that is `keepable`. Returns whether what `record_again` gives must then run."""

    def record_again(self, facts: DeviceFacts) -> CommandGraph:
        """Take the state once more through some rows of the latest batch."""
        return CommandGraph(facts)

    @abstractmethod
    def fork(self, source: Hashable, target: Hashable) -> None:
        """They share memory until one of them writes."""

    @abstractmethod
    def free(self, seq_id: Hashable) -> None: ...

    @abstractmethod
    def saved(self, length: int, n_exact: int) -> Iterator[Saved]:
        """The tensors that a sequence of that length is saved as, by a context with that `kv_exact`."""

    def only_exact(self, seq_id: Hashable, tensor: Saved) -> Saved | None:
        """Leave out of `tensor` the exact ends that `seq_id` has lost. Return None if nothing remains."""
        return tensor

    @abstractmethod
    def save(self, seq_id: Hashable, tensor: Saved) -> np.ndarray: ...

    @abstractmethod
    def can_restore(self, saved_length: int, length: int) -> bool: ...

    def n_restored(self, length: int) -> int:
        """The positions that `start_at` needs room for."""
        return length

    @abstractmethod
    def start_at(self, seq_id: Hashable, length: int) -> None:
        """Give the empty `seq_id` that length, for `restore` to fill."""

    @abstractmethod
    def restore(self, seq_id: Hashable, tensor: Saved, data: np.ndarray) -> None: ...

    @abstractmethod
    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        """Append copies of the last `count` positions, a multiple of any page: a deep context for a benchmark."""

    def pages(self, sequences: Collection[Hashable] = ()) -> Counter[str]:
        """How many it has in all, how many are free, and how many `sequences` hold."""
        return Counter()

    @abstractmethod
    def traffic(self, first: int, count: int) -> int:
        """The bytes of it that `count` tokens read, one at a time from position `first` on."""

    @abstractmethod
    def figures(self) -> Counter[str]:
        """For `syclama plan`."""
