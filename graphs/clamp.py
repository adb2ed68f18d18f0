"""Limits activations to a range, as the linear layers of Gemma 4's image encoder do."""

from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, ceil_div, read_cl


@cache
def _kernel() -> Kernel:
    return Kernel("clamp_rows", read_cl(__file__, "clamp"))


def clamp(graph: CommandGraph, x: Rows, low: float, high: float, out: Rows | None = None) -> Rows:
    """Return `x` with every value limited to the range from `low` to `high`. `out` may be `x`."""
    out = out or Rows.scratch(x.count, x.width)
    graph.launch(
        _kernel(),
        x.count * ceil_div(x.width, 16),
        grain=512,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        low=low,
        high=high,
        out=out.place,
        out_stride=out.stride,
    )
    return out
