"""RMS norm and SwiGLU. Each is computed by the step that prepares a matmul's input, and so costs no pass of its own."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from graphs.rows import ROW_STEP, Rows
from sycl_backend import Kernel, Place, Recording, ceil_div, constants, read_cl, round_up

_ITEMS = 256  # in a GPU's work-group


class Function(IntEnum):
    IDENTITY = 0
    RMS_NORM = 1
    SWIGLU = 2


class Operand(IntEnum):
    """The forms in which a matmul takes its input: see operand.cl."""

    FLOATS = 0
    SHORTS = 1
    BYTES = 2
    HALVES = 3

    def row_bytes(self, width: int) -> int:
        return round_up(width, ROW_STEP) // 32 * (128, 80, 48, 64)[self] + 4 * (self == Operand.HALVES)

    def code(self) -> str:
        return constants({form.name: form for form in Operand}, OPERAND=self) + read_cl(__file__, "operand")


@dataclass(frozen=True)
class Pending:
    """A function of `x` that has not been computed yet."""

    x: Rows
    function: Function = Function.IDENTITY
    other: Place | None = None
    other_stride: int = 0
    epsilon: float = 0.0


def rms_norm(x: Rows, weight: Place, epsilon: float) -> Pending:
    return Pending(x, Function.RMS_NORM, weight, epsilon=epsilon)


def swiglu(gate: Rows, up: Rows) -> Pending:
    return Pending(gate, Function.SWIGLU, up.place, up.stride)


@cache
def _kernel(operand: Operand, grouped: bool) -> Kernel:
    name = "rowwise_gpu" if grouped else "rowwise"
    known = constants({function.name: function for function in Function}, ITEMS=_ITEMS)
    return Kernel(name, known, operand.code(), read_cl(__file__, name), group_size=_ITEMS if grouped else None)


def to_operand(recording: Recording, pending: Pending, operand: Operand, tile: int, out: Place, grouped: bool) -> None:
    """Compute `pending` in the form that a matmul reads, with the runs of `tile` tokens side by side."""
    x, n_parts, more = pending.x, 1, {}
    if grouped:
        if operand != Operand.HALVES and x.count < recording.facts.compute_units:
            n_parts = ceil_div(x.width, 4 * _ITEMS)
        more = {"n_tokens": x.count, "n_parts": n_parts}
    recording.launch(
        _kernel(operand, grouped),
        x.count * n_parts,
        grain=1,
        joins=False,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        function=pending.function,
        other=pending.other,
        other_stride=pending.other_stride,
        epsilon=pending.epsilon,
        out=out,
        tile=tile,
        **more,
    )


def evaluate(recording: Recording, pending: Pending, out: Rows) -> None:
    """Compute `pending` as plain rows."""
    assert out.stride == round_up(pending.x.width, ROW_STEP)
    to_operand(recording, pending, Operand.FLOATS, 1, out.place, grouped=recording.facts.family == "gpu")
