"""Rotary position embedding. The table is made here; the step that stores K and V applies it."""

from dataclasses import dataclass, replace
from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl


@dataclass(frozen=True)
class Rope:
    frequencies: Place  # dims / 2 floats, in radians a position
    dims: int  # the leading values of a head that turn
    interleaved: bool  # pairs are neighbours, and otherwise dims / 2 apart
    magnitude: float = 1.0
    query_growth: float = 0.0  # a query is multiplied by 1 + this * log(1 + position // original_length)
    original_length: int = 1
    long_frequencies: Place | None = None  # for a context that is longer than the original length

    def for_context(self, n_ctx: int) -> "Rope":
        is_long = n_ctx > self.original_length
        return replace(self, frequencies=self.long_frequencies) if is_long and self.long_frequencies else self


@dataclass(frozen=True)
class RopeTable:
    rope: Rope
    rows: Rows


@cache
def _kernel() -> Kernel:
    return Kernel("rope_table", read_cl(__file__, "rope"))


def rope_table(graph: CommandGraph, rope: Rope, positions: Place, n_tokens: int) -> RopeTable:
    rows = Rows.scratch(n_tokens, 2 * rope.dims + 1)
    graph.launch(
        _kernel(),
        n_tokens * rope.dims // 2,
        grain=64,
        positions=positions,
        frequencies=rope.frequencies,
        dims=rope.dims,
        interleaved=rope.interleaved,
        magnitude=rope.magnitude,
        query_growth=rope.query_growth,
        original_length=rope.original_length,
        table=rows.place,
        stride=rows.stride,
    )
    return RopeTable(rope, rows)
