"""RMS norm and SwiGLU. Each is computed by the step that prepares a matmul's input, and so costs no pass of its own."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from graphs.rows import ROW_STEP, Rows
from sycl_backend import Kernel, Place, Recording, Scratch, constants, read_cl, round_up


class Function(IntEnum):
    IDENTITY = 0
    RMS_NORM = 1
    SWIGLU = 2


class Operand(IntEnum):
    """The forms in which a matmul takes its input: see operand.cl."""

    FLOATS = 0
    SHORTS = 1
    BYTES = 2

    @property
    def run_bytes(self) -> int:
        return (128, 80, 48)[self]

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
def _kernel(operand: Operand) -> Kernel:
    functions = constants({function.name: function for function in Function})
    return Kernel("rowwise", functions, operand.code(), read_cl(__file__, "rowwise"))


def _launch(recording: Recording, pending: Pending, operand: Operand, tile: int, out: Place) -> None:
    x = pending.x
    recording.launch(
        _kernel(operand),
        x.count,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        function=pending.function,
        other=pending.other,
        other_stride=pending.other_stride,
        epsilon=pending.epsilon,
        out=out,
        tile=tile,
    )


def to_operand(recording: Recording, pending: Pending, operand: Operand, tile: int) -> Scratch:
    """Compute `pending` in the form that a matmul reads, with the runs of `tile` tokens side by side."""
    row_bytes = round_up(pending.x.width, ROW_STEP) // 32 * operand.run_bytes
    out = Scratch(("operand", row_bytes), round_up(pending.x.count, tile) * row_bytes)
    _launch(recording, pending, operand, tile, out)
    return out


def evaluate(recording: Recording, pending: Pending, out: Rows) -> None:
    """Compute `pending` as plain rows."""
    assert out.stride == round_up(pending.x.width, ROW_STEP)
    _launch(recording, pending, Operand.FLOATS, 1, out.place)
