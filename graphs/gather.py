"""Copies selected rows of activations, such as those of the tokens whose logits are needed."""

from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl


@cache
def _kernel() -> Kernel:
    return Kernel("gather", read_cl(__file__, "gather"))


def gather(graph: CommandGraph, x: Rows, indices: Place, out: Rows) -> Rows:
    """Set each row of `out` to the row of `x` that its int in `indices` names. An index of -1 leaves it as it is."""
    graph.launch(
        _kernel(),
        out.count * out.stride // 16,
        grain=512,
        x=x.place,
        x_stride=x.stride,
        indices=indices,
        out=out.place,
        stride=out.stride,
    )
    return out
