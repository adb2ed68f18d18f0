"""The short convolution with which DFlash2 passes each row of a block on to the next ones."""

from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl


@cache
def _kernel(n_taps: int, group_size: int) -> Kernel:
    defines = constants(N_TAPS=n_taps, GROUP_SIZE=group_size)
    return Kernel("convolve_block", defines, read_cl(__file__, "block_convolution"))


def convolve_block(graph: CommandGraph, x: Rows, base: Place, dynamic: Rows, n_taps: int, block_size: int) -> Rows:
    """Return the causal convolution of each `block_size` rows of `x`, column by column.

    A tap's weight is that of `base`, f32 [n_taps][width], plus the row's own from `dynamic`, [rows][n_taps * groups].
    """
    out = Rows.scratch(x.count, x.width)
    graph.launch(
        _kernel(n_taps, x.width * n_taps // dynamic.width),
        x.count * ceil_div(x.width, 16),
        grain=256,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        block_size=block_size,
        base=base,
        dynamic=dynamic.place,
        dynamic_stride=dynamic.stride,
        out=out.place,
        out_stride=out.stride,
    )
    return out
