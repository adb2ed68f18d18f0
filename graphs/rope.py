"""Rotary position embedding. The table is made here; the step that stores K and V applies it."""

from dataclasses import dataclass
from functools import cache

from graphs.rows import Rows
from sycl_backend import Kernel, Place, Recording, read_cl


@dataclass(frozen=True)
class Rope:
    frequencies: Place  # dims / 2 floats, in radians a position
    dims: int  # the leading values of a head that turn
    interleaved: bool  # pairs are neighbours, and otherwise dims / 2 apart
    magnitude: float = 1.0


@dataclass(frozen=True)
class RopeTable:
    rope: Rope
    rows: Rows


@cache
def _kernel() -> Kernel:
    return Kernel("rope_table", read_cl(__file__, "rope"))


def rope_table(recording: Recording, rope: Rope, positions: Place, n_tokens: int) -> RopeTable:
    rows = Rows.scratch(n_tokens, 2 * rope.dims)
    recording.launch(
        _kernel(),
        n_tokens * rope.dims // 2,
        grain=64,
        positions=positions,
        frequencies=rope.frequencies,
        dims=rope.dims,
        interleaved=rope.interleaved,
        magnitude=rope.magnitude,
        table=rows.place,
        stride=rows.stride,
    )
    return RopeTable(rope, rows)
