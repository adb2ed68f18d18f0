"""The KV cache's page table: which pages hold which positions of which sequence. No device is involved.

Pages are what vLLM calls blocks. They are reference-counted, so forked sequences share them until one of them writes.
With a sliding window, a sequence's old pages are evicted as it grows.
"""

from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sycl_backend import Error, ceil_div


@dataclass
class SequencePages:
    """One sequence's pages. Position `p` lies in `pages[p // page_size - first_page]`."""

    length: int = 0  # This is the next position. Evictions do not change it.
    first_page: int = 0  # This many leading pages were evicted.
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class PagePair(NamedTuple):
    """A quantized page and the FP16 page with the same positions. fp16_pages.cl has the same fields."""

    page: int
    fp16_page: int
    n_rows: int


@dataclass
class HostRows:
    """An FP16 page in host memory: an array for each layer's pool, as `PagePool.read_tokens` returns it."""

    by_pool: dict[Hashable, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class PageUpdates:
    """What the device must do for a batch, in the order of the fields.

    A plain table fills only `copies` and `slots`. The rest is for a quantized cache that also keeps some pages in FP16:
    each sequence's first and last positions, and a centred type's pages until they are full.

    Attributes:
        to_host: FP16 pages to read into host memory before they are reused.
        quantize_before: Partly filled pages of a centred type to quantize as they are, since they lose their FP16 page.
        copies: The (target, source) of each shared page that a sequence is about to write to.
        fp16_copies: The same for their FP16 pages.
        dequantize: FP16 pages to fill from their quantized pages.
        from_host: FP16 pages to fill from host memory.
        slots: Where each new token goes, as `page * page_size + offset`.
        fp16_slots: The same in the FP16 pages.
        quantize_after: The pages of a centred type that the new tokens fill up.
    """

    to_host: list[tuple[int, HostRows]] = field(default_factory=list)
    quantize_before: list[PagePair] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    fp16_copies: list[tuple[int, int]] = field(default_factory=list)
    dequantize: list[PagePair] = field(default_factory=list)
    from_host: list[tuple[int, HostRows]] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    fp16_slots: list[int] = field(default_factory=list)
    quantize_after: list[PagePair] = field(default_factory=list)


def pages_for(capacity: int, page_size: int, window: int | None) -> int:
    """Return the number of pages that a cache of `capacity` tokens needs."""
    n_pages = ceil_div(capacity, page_size)
    # A window slides across page boundaries, so it touches one page more than it fills.
    return n_pages if window is None else n_pages + 1


class PageTable:
    """Allocates pages to sequences. Any hashable value may name a sequence, and `table[seq]` returns its pages."""

    def __init__(self, capacity: int, page_size: int, window: int | None = None) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self.window = window
        self.n_pages = pages_for(capacity, page_size, window)
        self.sequences: dict[Hashable, SequencePages] = {}
        self._free = list(reversed(range(self.n_pages)))
        self._ref_counts = [0] * self.n_pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def __getitem__(self, seq: Hashable) -> SequencePages:
        try:
            return self.sequences[seq]
        except KeyError:
            raise Error(f"the cache has no sequence {seq!r}; it has {list(self.sequences) or 'none'}") from None

    def first_kept(self, seq: Hashable) -> int:
        """Return the first position of `seq` that has not been evicted."""
        return self[seq].first_page * self.page_size

    def first_visible(self, position: int) -> int:
        """Return the first key that a query at `position` sees."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def visible(self, seq: Hashable, n_queries: int, causal: bool) -> range:
        """Return the keys that the newest `n_queries` positions of `seq` see. Raise if any of them is missing."""
        length = self[seq].length
        if not length or (causal and n_queries > length):
            raise Error(f"there are {n_queries} queries, and sequence {seq!r} has {length} keys; append K and V first")
        first = self.first_visible(length - n_queries)
        if first < self.first_kept(seq):
            raise Error(
                f"the newest {n_queries} queries of sequence {seq!r} see keys from {first}, but those before "
                f"{self.first_kept(seq)} were evicted; attend from the latest append alone"
            )
        return range(first, length)

    def append(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Make room for a batch that will be run. `counts` has each sequence's number of new tokens."""
        return self.extend(counts)

    def extend(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Allocate pages for `counts` new tokens of each sequence: for all of them, or for none.

        Unlike `append`, this hands out no FP16 pages in a subclass, so it suits pages that the caller fills itself.
        """
        self.check_room(counts)
        # All evictions come first, since one sequence may need the pages that another gives up.
        for seq, count in counts.items():
            if seq not in self.sequences:
                self.sequences[seq] = SequencePages()
            if count:
                self._evict_old_pages(self.sequences[seq])
        updates = PageUpdates()
        for seq, count in counts.items():
            self._assign_slots(self.sequences[seq], count, updates)
        return updates

    def check_room(self, counts: Mapping[Hashable, int]) -> None:
        """Raise an `Error` if `extend` would run out of pages. Nothing changes."""
        growing = [(self.sequences.get(seq) or SequencePages(), count) for seq, count in counts.items()]
        dropped_refs: dict[int, int] = {}
        needed = 0
        for sequence, count in growing:
            if self.window is None and sequence.length + count > self.capacity:
                raise Error(
                    f"the cache is full: it holds {self.capacity} tokens, and {sequence.length} + {count} is more"
                )
            if not count:
                continue
            needed += ceil_div(sequence.length + count, self.page_size) - sequence.first_page - len(sequence.pages)
            for page in sequence.pages[: self._n_evictable(sequence)]:
                dropped_refs[page] = dropped_refs.get(page, 0) + 1
        freed = [page for page, n_dropped in dropped_refs.items() if n_dropped == self._ref_counts[page]]
        available = len(self._free) + len(freed)

        # A sequence that writes into a shared page takes a copy, and so gives up its reference.
        for sequence, count in growing:
            if count and sequence.length % self.page_size:
                last_page = sequence.pages[-1]
                if self._ref_counts[last_page] - dropped_refs.get(last_page, 0) > 1:
                    needed += 1
                    dropped_refs[last_page] = dropped_refs.get(last_page, 0) + 1
        if needed > available:
            raise Error(
                f"the cache is full: {sum(counts.values())} more tokens need {needed} pages of {self.page_size}, and "
                f"{available} of {self.n_pages} are free; free a sequence, or raise the capacity of {self.capacity}"
            )

    def shortest_length(self, seq: Hashable) -> int:
        """Return the least length, other than 0, to which `seq` can be rolled back and still be continued."""
        first = self.first_kept(seq)
        if not first or not self.window:
            return 0
        # The next query sees window - 1 earlier keys. At least one must stay, so that the sequence keeps a page.
        return first + max(self.window - 1, 1)

    def check_truncate(self, seq: Hashable, length: int) -> None:
        """Raise an `Error` if `truncate` would fail. Nothing changes."""
        if not 0 <= length <= self[seq].length:
            raise Error(f"cannot keep {length} positions of a sequence that has {self[seq].length}")
        shortest = self.shortest_length(seq)
        if 0 < length < shortest:
            raise Error(
                f"cannot roll back to {length} positions: the window of {self.window} has evicted those before "
                f"{self.first_kept(seq)}; keep at least {shortest}, or 0 to start again"
            )

    def truncate(self, seq: Hashable, length: int) -> None:
        """Keep the first `length` positions of `seq`."""
        self.check_truncate(seq, length)
        sequence = self[seq]
        if not length:
            sequence.first_page = 0
        n_kept = ceil_div(length, self.page_size) - sequence.first_page
        self._release(sequence.pages[n_kept:])
        del sequence.pages[n_kept:]
        sequence.length = length

    def start(self, seq: Hashable, position: int) -> None:
        """Start `seq` at `position`, which is the first of a page, as if all before it had been evicted."""
        assert position % self.page_size == 0
        assert seq not in self.sequences or not self.sequences[seq].pages
        self.sequences[seq] = SequencePages(position, position // self.page_size)

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source` that shares its pages until one of them writes."""
        original = self[source]
        if target in self.sequences:
            raise Error(f"cannot fork into sequence {target!r}, which exists; free it first")
        for page in original.pages:
            self._ref_counts[page] += 1
        self.sequences[target] = SequencePages(original.length, original.first_page, original.pages[:])

    def free(self, seq: Hashable) -> None:
        self._release(self[seq].pages)
        del self.sequences[seq]

    def _n_evictable(self, sequence: SequencePages) -> int:
        # The newest token's window stays too, so that it can be attended from again after a rollback.
        return max(0, self.first_visible(sequence.length - 1) // self.page_size - sequence.first_page)

    def _evict_old_pages(self, sequence: SequencePages) -> None:
        n_evicted = self._n_evictable(sequence)
        if n_evicted:
            self._release(sequence.pages[:n_evicted])
            del sequence.pages[:n_evicted]
            sequence.first_page += n_evicted

    def _assign_slots(self, sequence: SequencePages, count: int, updates: PageUpdates) -> None:
        """Grow `sequence` by `count` tokens, and add their slots and any copy of a shared page to `updates`."""
        end = sequence.length + count
        while sequence.length < end:
            offset = sequence.length % self.page_size
            if offset == 0:
                sequence.pages.append(self._allocate())
            elif self._ref_counts[sequence.pages[-1]] > 1:
                shared = sequence.pages[-1]
                self._ref_counts[shared] -= 1
                sequence.pages[-1] = self._allocate()
                updates.copies.append((sequence.pages[-1], shared))
            first_slot = sequence.pages[-1] * self.page_size + offset
            n_slots = min(self.page_size - offset, end - sequence.length)
            updates.slots.extend(range(first_slot, first_slot + n_slots))
            sequence.length += n_slots

    def _allocate(self) -> int:
        page = self._free.pop()
        self._ref_counts[page] = 1
        return page

    def _release(self, pages: "array[int]") -> None:
        """Drop one reference to each of `pages`."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free.append(page)
