"""Operations on an image's patches that depend on where each lies: pooling, and position embeddings for each axis.

The patches are `Rows` in reading order. Those of several images of one shape may follow each other.
"""

from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, read_cl


class Standardization(NamedTuple):
    """The f32 vectors of (x - bias) * scale."""

    bias: Place
    scale: Place


class AxisPositions(NamedTuple):
    """Learned position embeddings, as two f32 tables of [positions, width]."""

    by_column: Place
    by_row: Place


@cache
def _pool_kernel() -> Kernel:
    return Kernel("average_pool", read_cl(__file__, "average_pool"))


@cache
def _positions_kernel() -> Kernel:
    return Kernel("add_axis_positions", read_cl(__file__, "axis_positions"))


def average_pool(
    graph: CommandGraph,
    x: Rows,
    n_columns: int,
    size: int,
    factor: float = 1.0,
    standardization: Standardization | None = None,
) -> Rows:
    """Return the mean of each square of `size` by `size` patches, times `factor`, and then standardized.

    The image is `n_columns` patches wide. All of this is in f32, since Gemma 4's values pass the range of FP16 here.
    """
    out = Rows.scratch(x.count // size**2, x.width)
    graph.launch(
        _pool_kernel(),
        out.count * ceil_div(x.width, 16),
        grain=64,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        n_columns=n_columns // size,
        size=size,
        factor=factor,
        standardize=standardization is not None,
        bias=standardization.bias if standardization else None,
        scale=standardization.scale if standardization else None,
        out=out.place,
        out_stride=out.stride,
    )
    return out


def add_axis_positions(graph: CommandGraph, x: Rows, grid: tuple[int, int], tables: AxisPositions) -> Rows:
    """Add the embeddings of its row and its column to each patch of a `grid` of (rows, columns), and return `x`."""
    n_rows, n_columns = grid
    graph.launch(
        _positions_kernel(),
        x.count * ceil_div(x.width, 16),
        grain=512,
        x=x.place,
        stride=x.stride,
        width=x.width,
        n_rows=n_rows,
        n_columns=n_columns,
        by_column=tables.by_column,
        by_row=tables.by_row,
    )
    return x
