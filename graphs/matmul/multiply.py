"""Activations times a weight matrix."""

from collections.abc import Hashable
from functools import cache
from itertools import accumulate as running_sums
from typing import NamedTuple

from dequant import F32, Format
from graphs.matmul.matrix import Matrix, Slab
from graphs.rows import Rows
from graphs.rowwise import Operand, Pending, to_operand
from sycl_backend import DeviceFacts, Kernel, Recording, Scratch, ceil_div, constants, read_cl, round_up, xmx_code

_TOKENS, _GROUPS = 4, 2  # a CPU's register tile
_STREAMED_BYTES = 8192  # the least that is worth giving to a core when one token streams the weights
_DOT_TOKENS, _DOT_SHARES = 8, 8
XMX_TOKENS, _XMX_GROUPS, _XMX_TILES, _XMX_ABREAST = 64, 2, 8, 4


class Method(NamedTuple):
    """A kind of kernel, and the input that it takes."""

    kernel: str  # cpu, xmx, dot or plain
    operand: Operand
    tile: int  # tokens whose inputs lie side by side


def variant_name(kernel: str, format: Format) -> str:
    return f"{kernel} matmul of {format} weights"


def gpu_kernels(facts: DeviceFacts, format: Format) -> list[str]:
    """The fast kernels that this device has for `format`. F32 weights would lose precision on XMX."""
    return ["xmx", "dot"] if facts.xmx and format != F32 else ["dot"]


def _method(facts: DeviceFacts, format: Format, n_tokens: int, n_rows: int) -> Method:
    operand = Operand.BYTES if format.quantized else Operand.FLOATS
    if facts.family == "cpu":
        # AVX2's byte product saturates on 8-bit weights, and its short product is as fast as any way around that.
        operand = Operand.SHORTS if facts.isa == "avx2" and format.signed else operand
        return Method("cpu", operand, _TOKENS if n_tokens > 1 else 1)
    allowed = [kernel for kernel in gpu_kernels(facts, format) if facts.allows(variant_name(kernel, format))]
    tiles = n_tokens // XMX_TOKENS * n_rows // (_XMX_GROUPS * facts.lanes)
    # With fewer tiles than vector engines, the dot kernel's many sub-groups are faster.
    if "xmx" in allowed and (tiles >= facts.compute_units or "dot" not in allowed):
        return Method("xmx", Operand.HALVES, XMX_TOKENS)
    if "dot" in allowed:
        return Method("dot", operand, _DOT_TOKENS if n_tokens > 1 else 1)
    return Method("plain", Operand.FLOATS, 1)


@cache
def _cpu_kernel(format: Format, operand: Operand) -> Kernel:
    tile = constants(TOKENS=_TOKENS, GROUPS=_GROUPS)
    return Kernel("matmul", tile, operand.code(), format.lane_code(vectors=True), read_cl(__file__, "cpu"))


@cache
def _gpu_kernel(format: Format, method: Method, lanes: int) -> Kernel:
    if method.kernel == "plain":
        return Kernel("matmul_plain", constants(TOKENS=_TOKENS), format.lane_code(), read_cl(__file__, "portable"))
    if method.kernel == "dot":
        tile = constants(TOKENS=method.tile, SHARES=_DOT_SHARES)
        parts = tile, method.operand.code(), format.lane_code(gathered=True), read_cl(__file__, "gpu_dot")
        return Kernel("matmul_dot", *parts, group_size=_DOT_SHARES * lanes)
    tile = constants(TOKENS=XMX_TOKENS, GROUPS=_XMX_GROUPS, TILES=_XMX_TILES, ABREAST=_XMX_ABREAST)
    parts = tile + xmx_code(True), method.operand.code(), format.lane_code(), read_cl(__file__, "gpu_xmx")
    return Kernel("matmul_xmx", *parts, group_size=_XMX_TILES * lanes, large_registers=True)


def _count_tasks(method: Method, slab: Slab, n_tokens: int, lanes: int) -> int:
    if method.kernel == "cpu":
        return slab.n_rows // (_GROUPS * lanes)
    if method.kernel == "plain":
        return slab.n_rows * ceil_div(n_tokens, _TOKENS)
    token_tiles = ceil_div(n_tokens, method.tile)
    if method.kernel == "dot":
        return slab.n_rows // lanes * token_tiles
    token_tiles = round_up(token_tiles, min(token_tiles, _XMX_ABREAST))
    return ceil_div(slab.n_rows // (_XMX_GROUPS * lanes) * token_tiles, _XMX_TILES)


def _operand_offsets(facts: DeviceFacts, matrix: Matrix, n_tokens: int) -> tuple[dict[Hashable, int], Scratch]:
    """Room for each form that the input takes at any batch size, so that the largest batch's memory serves all."""
    sizes = (1, 1 << 30)
    forms = dict.fromkeys(_method(facts, s.format, n, matrix.padded_rows)[:2] for s in matrix.slabs for n in sizes)
    rows = round_up(n_tokens, _TOKENS if facts.family == "cpu" else XMX_TOKENS)
    *offsets, end = running_sums((rows * form.row_bytes(matrix.columns) for _, form in forms), initial=0)
    return dict(zip(forms, offsets, strict=True)), Scratch(("operands", matrix.padded_columns), end)


def matmul(
    recording: Recording, x: Rows | Pending, matrix: Matrix, out: Rows | None = None, accumulate: bool = False
) -> list[Rows]:
    """`x` times each tensor of `matrix`. With `accumulate`, the product is added to what `out` holds."""
    facts = recording.facts
    pending = x if isinstance(x, Pending) else Pending(x)
    n_tokens = pending.x.count
    assert pending.x.width == matrix.columns
    out = out or Rows.scratch(n_tokens, matrix.padded_rows)
    methods = {slab: _method(facts, slab.format, n_tokens, matrix.padded_rows) for slab in matrix.slabs if n_tokens}
    offsets, operands = _operand_offsets(facts, matrix, n_tokens)
    for method in dict.fromkeys(methods.values()):
        place = operands.at(offsets[method[:2]])
        to_operand(recording, pending, method.operand, method.tile, place, grouped=method.kernel in ("xmx", "dot"))
    for index, (slab, method) in enumerate(methods.items()):
        on_cpu, tasks = method.kernel == "cpu", _count_tasks(method, slab, n_tokens, facts.lanes)
        recording.launch(
            _cpu_kernel(slab.format, method.operand) if on_cpu else _gpu_kernel(slab.format, method, facts.lanes),
            tasks,
            grain=ceil_div(_STREAMED_BYTES * tasks, slab.buffer.nbytes),
            joins=index > 0,
            weights=slab.buffer,
            n_rows=slab.n_rows,
            columns=matrix.padded_columns,
            operand=operands.at(offsets[method[:2]]),
            n_tokens=n_tokens,
            out=out.place.at(4 * slab.first_row),
            out_stride=out.stride,
            accumulate=accumulate,
        )
    return [out.columns(first, rows) for first, (_, rows) in zip(matrix.first_rows, matrix.tensors, strict=True)]
