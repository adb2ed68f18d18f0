"""RMS norm and gated activations. The step that prepares a matmul's input computes them, in no pass of their own."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from graphs.moe import Routes
from graphs.rows import ROW_STEP, Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl, round_up

_ITEMS = 256  # in a GPU's work-group
_PART_VALUES = 1024  # the fewest of a row that are worth another core


class RowFunction(IntEnum):
    IDENTITY = 0
    RMS_NORM = 1
    SWIGLU = 2
    GEGLU = 3
    CLAMPED_SWIGLU = 4
    SQUARED_RELU = 5
    GELU = 6

    @property
    def has_gate(self) -> bool:
        return self in (RowFunction.SWIGLU, RowFunction.GEGLU, RowFunction.CLAMPED_SWIGLU)


class Operand(IntEnum):
    """The forms in which a matmul takes its input: see operand.cl."""

    FLOATS = 0
    SHORTS = 1
    BYTES = 2
    HALVES = 3
    BFLOATS = 4
    BLOCK_CODES = 5

    def row_bytes(self, width: int) -> int:
        return round_up(width, ROW_STEP) // 32 * (128, 80, 48, 64, 64, 48)[self] + 4 * (self == Operand.HALVES)

    def code(self) -> str:
        return constants({form.name: form for form in Operand}, OPERAND=self) + read_cl(__file__, "operand")


@dataclass(frozen=True)
class LazyRows:
    """A function of `x` that has not been computed yet."""

    x: Rows
    function: RowFunction = RowFunction.IDENTITY
    other: Place | None = None
    other_stride: int = 0
    epsilon: float = 0.0


def rms_norm(x: Rows, weight: Place, epsilon: float) -> LazyRows:
    return LazyRows(x, RowFunction.RMS_NORM, weight, epsilon=epsilon)


def gated(function: RowFunction, gate: Rows, up: Rows | None = None) -> LazyRows:
    """A function with no gate takes one input."""
    up = up or gate
    return LazyRows(gate, function, up.place, up.stride)


def gates_code(grouped: bool) -> str:
    return constants({function.name: function for function in RowFunction}, GROUPED=grouped) + read_cl(
        __file__, "gates"
    )


@cache
def _kernel(operand: Operand, grouped: bool) -> Kernel:
    name = "rowwise_gpu" if grouped else "rowwise"
    parts = constants(ITEMS=_ITEMS), operand.code(), gates_code(grouped), read_cl(__file__, name)
    return Kernel(name, *parts, group_size=_ITEMS if grouped else None)


def to_operand(
    graph: CommandGraph,
    pending: LazyRows,
    operand: Operand,
    tile: int,
    out: Place,
    grouped: bool,
    routes: Routes | None = None,
) -> None:
    """Compute `pending` in the form that a matmul reads, with the runs of `tile` tokens side by side.

    With `routes`, it has a row for each token or for each choice, and each choice goes to its place.
    """
    x, n_parts = pending.x, 1
    count = routes.n_choices if routes else x.count
    if operand != Operand.HALVES and 0 < count < (units := graph.facts.hardware.compute_units):
        n_parts = ceil_div(x.width, 4 * _ITEMS) if grouped else min(units // count, ceil_div(x.width, _PART_VALUES))
    more = {"n_tokens": routes.n_sorted_rows if routes else count} if grouped else {}
    graph.launch(
        _kernel(operand, grouped),
        count * n_parts,
        grain=1,
        independent=False,
        x=x.place,
        x_stride=x.stride,
        width=x.width,
        function=pending.function,
        other=pending.other,
        other_stride=pending.other_stride,
        epsilon=pending.epsilon,
        out=out,
        tile=tile,
        n_parts=n_parts,
        repeats=count // (x.count or 1),
        routed=routes is not None,
        places=routes.sorted_rows if routes else None,
        **more,
    )


def evaluate(graph: CommandGraph, pending: LazyRows, out: Rows) -> None:
    """Compute `pending` as plain rows."""
    assert out.stride == round_up(pending.x.width, ROW_STEP)
    to_operand(graph, pending, Operand.FLOATS, 1, out.place, grouped=graph.facts.hardware.family == "gpu")
