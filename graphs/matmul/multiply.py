"""Activations times a weight matrix."""

from functools import cache

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.rows import Rows
from graphs.rowwise import Operand, Pending, to_operand
from sycl_backend import DeviceFacts, Kernel, Recording, ceil_div, constants, read_cl

_TOKENS, _GROUPS = 4, 2  # the register tile
_STREAMED_BYTES = 8192  # the least that is worth giving to a core when one token streams the weights


def _operand(facts: DeviceFacts, format: Format) -> Operand:
    if facts.family == "gpu" or not format.quantized:
        return Operand.FLOATS
    # AVX2's byte product saturates on 8-bit weights, and its short product is as fast as any way around that.
    return Operand.SHORTS if facts.isa == "avx2" and format.signed else Operand.BYTES


@cache
def _cpu_kernel(format: Format, operand: Operand) -> Kernel:
    tile = constants(TOKENS=_TOKENS, GROUPS=_GROUPS)
    return Kernel("matmul", tile, operand.code(), format.lane_code(vectors=True), read_cl(__file__, "cpu"))


@cache
def _plain_kernel(format: Format) -> Kernel:
    reader = format.lane_code(vectors=False)
    return Kernel("matmul_plain", constants(TOKENS=_TOKENS), reader, read_cl(__file__, "portable"))


def matmul(
    recording: Recording, x: Rows | Pending, matrix: Matrix, out: Rows | None = None, accumulate: bool = False
) -> list[Rows]:
    """`x` times each tensor of `matrix`. With `accumulate`, the product is added to what `out` holds."""
    facts = recording.facts
    pending = x if isinstance(x, Pending) else Pending(x)
    n_tokens = pending.x.count
    assert pending.x.width == matrix.columns
    out = out or Rows.scratch(n_tokens, matrix.padded_rows)
    tile = _TOKENS if facts.family == "cpu" and n_tokens > 1 else 1
    forms = dict.fromkeys(_operand(facts, slab.format) for slab in matrix.slabs)
    operands = {form: to_operand(recording, pending, form, tile) for form in forms}
    for index, slab in enumerate(matrix.slabs if n_tokens else []):
        form = _operand(facts, slab.format)
        if facts.family == "cpu":
            kernel, tasks = _cpu_kernel(slab.format, form), slab.n_rows // (_GROUPS * facts.lanes)
        else:
            kernel, tasks = _plain_kernel(slab.format), slab.n_rows * ceil_div(n_tokens, _TOKENS)
        recording.launch(
            kernel,
            tasks,
            grain=ceil_div(_STREAMED_BYTES * tasks, slab.buffer.nbytes),
            joins=index > 0,
            weights=slab.buffer,
            n_rows=slab.n_rows,
            columns=matrix.padded_columns,
            operand=operands[form],
            n_tokens=n_tokens,
            out=out.place.at(4 * slab.first_row),
            out_stride=out.stride,
            accumulate=accumulate,
        )
    return [out.columns(first, rows) for first, (_, rows) in zip(matrix.first_rows, matrix.tensors, strict=True)]
