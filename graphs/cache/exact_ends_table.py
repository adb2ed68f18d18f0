"""The page table of a quantized KV cache that also keeps some pages in FP16. No device is involved.

A query sees its sequence's first and last positions, its *exact ends*, unquantized. So each page that holds such
positions has an FP16 page too, from a small second pool. The centred types (kv4, kv3, kv2) also need one for a page
that is not full yet, because they subtract the page's mean.

An FP16 page belongs to its quantized page, so sequences share it when they share that page. It stays until its room is
needed. A page that needs one again gets its rows back from host memory if they were moved there, and otherwise by
dequantizing. Dequantized rows are not exact, and `is_exact` says so, so that the caller can evaluate them again.

Here a *page* is an index into the pool, and a *number* counts pages from the start of a sequence.
"""

from array import array
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from enum import IntEnum

from graphs.cache.exact_ends import ExactEnds
from graphs.cache.pages import HostRows, PagePair, PageTable, PageUpdates
from sycl_backend import ceil_div


class _Priority(IntEnum):
    """What a sequence needs a page's FP16 rows for. The lowest is evicted first."""

    NONE = 0
    ROLLBACK = 1  # Only going back within the latest batch needs them.
    IDLE_LAST = 2  # Without them, an idle sequence's last positions must be evaluated again.
    IDLE_FIRST = 3  # Without them, all of a long idle sequence must be evaluated again.
    RUNNING = 4


