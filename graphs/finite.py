"""Looking for NaN and infinity on the device. Each check sets the int at `found` to 1, or leaves it."""

import math
from functools import cache

import numpy as np

from dequant import Format
from graphs.matmul.matrix import Slab
from graphs.rows import ROW_STEP, Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl

_EXPONENTS = {"f32": 0x7F80_0000, "bf16": 0x7F80_7F80, "f16": 0x7C00_7C00}  # their bits in a word
_SIGN = 1 << 31  # the sign bit of an f32


@cache
def _kernel(format: Format | None) -> Kernel:
    if format is None:
        return Kernel("check_floats", constants(CODE_BITS=0), read_cl(__file__, "finite"))
    return Kernel("check_scales", format.interleaved_code(), read_cl(__file__, "finite"))


def _check_floats(
    graph: CommandGraph, place: Place, shape: tuple[int, int], stride: int, mask: int, addend: int, found: Place
) -> None:
    n_rows, n_words = shape
    sizes = {"n_words": n_words, "stride": stride, "mask": mask, "addend": addend}
    graph.launch(_kernel(None), n_rows * ceil_div(n_words, 64), 256, False, words=place, **sizes, found=found)


def check_rows(graph: CommandGraph, rows: Rows, found: Place, limit: float = math.inf) -> None:
    """Look for NaN, and for magnitudes of `limit` or more."""
    # Positive floats are ordered as their bits are, and NaN comes after infinity.
    addend = _SIGN - int(np.float32(limit).view(np.uint32))
    _check_floats(graph, rows.place, (rows.count, rows.width), rows.stride, _SIGN - 1, addend, found)


def check_weights(graph: CommandGraph, slab: Slab, found: Place) -> None:
    format = slab.format
    if format.quantized:
        tasks = slab.buffer.nbytes // (graph.facts.hardware.lanes * format.block_bytes)
        return graph.launch(_kernel(format), tasks, 1024, slab=slab.buffer, found=found)
    n_words = slab.buffer.nbytes // slab.n_rows * ROW_STEP // 4
    exponents = _EXPONENTS[format.name]
    lowest_bits = exponents & ~(exponents << 1)
    _check_floats(graph, slab.buffer, (slab.n_rows // ROW_STEP, n_words), n_words, exponents, lowest_bits, found)
