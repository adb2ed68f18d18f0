"""Looks for NaN and infinity in activations and weights, on the device.

Each check sets the int at `found` to 1 if it finds any, and otherwise leaves it. So the caller zeroes that int first,
and several checks may share it.
"""

import math
from functools import cache

import numpy as np

from dequant import Format
from graphs.matmul.matrix import Slab
from graphs.rows import ROW_STEP, Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl

# A float is NaN or infinite if all these bits of it are set. They are its exponent, and in F8_E4M3 its mantissa too. A
# 32-bit word holds one, two or four floats.
_NOT_FINITE_MASKS = {"f32": 0x7F80_0000, "bf16": 0x7F80_7F80, "f16": 0x7C00_7C00, "f8_e4m3": 0x7F7F_7F7F}
_F32_SIGN_BIT = 1 << 31
_TASK_WORDS = 64  # finite.cl has the same number.


@cache
def _floats_kernel() -> Kernel:
    return Kernel("check_floats", constants(CODE_BITS=0), read_cl(__file__, "finite"))


@cache
def _scales_kernel(format: Format) -> Kernel:
    return Kernel("check_scales", format.interleaved_code(), read_cl(__file__, "finite"))


def _check_floats(
    graph: CommandGraph, words: Place, found: Place, *, n_rows: int, n_words: int, stride: int, mask: int, addend: int
) -> None:
    """Look for a word in which `(word & mask) + addend` carries out of the mask. Rows are `stride` words apart."""
    graph.launch(
        _floats_kernel(),
        n_rows * ceil_div(n_words, _TASK_WORDS),
        grain=256,
        independent=False,
        words=words,
        n_words=n_words,
        stride=stride,
        mask=mask,
        addend=addend,
        found=found,
    )


def check_rows(graph: CommandGraph, rows: Rows, found: Place, limit: float = math.inf) -> None:
    """Look for NaN, and for magnitudes of `limit` or more."""
    # Positive floats are ordered as their bits are, and NaN comes after infinity. So the addend carries a magnitude
    # into the sign bit exactly if it is at the limit or past it.
    limit_bits = int(np.float32(limit).view(np.uint32))
    _check_floats(
        graph,
        rows.place,
        found,
        n_rows=rows.count,
        n_words=rows.width,
        stride=rows.stride,
        mask=_F32_SIGN_BIT - 1,
        addend=_F32_SIGN_BIT - limit_bits,
    )


def check_weights(graph: CommandGraph, slab: Slab, found: Place) -> None:
    """Look through a slab, which is one allocation of a weight matrix. Of quantized weights, only scales can be bad."""
    format = slab.format
    if format.quantized:
        tasks = slab.buffer.nbytes // (graph.facts.hardware.lanes * format.block_bytes)
        graph.launch(_scales_kernel(format), tasks, grain=1024, slab=slab.buffer, found=found)
        return
    # The order of the values does not matter. So ROW_STEP rows are checked as one long row, which always fills a whole
    # number of words.
    n_words = slab.buffer.nbytes // slab.n_rows * ROW_STEP // 4
    # Only a field of all ones carries when 1 is added to it.
    mask = _NOT_FINITE_MASKS[format.name]
    lowest_bits = mask & ~(mask << 1)
    _check_floats(
        graph,
        slab.buffer,
        found,
        n_rows=slab.n_rows // ROW_STEP,
        n_words=n_words,
        stride=n_words,
        mask=mask,
        addend=lowest_bits,
    )
