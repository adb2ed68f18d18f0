"""The bookkeeping of exact ends: a page that some query sees exactly has an FP16 twin. No device is involved.

A twin belongs to its page, so sequences share it when they share the page. It stays until its room is needed.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from graphs.cache.pages import Appended, Job, PageTable
from graphs.cache.shape import CacheShape
from sycl_backend import ceil_div, round_up

FIRST_EXACT = 4


class Ends(NamedTuple):
    """Which keys a query sees exactly: the first few, and all from its `edge` on."""

    n_last: int
    step: int  # by which the edge moves
    centred: bool  # a page is quantized only when it is full

    @classmethod
    def of(cls, shape: CacheShape, period: int = 1) -> "Ends":
        """`period` devices share each page's positions."""
        centred = shape.layout.centred
        return cls(shape.exact, round_up(128, shape.page_size * period) if centred else 64, centred)

    @property
    def n_first(self) -> int:
        return FIRST_EXACT if self.n_last else 0

    def edge(self, position: int) -> int:
        return max(0, position + 1 - self.n_last) // self.step * self.step

    def pages(self, start: int, end: int, page_size: int, window: int | None) -> list[int]:
        """The numbers of those that the queries from `start` on need, and the one before, which may be run again."""
        oldest = max(0, start - (window or start))
        last = range(max(self.edge(start - 1), oldest) // page_size, ceil_div(end, page_size))
        return [0, *last] if oldest < self.n_first and last.start else [*last]

    def twins_for(self, n_sequences: int, n_rows: int, page_size: int) -> int:
        """Enough for that many sequences, whose batches have `n_rows` in all. One is for a shared page's copy."""
        each = bool(self.n_first) + ceil_div(self.n_last + self.step, page_size) + bool(self.step % page_size)
        return n_sequences * each + min(n_rows, (n_rows + n_sequences * (page_size - 2)) // page_size) + 1


class TwinnedTable(PageTable):
    def __init__(self, capacity: int, page_size: int, window: int | None, ends: Ends, n_twins: int) -> None:
        super().__init__(capacity, page_size, window)
        self.ends, self.n_twins = ends, n_twins
        self.twins: dict[int, int] = {}
        self._free_twins = list(reversed(range(n_twins)))
        self._starts: dict[Hashable, int] = {}  # of each sequence's latest batch, the least recent first
        self._unsealed: dict[int, int] = {}  # pages whose rows are in their twins alone, with the count of those

    def exact_pages(self, start: int, end: int) -> list[int]:
        return self.ends.pages(start, end, self.page_size, self.window)

    def _wanted(self, seq: Hashable, start: int = 1 << 62) -> dict[int, int]:
        """From its pages' numbers to the pages."""
        sequence = self[seq]
        numbers = self.exact_pages(min(start, sequence.length), sequence.length)
        return {n: sequence.pages[n - sequence.first_page] for n in numbers if n >= sequence.first_page}

    def append(self, counts: Mapping[Hashable, int]) -> Appended:
        appended, size = self.extend(counts), self.page_size
        starts = {seq: self[seq].length - count for seq, count in counts.items() if count}
        self._give_twins(starts, appended, written=True)
        appended.twin_slots.extend(self.twins[slot // size] * size + slot % size for slot in appended.slots)
        for seq, start in starts.items() if self.ends.centred else ():
            sequence = self[seq]
            for number in range(start // size, ceil_div(sequence.length, size)):
                page, n_rows = sequence.pages[number - sequence.first_page], sequence.length - number * size
                self._unsealed[page] = n_rows
                if n_rows >= size:
                    del self._unsealed[page]
                    appended.completed.append(Job(page, self.twins[page], size))
        return appended

    def reach(self, counts: Mapping[Hashable, int]) -> Appended:
        """Give twins to the pages that the newest `counts` queries see exactly."""
        starts = {seq: min(self[seq].length - count, self._start(seq)) for seq, count in counts.items()}
        self._give_twins(starts, appended := Appended(), written=False)
        return appended

    def settle(self, seq: Hashable) -> Appended:
        """Make both parts of `seq` whole, so that they can be read out."""
        self._give_twins({seq: self[seq].length}, appended := Appended(), written=False)
        if (page := self[seq].pages[-1]) in self._unsealed:
            appended.unfinished.append(Job(page, self.twins[page], self._unsealed.pop(page)))
        return appended

    def _start(self, seq: Hashable) -> int:
        return min(self._starts.get(seq, self[seq].length), self[seq].length)

    def _give_twins(self, starts: Mapping[Hashable, int], appended: Appended, written: bool) -> None:
        held: dict[int, bool] = {}  # whether each wanted page has rows already
        for seq, start in starts.items():
            self._starts.pop(seq, None)
            self._starts[seq] = start
            held |= {page: not written or n * self.page_size < start for n, page in self._wanted(seq, start).items()}
        for index, (target, source) in enumerate(appended.copies):
            if source in self.twins:
                sources = {later for _, later in appended.copies[index:]}
                self._take_twin(target, (page for page in self._spare() if page not in held.keys() | sources), appended)
                appended.twin_copies.append((self.twins[target], self.twins[source]))
        spare = (page for page in self._spare() if page not in held)
        for page in [page for page in held if page not in self.twins]:
            self._take_twin(page, spare, appended)
            if held[page]:
                appended.opened.append(Job(page, self.twins[page], self.page_size))

    def _spare(self) -> Iterator[int]:
        """Pages with twins, as they can best do without: those that nothing needs, those that only going back needs,
        and then the ends of the sequences that have waited longest."""
        latest, ends = dict[int, None](), dict[int, None]()
        for seq in reversed(self._starts):
            latest |= dict.fromkeys(self._wanted(seq, self._starts[seq]).values())
            ends |= dict.fromkeys(self._wanted(seq).values())
        order = [*(p for p in self.twins if p not in latest), *(p for p in reversed(latest) if p not in ends)]
        yield from (page for page in (*order, *reversed(ends)) if page in self.twins)

    def _take_twin(self, page: int, spare: Iterator[int], appended: Appended) -> None:
        if not self._free_twins:
            self._free_twins.append(twin := self.twins.pop(loser := next(spare)))
            if loser in self._unsealed:
                appended.unfinished.append(Job(loser, twin, self._unsealed.pop(loser)))
        self.twins[page] = self._free_twins.pop()

    def twins_needed(self, counts: Mapping[Hashable, int], appending: bool) -> int:
        """At the most, if no sequence is to lose what its latest batch needs."""
        spans = {seq: (self._start(seq), self[seq].length) for seq in self._starts}
        for seq, count in counts.items():
            length = self[seq].length if seq in self.sequences else 0
            if count:
                spans[seq] = (length, length + count) if appending else (min(length - count, self._start(seq)), length)
        return min(self.n_pages, sum(len(self.exact_pages(*span)) for span in spans.values())) + 1

    def resize(self, n_twins: int, appending: Iterable[Hashable]) -> list[tuple[int, int]]:
        """Renumber the twins for a new pool, and return (new, old) for each. Some may go if there are fewer."""
        self._starts |= {seq: self[seq].length for seq in appending if seq in self._starts}
        for page in list(self._spare())[: max(0, len(self.twins) - n_twins)]:
            del self.twins[page]
        moves = list(enumerate(self.twins.values()))
        self.twins = {page: twin for twin, page in enumerate(self.twins)}
        self.n_twins, self._free_twins = n_twins, list(reversed(range(len(moves), n_twins)))
        return moves

    def _release(self, pages: "array[int]") -> None:
        super()._release(pages)
        for page in pages:
            if not self._references[page] and page in self.twins:
                self._free_twins.append(self.twins.pop(page))
                self._unsealed.pop(page, None)

    def truncate(self, seq: Hashable, length: int) -> None:
        super().truncate(seq, length)
        if self.ends.centred and (n_rows := length % self.page_size):
            page = self[seq].pages[-1]
            if page in self.twins and self._references[page] == 1:  # the batch that sealed it may have been cut short
                self._unsealed[page] = n_rows

    def fork(self, source: Hashable, target: Hashable) -> None:
        super().fork(source, target)
        self._starts[target] = self[source].length

    def free(self, seq: Hashable) -> None:
        super().free(seq)
        self._starts.pop(seq, None)
