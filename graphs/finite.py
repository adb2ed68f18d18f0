"""Looking for NaN and infinity on the device. Each check sets the int at `found` to 1, or leaves it."""

from functools import cache

from dequant import F32, Format
from graphs.matmul.matrix import Slab
from graphs.rows import ROW_STEP, Rows
from sycl_backend import Kernel, Place, Recording, ceil_div, constants, read_cl

_EXPONENTS = {"f32": 0x7F80_0000, "bf16": 0x7F80_7F80, "f16": 0x7C00_7C00}  # their bits in a word


@cache
def _kernel(format: Format | None) -> Kernel:
    if format is None:
        return Kernel("check_floats", constants(CODE_BITS=0), read_cl(__file__, "finite"))
    return Kernel("check_scales", format.lane_code(), read_cl(__file__, "finite"))


def _check_floats(
    recording: Recording, format: Format, place: Place, shape: tuple[int, int], stride: int, found: Place
) -> None:
    (n_rows, n_words), exponents = shape, _EXPONENTS[format.name]
    sizes = {"n_words": n_words, "stride": stride, "exponents": exponents, "ones": exponents & ~(exponents << 1)}
    recording.launch(_kernel(None), n_rows * ceil_div(n_words, 64), 256, False, words=place, **sizes, found=found)


def check_rows(recording: Recording, rows: Rows, found: Place) -> None:
    _check_floats(recording, F32, rows.place, (rows.count, rows.width), rows.stride, found)


def check_weights(recording: Recording, slab: Slab, found: Place) -> None:
    format = slab.format
    if format.quantized:
        tasks = slab.buffer.nbytes // (recording.facts.lanes * format.block_bytes)
        return recording.launch(_kernel(format), tasks, 1024, slab=slab.buffer, found=found)
    n_words = slab.buffer.nbytes // slab.n_rows * ROW_STEP // 4
    _check_floats(recording, format, slab.buffer, (slab.n_rows // ROW_STEP, n_words), n_words, found)
