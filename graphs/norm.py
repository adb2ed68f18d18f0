"""The norms, gates and sums that no matmul follows, and that so take a pass of their own."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl

_SHARED_VALUES = 4096  # the fewest that are worth handing to another core


class RowSlices(NamedTuple):
    """Pieces of each row, such as heads, that start `pitch` apart."""

    rows: Rows
    n_pieces: int
    size: int
    pitch: int

    @classmethod
    def of(cls, rows: Rows, size: int | None = None) -> "RowSlices":
        size = size or rows.width
        return cls(rows, rows.width // size, size, size)


class Norm(NamedTuple):
    weight: Place | None
    epsilon: float
    bias: Place | None = None  # makes it a layer norm, which takes the mean out first
    per_slice: bool = False  # each piece has weights of its own


class Gating(IntEnum):
    SILU = 1
    SIGMOID = 2


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, constants(SILU=Gating.SILU), read_cl(__file__, "norm"))


def norm_gate_add(
    graph: CommandGraph,
    x: Rows | RowSlices,
    norm: Norm | None = None,
    *,
    gate: tuple[Gating, RowSlices] | None = None,
    base: Rows | None = None,
    factor: float = 1.0,
    out: Rows | None = None,
) -> Rows:
    """(base + the norm of each piece of x * gate) * factor. `out` may be `x` or `base`."""
    rows, n_pieces, size, pitch = x if isinstance(x, RowSlices) else RowSlices.of(x)
    out = out or Rows.scratch(rows.count, n_pieces * size)
    graph.launch(
        _kernel("norm_gate_add"),
        rows.count * n_pieces * graph.facts.hardware.threads_per_row,
        grain=ceil_div(_SHARED_VALUES, size),
        x=rows.place,
        x_stride=rows.stride,
        x_pitch=pitch,
        size=size,
        n_pieces=n_pieces,
        normalize=norm is not None,
        epsilon=norm.epsilon if norm else 0.0,
        has_weight=bool(norm and norm.weight),
        weight=norm.weight if norm else None,
        has_bias=bool(norm and norm.bias),
        bias=norm.bias if norm else None,
        weight_pitch=size if norm and norm.per_slice else 0,
        gating=gate[0] if gate else 0,
        gate=gate[1].rows.place if gate else None,
        gate_stride=gate[1].rows.stride if gate else 0,
        gate_pitch=gate[1].pitch if gate else 0,
        has_base=base is not None,
        base=base.place if base else None,
        base_stride=base.stride if base else 0,
        factor=factor,
        out=out.place,
        out_stride=out.stride,
    )
    return out


def softcap(graph: CommandGraph, x: Rows, cap: float) -> None:
    graph.launch(_kernel("softcap"), x.count * x.stride // 16, grain=_SHARED_VALUES // 16, x=x.place, cap=cap)
