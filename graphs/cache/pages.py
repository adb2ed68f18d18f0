"""The cache's bookkeeping: which pages hold which positions of which sequence. No device is involved."""

from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sycl_backend import Error, ceil_div


@dataclass
class Sequence:
    length: int = 0  # the next position; evictions do not change it
    first_page: int = 0  # the number of leading pages that were evicted
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class PagePair(NamedTuple):
    """A page and its exact twin: see twinned.py and fp16_pages.cl."""

    page: int
    twin: int
    n_rows: int


@dataclass
class HostRows:
    """A twin's rows in host memory: an array for each layer's pool, as `PagePool.read_tokens` returns it."""

    by_pool: dict[Hashable, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class PageUpdates:
    """What the device must do for a batch, in order."""

    to_host: list[tuple[int, HostRows]] = field(default_factory=list)  # twins to read out before they are reused
    quantize_before: list[PagePair] = field(
        default_factory=list
    )  # groups to seal as they are, since they lose their twins
    copies: list[tuple[int, int]] = field(default_factory=list)  # (target, source) of shared pages
    fp16_copies: list[tuple[int, int]] = field(default_factory=list)
    dequantize: list[PagePair] = field(default_factory=list)  # twins to fill from their pages
    from_host: list[tuple[int, HostRows]] = field(default_factory=list)  # twins to fill from host memory
    slots: list[int] = field(default_factory=list)  # page * page_size + offset, for each new token
    fp16_slots: list[int] = field(default_factory=list)
    quantize_after: list[PagePair] = field(default_factory=list)  # groups that the new tokens fill


def pages_for(capacity: int, page_size: int, window: int | None) -> int:
    """A window slides across page boundaries, so it touches one page more than it fills."""
    return ceil_div(capacity, page_size) + (window is not None)


class PageTable:
    def __init__(self, capacity: int, page_size: int, window: int | None = None) -> None:
        self.capacity, self.page_size, self.window = capacity, page_size, window
        self.n_pages = pages_for(capacity, page_size, window)
        self.sequences: dict[Hashable, Sequence] = {}
        self._free = list(reversed(range(self.n_pages)))
        self._references = [0] * self.n_pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def __getitem__(self, seq: Hashable) -> Sequence:
        try:
            return self.sequences[seq]
        except KeyError:
            raise Error(f"the cache has no sequence {seq!r}; it has {list(self.sequences) or 'none'}") from None

    def first_kept(self, seq: Hashable) -> int:
        return self[seq].first_page * self.page_size

    def first_visible(self, position: int) -> int:
        """The first key that a query at `position` sees."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def visible(self, seq: Hashable, n_queries: int, causal: bool) -> range:
        """The keys that the newest `n_queries` positions of `seq` see, all of which must be here."""
        length = self[seq].length
        if not length or (causal and n_queries > length):
            raise Error(f"there are {n_queries} queries, and sequence {seq!r} has {length} keys; append K and V first")
        if (first := self.first_visible(length - n_queries)) < self.first_kept(seq):
            raise Error(
                f"the newest {n_queries} queries of sequence {seq!r} see keys from {first}, but those before "
                f"{self.first_kept(seq)} were evicted; attend from the latest append alone"
            )
        return range(first, length)

    def append(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """For a batch that will be run."""
        return self.extend(counts)

    def extend(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Make room for `counts` new tokens of each sequence: for all of them, or for none."""
        self.check_room(counts)
        growing = self._growing(counts)
        for seq, (sequence, count) in zip(counts, growing, strict=True):
            self.sequences[seq] = sequence
            if count and (evicted := self._evictable(sequence)):
                self._release(sequence.pages[:evicted])
                del sequence.pages[:evicted]
                sequence.first_page += evicted
        appended = PageUpdates()
        for sequence, count in growing:
            self._extend(sequence, count, appended)
        return appended

    def _evictable(self, sequence: Sequence) -> int:
        # The newest token's window stays too, so that it can be attended from again after a rollback.
        return max(0, self.first_visible(sequence.length - 1) // self.page_size - sequence.first_page)

    def _growing(self, counts: Mapping[Hashable, int]) -> list[tuple[Sequence, int]]:
        return [(self.sequences.get(seq) or Sequence(), count) for seq, count in counts.items()]

    def check_room(self, counts: Mapping[Hashable, int]) -> None:
        growing = self._growing(counts)
        dropped: dict[int, int] = {}
        needed = 0
        for sequence, count in growing:
            if self.window is None and sequence.length + count > self.capacity:
                raise Error(
                    f"the cache is full: it holds {self.capacity} tokens, and {sequence.length} + {count} is more"
                )
            if not count:
                continue
            needed += ceil_div(sequence.length + count, self.page_size) - sequence.first_page - len(sequence.pages)
            for page in sequence.pages[: self._evictable(sequence)]:
                dropped[page] = dropped.get(page, 0) + 1
        available = len(self._free) + sum(self._references[page] == drops for page, drops in dropped.items())
        for sequence, count in growing:
            if count and sequence.length % self.page_size:
                last = sequence.pages[-1]
                if self._references[last] - dropped.get(last, 0) > 1:
                    needed += 1
                    dropped[last] = dropped.get(last, 0) + 1
        if needed > available:
            raise Error(
                f"the cache is full: {sum(count for _, count in growing)} more tokens need {needed} pages of "
                f"{self.page_size}, and {available} of {self.n_pages} are free; free a sequence, or raise the capacity "
                f"of {self.capacity}"
            )

    def _extend(self, sequence: Sequence, count: int, appended: PageUpdates) -> None:
        end = sequence.length + count
        while sequence.length < end:
            offset = sequence.length % self.page_size
            if offset == 0:
                sequence.pages.append(self._take())
            elif self._references[shared := sequence.pages[-1]] > 1:
                self._references[shared] -= 1
                sequence.pages[-1] = self._take()
                appended.copies.append((sequence.pages[-1], shared))
            first, taken = (
                sequence.pages[-1] * self.page_size + offset,
                min(self.page_size - offset, end - sequence.length),
            )
            appended.slots.extend(range(first, first + taken))
            sequence.length += taken

    def _take(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page

    def _release(self, pages: "array[int]") -> None:
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)

    def shortest_length(self, seq: Hashable) -> int:
        """How far `seq` can be rolled back and still be continued, short of emptying it."""
        first = self.first_kept(seq)
        return first + self.window - 1 + (self.window == 1) if first and self.window else 0

    def check_truncate(self, seq: Hashable, length: int) -> None:
        if not 0 <= length <= self[seq].length:
            raise Error(f"cannot keep {length} positions of a sequence that has {self[seq].length}")
        if 0 < length < (shortest := self.shortest_length(seq)):
            raise Error(
                f"cannot roll back to {length} positions: the window of {self.window} has evicted those before "
                f"{self.first_kept(seq)}; keep at least {shortest}, or 0 to start again"
            )

    def truncate(self, seq: Hashable, length: int) -> None:
        self.check_truncate(seq, length)
        sequence = self[seq]
        if not length:
            sequence.first_page = 0
        kept = ceil_div(length, self.page_size) - sequence.first_page
        self._release(sequence.pages[kept:])
        del sequence.pages[kept:]
        sequence.length = length

    def start(self, seq: Hashable, position: int) -> None:
        """Start `seq` at a page's first `position`, as if all before it had been evicted."""
        assert position % self.page_size == 0 and not self.sequences.get(seq, Sequence()).pages
        self.sequences[seq] = Sequence(position, position // self.page_size)

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source` that shares its pages until one of them writes."""
        original = self[source]
        if target in self.sequences:
            raise Error(f"cannot fork into sequence {target!r}, which exists; free it first")
        for page in original.pages:
            self._references[page] += 1
        self.sequences[target] = Sequence(original.length, original.first_page, original.pages[:])

    def free(self, seq: Hashable) -> None:
        self._release(self[seq].pages)
        del self.sequences[seq]
