"""The bookkeeping of exact ends: a page that some query sees exactly has an FP16 twin. No device is involved.

A twin belongs to its page, so sequences share it when they share the page. It stays until its room is needed. A page
that needs a twin again gets its rows back from host memory if they were moved there, and otherwise from its quantized
rows. Such a twin is not exact, and `is_exact` says so, so that the owner can evaluate those positions again.
"""

from array import array
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from enum import IntEnum

from graphs.cache.exact_ends import ExactEnds
from graphs.cache.pages import HostRows, PagePair, PageTable, PageUpdates
from sycl_backend import ceil_div


class _Use(IntEnum):
    """What a sequence needs a page's FP16 rows for. The lowest is given up first."""

    NONE = 0
    ROLLBACK = 1  # Only going back within the latest batch needs them.
    IDLE_LAST = 2  # Without them, an idle sequence's last positions must be evaluated again.
    IDLE_FIRST = 3  # Without them, all of a long idle sequence must be evaluated again.
    RUNNING = 4


class ExactEndsTable(PageTable):
    """A page table whose pages may have FP16 twins.

    A fork is idle until it is appended to or truncated. Idle sequences give up their twins before running ones do.
    """

    def __init__(self, capacity: int, page_size: int, window: int | None, ends: ExactEnds, n_fp16_pages: int) -> None:
        super().__init__(capacity, page_size, window)
        self.ends = ends
        self.n_fp16_pages = n_fp16_pages
        self.fp16_pages: dict[int, int] = {}
        self.max_on_host = 0  # The number of twins whose rows may wait in host memory.
        self.on_host: dict[int, HostRows] = {}  # The exact rows of pages that have no twin now.
        self._free_twins = list(reversed(range(n_fp16_pages)))
        self._starts: dict[Hashable, int] = {}  # Where each sequence's latest batch began, the least recent first.
        self._idle: set[Hashable] = set()
        self._unsealed: dict[int, int] = {}  # Pages whose rows are in their twins alone, with the count of those.
        self._dequantized: set[int] = set()  # Pages whose twins were filled from their quantized rows.

    def exact_pages(self, start: int, end: int) -> list[int]:
        return self.ends.pages(start, end, self.page_size, self.window)

    def is_exact(self, seq: Hashable, number: int) -> bool:
        """Say whether the FP16 rows of that page of `seq` are still those that were written."""
        sequence = self[seq]
        if number < sequence.first_page:
            return False
        page = sequence.pages[number - sequence.first_page]
        return page in self.on_host or (page in self.fp16_pages and page not in self._dequantized)

    def mark_exact(self, page: int) -> None:
        """Call this after writing a page's original rows into its twin."""
        self._dequantized.discard(page)

    def _wanted(self, seq: Hashable, start: int = 1 << 62) -> dict[int, int]:
        """Map the numbers of the pages that the queries from `start` on see exactly to those pages."""
        sequence = self[seq]
        numbers = self.exact_pages(min(start, sequence.length), sequence.length)
        return {n: sequence.pages[n - sequence.first_page] for n in numbers if n >= sequence.first_page}

    def append(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        appended = self.extend(counts)
        size = self.page_size
        starts = {seq: self[seq].length - count for seq, count in counts.items() if count}
        self._idle.difference_update(starts)
        self._give_twins(starts, appended, written=True)
        appended.fp16_slots.extend(self.fp16_pages[slot // size] * size + slot % size for slot in appended.slots)
        if self.ends.centred:
            for seq, start in starts.items():
                self._complete_groups(seq, start, appended)
        return appended

    def _complete_groups(self, seq: Hashable, start: int, appended: PageUpdates) -> None:
        sequence = self[seq]
        size = self.page_size
        for number in range(start // size, ceil_div(sequence.length, size)):
            page = sequence.pages[number - sequence.first_page]
            n_rows = sequence.length - number * size
            if n_rows < size:
                self._unsealed[page] = n_rows
            else:
                self._unsealed.pop(page, None)
                appended.quantize_after.append(PagePair(page, self.fp16_pages[page], size))

    def prepare_to_attend(self, counts: Mapping[Hashable, int]) -> PageUpdates:
        """Give twins to the pages that the newest `counts` queries see exactly."""
        starts = {seq: min(self[seq].length - count, self._start(seq)) for seq, count in counts.items()}
        appended = PageUpdates()
        self._give_twins(starts, appended, written=False)
        return appended

    def prepare_to_save(self, seq: Hashable) -> PageUpdates:
        """Make both parts of `seq` whole, so that they can be read out."""
        appended = self.finish_last_page(seq)
        self._give_twins({seq: self[seq].length}, appended, written=False)
        return appended

    def finish_last_page(self, seq: Hashable) -> PageUpdates:
        """Make the quantized part of `seq` whole. This takes no twin from any other sequence."""
        appended = PageUpdates()
        page = self[seq].pages[-1]
        if page in self._unsealed:
            appended.quantize_before.append(PagePair(page, self.fp16_pages[page], self._unsealed.pop(page)))
        return appended

    def _start(self, seq: Hashable) -> int:
        return min(self._starts.get(seq, self[seq].length), self[seq].length)

    def _give_twins(self, starts: Mapping[Hashable, int], appended: PageUpdates, written: bool) -> None:
        has_rows: dict[int, bool] = {}  # Each page that needs a twin, and whether it holds rows already.
        for seq, start in starts.items():
            self._starts.pop(seq, None)
            self._starts[seq] = start
            for number, page in self._wanted(seq, start).items():
                has_rows[page] = not written or number * self.page_size < start
        returning = {page: self.on_host.pop(page) for page in has_rows if page in self.on_host}
        for target, source in appended.copies:
            if source in self.on_host or source in returning:
                returning[target] = returning[source] if source in returning else self.on_host[source]
        self._copy_twins(has_rows, appended)
        spare = self._least_needed(self.fp16_pages, but=has_rows)
        for page in [page for page in has_rows if page not in self.fp16_pages]:
            self._take_twin(page, spare, appended)
            if page in returning:
                appended.from_host.append((self.fp16_pages[page], returning[page]))
            elif has_rows[page]:
                appended.dequantize.append(PagePair(page, self.fp16_pages[page], self.page_size))
                self._dequantized.add(page)

    def _copy_twins(self, needed: Collection[int], appended: PageUpdates) -> None:
        """Give each copy of a shared page a copy of that page's twin."""
        for index, (target, source) in enumerate(appended.copies):
            if source not in self.fp16_pages:
                continue
            sources = [later for _, later in appended.copies[index:]]
            self._take_twin(target, self._least_needed(self.fp16_pages, but={*needed, *sources}), appended)
            appended.fp16_copies.append((self.fp16_pages[target], self.fp16_pages[source]))
            if source in self._dequantized:
                self._dequantized.add(target)

    def _least_needed(self, pages: Collection[int], but: Collection[int] = ()) -> Iterator[int]:
        """Yield `pages` in the order in which they should lose their FP16 rows."""
        needs = self._needs()
        candidates = [page for page in pages if page not in but]
        yield from sorted(candidates, key=lambda page: needs.get(page, (_Use.NONE, 0)))

    def _needs(self) -> dict[int, tuple[_Use, int]]:
        """Rank the pages that some sequence has a use for: by that use, and then by how recently the sequence ran."""
        needs: dict[int, tuple[_Use, int]] = {}
        for recency, (seq, start) in enumerate(self._starts.items()):
            uses = dict.fromkeys(self._wanted(seq, start).values(), _Use.ROLLBACK)
            for number, page in self._wanted(seq).items():
                if seq not in self._idle:
                    uses[page] = _Use.RUNNING
                elif number == 0 and self[seq].length > self.ends.span:
                    uses[page] = _Use.IDLE_FIRST
                else:
                    uses[page] = _Use.IDLE_LAST
            for page, use in uses.items():
                needs[page] = max(needs.get(page, (use, recency)), (use, recency))
        return needs

    def _take_twin(self, page: int, spare: Iterator[int], appended: PageUpdates) -> None:
        if not self._free_twins:
            self._evict_twin(next(spare), appended)
        self.fp16_pages[page] = self._free_twins.pop()

    def _evict_twin(self, page: int, appended: PageUpdates) -> None:
        if page in self._unsealed:
            appended.quantize_before.append(PagePair(page, self.fp16_pages[page], self._unsealed[page]))
        if self.max_on_host and page not in self._dequantized and self._ends_some_sequence(page):
            self.on_host[page] = rows = HostRows()
            appended.to_host.append((self.fp16_pages[page], rows))
            if len(self.on_host) > self.max_on_host:
                del self.on_host[next(self._least_needed(self.on_host))]
        self._free_twin(page)

    def _ends_some_sequence(self, page: int) -> bool:
        return any(page in self._wanted(seq).values() for seq in self._starts)

    def _free_twin(self, page: int) -> None:
        self._free_twins.append(self.fp16_pages.pop(page))
        self._unsealed.pop(page, None)
        self._dequantized.discard(page)

    def fp16_pages_needed(self, counts: Mapping[Hashable, int], appending: bool) -> int:
        """At the most, if no sequence is to lose what its latest batch needs."""
        spans = {seq: (self._start(seq), self[seq].length) for seq in self._starts}
        for seq, count in counts.items():
            length = self[seq].length if seq in self.sequences else 0
            if count:
                spans[seq] = (length, length + count) if appending else (min(length - count, self._start(seq)), length)
        return min(self.n_pages, sum(len(self.exact_pages(*span)) for span in spans.values())) + 1

    def resize(self, n_fp16_pages: int, appending: Iterable[Hashable]) -> list[tuple[int, int]]:
        """Renumber the twins for a new pool, and return (new, old) for each. Some may go if there are fewer."""
        self._starts |= {seq: self[seq].length for seq in appending if seq in self._starts}
        for page in list(self._least_needed(self.fp16_pages))[: max(0, len(self.fp16_pages) - n_fp16_pages)]:
            self._free_twin(page)
        moves = list(enumerate(self.fp16_pages.values()))
        self.fp16_pages = {page: twin for twin, page in enumerate(self.fp16_pages)}
        self.n_fp16_pages = n_fp16_pages
        self._free_twins = list(reversed(range(len(moves), n_fp16_pages)))
        return moves

    def _release(self, pages: "array[int]") -> None:
        super()._release(pages)
        for page in pages:
            if not self._references[page]:
                self.on_host.pop(page, None)
                if page in self.fp16_pages:
                    self._free_twin(page)

    def truncate(self, seq: Hashable, length: int) -> None:
        super().truncate(seq, length)
        self._idle.discard(seq)
        if self.ends.centred and (n_rows := length % self.page_size):
            page = self[seq].pages[-1]
            if (
                page in self.fp16_pages and self._references[page] == 1
            ):  # the batch that sealed it may have been cut short
                self._unsealed[page] = n_rows

    def fork(self, source: Hashable, target: Hashable) -> None:
        super().fork(source, target)
        self._starts[target] = self[source].length
        self._idle.add(target)

    def free(self, seq: Hashable) -> None:
        super().free(seq)
        self._starts.pop(seq, None)
        self._idle.discard(seq)
