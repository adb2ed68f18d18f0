"""Soft-caps a model's final logits, as Gemma does."""

from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, read_cl

_MIN_VALUES_PER_CORE = 4096  # Fewer values than this are not worth handing to another core.


@cache
def _kernel() -> Kernel:
    return Kernel("softcap", read_cl(__file__, "softcap"))


def softcap(graph: CommandGraph, x: Rows, cap: float) -> None:
    """Replace `x` with `cap * tanh(x / cap)`. Rows are padded to a multiple of 16 values, which is capped too."""
    graph.launch(_kernel(), x.count * x.stride // 16, grain=_MIN_VALUES_PER_CORE // 16, x=x.place, cap=cap)