class ExactEndsTable(PageTable):
    """A page table that also hands out FP16 pages.

    A fork is idle until it is appended to or truncated. Idle sequences give up their FP16 pages before running ones do.

    Attributes:
        ends: The rule that says which positions are exact.
        fp16_pages: The FP16 page of each page that has one.
        on_host: The exact rows of pages that have lost their FP16 page, and may need them again.
        max_on_host: The most pages that `on_host` may hold. The caller sets it.
    """

    def __init__(self, capacity: int, page_size: int, window: int | None, ends: ExactEnds, n_fp16_pages: int) -> None:
        super().__init__(capacity, page_size, window)
        self.ends = ends
        self.n_fp16_pages = n_fp16_pages
        self.fp16_pages: dict[int, int] = {}
        self.max_on_host = 0
        self.on_host: dict[int, HostRows] = {}
        self._free_fp16_pages = list(reversed(range(n_fp16_pages)))
        # This has the position at which each sequence's latest batch began. The least recent sequence comes first.
        self._batch_starts: dict[Hashable, int] = {}
        self._idle: set[Hashable] = set()
        # These pages of a centred type have their rows in their FP16 page alone. Each maps to its number of rows.
        self._unquantized: dict[int, int] = {}
        # These pages' FP16 pages were filled from their quantized rows.
        self._dequantized: set[int] = set()

    def exact_pages(self, start: int, end: int) -> list[int]:
        """Return the numbers of the pages that a sequence's queries from `start` to `end` see exactly."""
        return self.ends.pages(start, end, self.page_size, self.window)

    def is_exact(self, seq: Hashable, number: int) -> bool:
        """Say whether the FP16 rows of that page of `seq` are still those that were written."""
        sequence = self[seq]
        if number < sequence.first_page:
            return False
        page = sequence.pages[number - sequence.first_page]
        return page in self.on_host or (page in self.fp16_pages and page not in self._dequantized)

    def mark_exact(self, page: int) -> None:
        """Call this after writing a page's original rows into its FP16 page."""
        self._dequantized.discard(page)

    def append(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Make room for a batch, in the FP16 pages too. `counts` has each sequence's number of new tokens."""
        updates = self.extend(counts)
        starts = {seq: self[seq].length - count for seq, count in counts.items() if count}
        self._idle.difference_update(starts)
        self._assign_fp16_pages(starts, updates, appending=True)
        size = self.page_size
        updates.fp16_slots.extend(self.fp16_pages[slot // size] * size + slot % size for slot in updates.slots)
        if self.ends.centred:
            for seq, start in starts.items():
                self._quantize_filled_pages(seq, start, updates)
        return updates

    def prepare_to_attend(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Give an FP16 page to each page that the sequences' newest `counts` queries see exactly."""
        starts = {seq: min(self[seq].length - count, self._batch_start(seq)) for seq, count in counts.items()}
        updates = PageUpdates()
        self._assign_fp16_pages(starts, updates, appending=False)
        return updates

    def prepare_to_save(self, seq: Hashable) -> PageUpdates:
        """Bring both the quantized pages and the FP16 pages of `seq` up to date, so that they can be read."""
        updates = self.finish_last_page(seq)
        self._assign_fp16_pages({seq: self[seq].length}, updates, appending=False)
        return updates

    def finish_last_page(self, seq: Hashable) -> PageUpdates:
        """Quantize the last page of `seq` if it is still waiting to fill up. No other sequence loses an FP16 page."""
        updates = PageUpdates()
        page = self[seq].pages[-1]
        if page in self._unquantized:
            updates.quantize_before.append(PagePair(page, self.fp16_pages[page], self._unquantized.pop(page)))
        return updates

    def fp16_pages_needed(self, counts: Mapping[Hashable, int], appending: bool) -> int:
        """Return how many FP16 pages are enough for a batch, if no sequence is to lose what its latest batch needs.

        `counts` are new tokens if `appending`, and otherwise the newest positions, from which attention will run.
        """
        queries = {seq: (self._batch_start(seq), self[seq].length) for seq in self._batch_starts}
        for seq, count in counts.items():
            if not count:
                continue
            length = self[seq].length if seq in self.sequences else 0
            if appending:
                queries[seq] = (length, length + count)
            else:
                queries[seq] = (min(length - count, self._batch_start(seq)), length)
        n_exact_pages = sum(len(self.exact_pages(start, end)) for start, end in queries.values())
        # One more is for the copy of a shared page.
        return min(self.n_pages, n_exact_pages) + 1

    def resize(self, n_fp16_pages: int, appending: Iterable[Hashable]) -> list[tuple[int, int]]:
        """Renumber the FP16 pages for a new pool of `n_fp16_pages`, and return the (new, old) of each that stays.

        If the new pool is too small for them all, the least needed go. The sequences in `appending` are about to run
        another batch, so they no longer need to roll back their latest one.
        """
        for seq in appending:
            if seq in self._batch_starts:
                self._batch_starts[seq] = self[seq].length
        n_surplus = max(0, len(self.fp16_pages) - n_fp16_pages)
        for page in list(self._eviction_order(self.fp16_pages))[:n_surplus]:
            self._free_fp16_page(page)
        moves = list(enumerate(self.fp16_pages.values()))
        self.fp16_pages = {page: fp16_page for fp16_page, page in enumerate(self.fp16_pages)}
        self.n_fp16_pages = n_fp16_pages
        self._free_fp16_pages = list(reversed(range(len(moves), n_fp16_pages)))
        return moves

    def truncate(self, seq: Hashable, length: int) -> None:
        super().truncate(seq, length)
        self._idle.discard(seq)
        n_rows = length % self.page_size
        if self.ends.centred and n_rows:
            # The batch that was to quantize this page may have been cut short, so it must be quantized again.
            page = self[seq].pages[-1]
            if page in self.fp16_pages and self._ref_counts[page] == 1:
                self._unquantized[page] = n_rows

    def fork(self, source: Hashable, target: Hashable) -> None:
        super().fork(source, target)
        self._batch_starts[target] = self[source].length
        self._idle.add(target)

    def free(self, seq: Hashable) -> None:
        super().free(seq)
        self._batch_starts.pop(seq, None)
        self._idle.discard(seq)

    def _release(self, pages: "array[int]") -> None:
        super()._release(pages)
        for page in pages:
            if not self._ref_counts[page]:
                self.on_host.pop(page, None)
                if page in self.fp16_pages:
                    self._free_fp16_page(page)

    def _batch_start(self, seq: Hashable) -> int:
        """Return where the latest batch of `seq` began, or its length if it was rolled back further than that."""
        length = self[seq].length
        return min(self._batch_starts.get(seq, length), length)

    def _pages_seen_exactly(self, seq: Hashable, start: int | None = None) -> dict[int, int]:
        """Return the pages, by their numbers, that the queries from `start` on see exactly.

        With no `start`, they are the pages that `seq` needs to continue.
        """
        sequence = self[seq]
        start = sequence.length if start is None else min(start, sequence.length)
        return {
            number: sequence.pages[number - sequence.first_page]
            for number in self.exact_pages(start, sequence.length)
            if number >= sequence.first_page
        }

    def _quantize_filled_pages(self, seq: Hashable, start: int, updates: PageUpdates) -> None:
        """List the pages that the new tokens from `start` on fill up, and note a last page that is not full."""
        sequence = self[seq]
        size = self.page_size
        for number in range(start // size, ceil_div(sequence.length, size)):
            page = sequence.pages[number - sequence.first_page]
            n_rows = sequence.length - number * size
            if n_rows < size:
                self._unquantized[page] = n_rows
            else:
                self._unquantized.pop(page, None)
                updates.quantize_after.append(PagePair(page, self.fp16_pages[page], size))

    def _assign_fp16_pages(self, starts: Mapping[Hashable, int], updates: PageUpdates, appending: bool) -> None:
        """Give an FP16 page to each page that a sequence's queries from its start on see exactly.

        If `appending`, the positions from that start on are about to be written, so they need no earlier contents.
        """
        has_rows: dict[int, bool] = {}  # This has each page that needs an FP16 page, and whether it holds rows already.
        for seq, start in starts.items():
            # Removing the sequence first moves it to the end, as the most recent.
            self._batch_starts.pop(seq, None)
            self._batch_starts[seq] = start
            for number, page in self._pages_seen_exactly(seq, start).items():
                has_rows[page] = not appending or number * self.page_size < start

        # Take the rows that come back from the host now, so that the evictions below cannot drop them.
        from_host = {page: self.on_host.pop(page) for page in has_rows if page in self.on_host}
        for target, source in updates.copies:
            if source in from_host:
                from_host[target] = from_host[source]
            elif source in self.on_host:
                from_host[target] = self.on_host[source]
        self._copy_fp16_pages(has_rows, updates)

        victims = self._eviction_order(self.fp16_pages, excluding=has_rows)
        missing = [page for page in has_rows if page not in self.fp16_pages]
        for page in missing:
            self._allocate_fp16_page(page, victims, updates)
            if page in from_host:
                updates.from_host.append((self.fp16_pages[page], from_host[page]))
            elif has_rows[page]:
                updates.dequantize.append(PagePair(page, self.fp16_pages[page], self.page_size))
                self._dequantized.add(page)

    def _copy_fp16_pages(self, needed: Collection[int], updates: PageUpdates) -> None:
        """Give each copy of a shared page a copy of that page's FP16 page. None of `needed` is evicted for it."""
        for index, (target, source) in enumerate(updates.copies):
            if source not in self.fp16_pages:
                continue
            sources_to_copy = [later_source for _, later_source in updates.copies[index:]]
            victims = self._eviction_order(self.fp16_pages, excluding={*needed, *sources_to_copy})
            self._allocate_fp16_page(target, victims, updates)
            updates.fp16_copies.append((self.fp16_pages[target], self.fp16_pages[source]))
            if source in self._dequantized:
                self._dequantized.add(target)

    def _eviction_order(self, pages: Collection[int], excluding: Collection[int] = ()) -> Iterator[int]:
        """Yield `pages` in the order in which they should lose their FP16 rows.

        This is a generator so that the ranking, which is slow, happens only if a page is really asked for.
        """
        priorities = self._priorities()
        candidates = [page for page in pages if page not in excluding]
        yield from sorted(candidates, key=lambda page: priorities.get(page, (_Priority.NONE, 0)))

    def _priorities(self) -> dict[int, tuple[_Priority, int]]:
        """Rank the pages that some sequence has a use for: by that use, and then by how recently the sequence ran."""
        ranks: dict[int, tuple[_Priority, int]] = {}
        for recency, (seq, start) in enumerate(self._batch_starts.items()):
            priorities = dict.fromkeys(self._pages_seen_exactly(seq, start).values(), _Priority.ROLLBACK)
            for number, page in self._pages_seen_exactly(seq).items():
                if seq not in self._idle:
                    priorities[page] = _Priority.RUNNING
                elif number == 0 and self[seq].length > self.ends.span:
                    priorities[page] = _Priority.IDLE_FIRST
                else:
                    priorities[page] = _Priority.IDLE_LAST
            for page, priority in priorities.items():
                rank = (priority, recency)
                ranks[page] = max(ranks.get(page, rank), rank)
        return ranks

    def _allocate_fp16_page(self, page: int, victims: Iterator[int], updates: PageUpdates) -> None:
        """Give `page` an FP16 page. If none is free, the next of `victims` loses its own."""
        if not self._free_fp16_pages:
            self._evict_fp16_page(next(victims), updates)
        self.fp16_pages[page] = self._free_fp16_pages.pop()

    def _evict_fp16_page(self, page: int, updates: PageUpdates) -> None:
        """Take the FP16 page from `page`. Its rows go to host memory if a sequence will need them to continue."""
        fp16_page = self.fp16_pages[page]
        if page in self._unquantized:
            updates.quantize_before.append(PagePair(page, fp16_page, self._unquantized[page]))
        if self.max_on_host and page not in self._dequantized and self._is_needed_to_continue(page):
            host_rows = HostRows()
            self.on_host[page] = host_rows
            updates.to_host.append((fp16_page, host_rows))
            if len(self.on_host) > self.max_on_host:
                least_needed = next(self._eviction_order(self.on_host))
                del self.on_host[least_needed]
        self._free_fp16_page(page)

    def _is_needed_to_continue(self, page: int) -> bool:
        return any(page in self._pages_seen_exactly(seq).values() for seq in self._batch_starts)

    def _free_fp16_page(self, page: int) -> None:
        self._free_fp16_pages.append(self.fp16_pages.pop(page))
        self._unquantized.pop(page, None)
        self._dequantized.discard(page)
