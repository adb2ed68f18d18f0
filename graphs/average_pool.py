"""Averages the patches of each of an image's tokens, as Gemma's encoders do."""

from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, read_cl


class Standardization(NamedTuple):
    """The f32 vectors of (x - bias) * scale."""

    bias: Place
    scale: Place


@cache
def _kernel() -> Kernel:
    return Kernel("average_pool", read_cl(__file__, "average_pool"))


def average_pool(
    graph: CommandGraph, x: Rows, n_patches: int, factor: float = 1.0, standardization: Standardization | None = None
) -> Rows:
    """Return the mean of each `n_patches` consecutive rows, times `factor`, and then standardized.

    All of this is in f32, since Gemma 4's values pass the range of FP16 here.
    """
    out = Rows.scratch(x.count // n_patches, x.width)
    graph.launch(
        _kernel(),
        out.count * ceil_div(x.width, 16),
        grain=64,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        n_patches=n_patches,
        factor=factor,
        standardize=standardization is not None,
        bias=standardization.bias if standardization else None,
        scale=standardization.scale if standardization else None,
        out=out.place,
        out_stride=out.stride,
    )
    return out
