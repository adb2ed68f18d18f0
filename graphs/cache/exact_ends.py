"""Exact ends: which keys of a quantized cache a query sees in FP16, and how much of a prefix is fit for reuse."""

from collections.abc import Callable
from typing import NamedTuple

from graphs.cache.shape import CacheShape
from sycl_backend import ceil_div, round_up

FIRST_EXACT = 4

IsExact = Callable[[int], bool]  # Says whether a sequence's n-th page still has the FP16 rows that were written.


class ExactEnds(NamedTuple):
    """Which keys a query sees exactly: the first few, and all from its `edge` on."""

    n_last: int
    step: int  # by which the edge moves
    centred: bool  # a page is quantized only when it is full

    @classmethod
    def of(cls, shape: CacheShape, period: int = 1) -> "ExactEnds":
        """`period` devices share each page's positions."""
        centred = shape.layout.centred
        return cls(shape.exact, round_up(128, shape.page_size * period) if centred else 64, centred)

    @property
    def n_first(self) -> int:
        return FIRST_EXACT if self.n_last else 0

    @property
    def span(self) -> int:
        """No query sees more than this many of the last positions exactly."""
        return self.n_last + self.step

    def edge(self, position: int) -> int:
        return max(0, position + 1 - self.n_last) // self.step * self.step

    def pages(self, start: int, end: int, page_size: int, window: int | None) -> list[int]:
        """The numbers of those that the queries from `start` on need, and the one before, which may be run again."""
        oldest = max(0, start - (window or start))
        last = range(max(self.edge(start - 1), oldest) // page_size, ceil_div(end, page_size))
        return [0, *last] if oldest < self.n_first and last.start else [*last]

    def fp16_pages_for(self, n_sequences: int, n_rows: int, page_size: int) -> int:
        """Enough for that many sequences, whose batches have `n_rows` in all. One is for a shared page's copy."""
        each = bool(self.n_first) + ceil_div(self.span, page_size) + bool(self.step % page_size)
        return n_sequences * each + min(n_rows, (n_rows + n_sequences * (page_size - 2)) // page_size) + 1

    def reusable(self, length: int, position: int, is_exact: IsExact, page_size: int, window: int | None) -> int:
        """Return how much of a prefix of `length` may be kept, if the rest is evaluated for the logits at `position`.

        A prefix that still has its exact ends continues as if it had just been evaluated. One that has lost its last
        FP16 rows is cut, so that all those which the query at `position` sees are computed again. The first rows
        cannot be computed again alone, so a prefix that has lost them is of no use.
        """

        def is_whole(end: int) -> bool:
            oldest = max(0, end + 1 - window) if window else 0
            if oldest < self.n_first and not is_exact(0):
                return False
            first = max(min(self.edge(end), end), oldest)
            return all(is_exact(number) for number in range(first // page_size, ceil_div(end, page_size)))

        if not length or is_whole(length):
            return length
        restart = self.edge(position - 1) // page_size * page_size
        for end in range(length // page_size * page_size, restart, -page_size):
            if is_whole(end):
                return end
        length = min(length, restart)
        if self.centred:  # Completing a group would quantize its rows a second time.
            length -= length % page_size
        if is_whole(length):
            return length
        sees_first = self.n_first > 0 and (window is None or length + 1 - window < self.n_first)
        if sees_first and not is_exact(0):
            return 0
        return length if length > self.span else 0  # A short prefix saves too little to be worth any error.
