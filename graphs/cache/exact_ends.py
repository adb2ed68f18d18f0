"""The rule of exact ends: which keys of a quantized cache a query sees in FP16, and how much of a prefix can be reused.

Most of the error of a quantized cache comes from a few keys: the first ones, which are attention sinks, and the latest.
So those positions, a sequence's *exact ends*, are also kept in FP16 pages. A query sees the first few keys exactly, and
all keys from its *edge* on. The edge depends on the query's position alone, so batching does not change a result.

This module is arithmetic on positions. `exact_ends_table` hands out the FP16 pages.
"""

from collections.abc import Callable
from typing import NamedTuple

from graphs.cache.shape import CacheShape
from sycl_backend import ceil_div, round_up

FIRST_EXACT = 4
_EDGE_STEP = 64
_CENTRED_EDGE_STEP = 128

IsExact = Callable[[int], bool]  # It says whether a sequence's n-th page still has the FP16 rows that were written.


class ExactEnds(NamedTuple):
    """Which keys a query sees exactly: the first `n_first`, and all from its `edge` on.

    Attributes:
        n_last: The least number of last positions that are exact. This is the option `kv_exact`.
        step: The edge moves by this many positions at a time.
        centred: The cache has a centred type (kv4, kv3, kv2). That needs a page's mean, so a page stays in FP16 until
            it is full, even if `n_last` is 0.
    """

    n_last: int
    step: int
    centred: bool

    @classmethod
    def of(cls, shape: CacheShape, period: int = 1) -> "ExactEnds":
        """Return the rule for a cache whose positions `period` devices take in turn."""
        if shape.layout.centred:
            # An edge inside a page would leave keys before it that are not quantized yet.
            return cls(shape.exact, round_up(_CENTRED_EDGE_STEP, shape.page_size * period), centred=True)
        return cls(shape.exact, _EDGE_STEP, centred=False)

    @property
    def n_first(self) -> int:
        return FIRST_EXACT if self.n_last else 0

    @property
    def span(self) -> int:
        """No query sees more than this many of the last positions exactly."""
        return self.n_last + self.step

    def edge(self, position: int) -> int:
        """Return the first of the last keys that the query at `position` sees exactly."""
        return max(0, position + 1 - self.n_last) // self.step * self.step

    def pages(self, start: int, end: int, page_size: int, window: int | None) -> list[int]:
        """Return the numbers of a sequence's pages that its queries from `start` to `end` see exactly.

        The query before `start` counts too, because it may be run again.
        """
        oldest_visible = max(0, start - window) if window else 0
        first_of_last = max(self.edge(start - 1), oldest_visible) // page_size
        numbers = list(range(first_of_last, ceil_div(end, page_size)))
        if oldest_visible < self.n_first and first_of_last > 0:
            numbers.insert(0, 0)
        return numbers

    def fp16_pages_for(self, n_sequences: int, n_rows: int, page_size: int) -> int:
        """Return how many FP16 pages are enough for `n_sequences` whose batches have `n_rows` in all."""
        per_sequence = ceil_div(self.span, page_size)
        if self.n_first:
            per_sequence += 1  # The first keys have a page of their own.
        if self.step % page_size:
            per_sequence += 1  # The edge may lie inside a page.
        # A sequence with r rows in the batch needs up to ceil((r - 1) / page_size) more. This bounds their sum.
        for_batch = min(n_rows, (n_rows + n_sequences * (page_size - 2)) // page_size)
        for_copy_of_shared_page = 1
        return n_sequences * per_sequence + for_batch + for_copy_of_shared_page

    def reusable(self, length: int, position: int, is_exact: IsExact, page_size: int, window: int | None) -> int:
        """Return how much of a prefix of `length` may be kept, if the rest is evaluated for the logits at `position`.

        A prefix that still has its exact ends continues as if it had just been evaluated. One that has lost its last
        FP16 rows is cut, so that all those which the query at `position` sees are computed again. The first rows
        cannot be computed again alone, so a prefix that has lost them is of no use.
        """

        def has_exact_ends(end: int) -> bool:
            oldest_visible = max(0, end + 1 - window) if window else 0
            if oldest_visible < self.n_first and not is_exact(0):
                return False
            first = max(min(self.edge(end), end), oldest_visible)
            return all(is_exact(number) for number in range(first // page_size, ceil_div(end, page_size)))

        if not length or has_exact_ends(length):
            return length

        # A shorter prefix may still have its exact ends. One that ends at `restart` or before may do without its last
        # FP16 rows, since the query at `position` sees none of them exactly.
        restart = self.edge(position - 1) // page_size * page_size
        for end in range(length // page_size * page_size, restart, -page_size):
            if has_exact_ends(end):
                return end
        length = min(length, restart)
        if self.centred:
            length -= length % page_size  # Filling up a page would quantize its rows a second time.
        if has_exact_ends(length):
            return length

        sees_first = self.n_first > 0 and (window is None or length + 1 - window < self.n_first)
        if sees_first and not is_exact(0):
            return 0
        return length if length > self.span else 0  # A short prefix saves too little to be worth any error.
