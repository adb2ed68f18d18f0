"""The kernels that prepare oneDNN's operands and take its results."""

from functools import cache

from dequant import Format
from graphs.matmul.onednn_forms import Form, InputForm
from graphs.rowwise import gates_code
from sycl_backend import Kernel, constants, read_cl
from sycl_backend.onednn import TYPE_BITS

SHARES = 8  # of a row, that are measured apart: one vector of floats
SPAN = 8  # runs of 32 weights in a task


@cache
def input_kernel(name: str, form: InputForm = InputForm("f16", 0)) -> Kernel:  # noqa: B008 - it is immutable
    known = constants(SHARES=SHARES, IN_BYTES=form.type == "s8", SUM_RUN=form.sum_run)
    return Kernel(name, known, gates_code(grouped=False), read_cl(__file__, "onednn_inputs"))


@cache
def tile_kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, "onednn_tiles"))


def weight_kernel(format: Format, form: Form) -> Kernel:
    # Candidates that differ only in their inputs share one kernel.
    return _weight_kernel(format, form._replace(inputs=form.inputs._replace(type="")))


@cache
def _weight_kernel(format: Format, form: Form) -> Kernel:
    known = constants(SPAN=SPAN, WEIGHT_BITS=TYPE_BITS[form.weight_type], ZERO_CODE=form.zero_code)
    known += constants(HALF_SCALES=form.scale_type == "f16", MINIMUMS=form.inputs.sum_run > 0)
    parts = format.interleaved_code(), read_cl(__file__, "onednn_tiles"), read_cl(__file__, "onednn_weights")
    return Kernel("stage_weights", known, *parts)
