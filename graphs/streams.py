"""The operations on a residual of several streams, as Qwen 4's hyper-connections have it.

A token's streams lie side by side in its row, so the residual is [tokens, n_streams * size].
"""

from functools import cache

from graphs.norm import Norm
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, ceil_div, constants, read_cl

VECTOR_SIZE = 16  # A stream's size must be a multiple of this.
_MIN_VALUES_PER_CORE = 4096  # Fewer values than this are not worth handing to another core.


@cache
def _mix_kernel(has_gates: bool) -> Kernel:
    return Kernel("mix_streams", constants(HAS_GATES=has_gates), read_cl(__file__, "streams_mix"))


@cache
def _add_kernel(normalize: bool) -> Kernel:
    return Kernel("add_to_streams", constants(NORMALIZE=normalize), read_cl(__file__, "streams_add"))


def mix_streams(graph: CommandGraph, x: Rows, n_streams: int, gates: Rows | None, out: Rows | None = None) -> Rows:
    """Return the sum over the streams of x * sigmoid(gates), [tokens, size]. Without gates, return their mean."""
    size = x.width // n_streams
    assert size % VECTOR_SIZE == 0
    out = out or Rows.scratch(x.count, size)
    graph.launch(
        _mix_kernel(gates is not None),
        x.count * size // VECTOR_SIZE,
        grain=ceil_div(_MIN_VALUES_PER_CORE, VECTOR_SIZE * n_streams),
        x=x.place,
        x_stride=x.stride,
        size=size,
        n_streams=n_streams,
        gates=gates.place if gates else None,
        gates_stride=gates.stride if gates else 0,
        out=out.place,
        out_stride=out.stride,
    )
    return out


def add_to_streams(
    graph: CommandGraph, x: Rows, update: Rows, gates: Rows, norm: Norm | None = None, out: Rows | None = None
) -> Rows:
    """Add update * 2 * sigmoid(gate) to each stream of `x`, in place. `gates` is [tokens, n_streams].

    Return `x`. With a `norm`, which has weights for each stream, return norm(x) / n_streams in `out` or in new rows.
    """
    size = update.width
    n_streams = gates.width
    assert size % VECTOR_SIZE == 0 and x.width == n_streams * size
    result = (out or Rows.scratch(x.count, x.width)) if norm else x
    graph.launch(
        _add_kernel(norm is not None),
        x.count * n_streams * graph.facts.hardware.threads_per_row,
        grain=ceil_div(_MIN_VALUES_PER_CORE, size),
        independent=False,
        x=x.place,
        x_stride=x.stride,
        size=size,
        n_streams=n_streams,
        update=update.place,
        update_stride=update.stride,
        gates=gates.place,
        gates_stride=gates.stride,
        weight=norm.weight if norm else None,
        epsilon=norm.epsilon if norm else 0.0,
        out=result.place if norm else None,
        out_stride=result.stride,
    )
    return result
