"""The matmul kernels, and the candidates that they offer for a prompt."""

from functools import cache
from typing import NamedTuple

from dequant import F32, Format
from graphs.moe import CPU_TILE, DOT_TILE, XMX_TILE
from graphs.rowwise import Operand, gates_code
from sycl_backend import DeviceFacts, Kernel, ceil_div, constants, read_cl, xmx_code

GROUPS = 2  # of rows in a register tile, each as many as there are lanes
DECODE_CHUNK = 256  # the columns of quantized weights that a sub-group takes at a time
AMX_TILE = 32  # tokens
_PLAIN_TOKENS, _SHARES = 4, 8


class Shape(NamedTuple):
    """How matmul_xmx divides its work."""

    groups: int  # of rows, in a sub-group
    tokens: int  # of a sub-group
    down: int  # sub-groups of a work-group that take the same tokens
    abreast: int  # and the same rows


# For sub-groups of 16, the first loads least for each product, the second opens each weight half as often, and the
# third makes twice as many sub-groups, for small matrices. Those of 8 load twice as much, and gain from more rows.
_DENSE_SHAPES = {
    16: (Shape(2, 64, 8, 2), Shape(1, 128, 8, 2), Shape(1, 64, 8, 2)),
    8: (Shape(2, 64, 8, 2), Shape(4, 32, 4, 4)),
}
# Neighbouring tiles of choices seldom share an expert, so none are abreast.
_EXPERT_SHAPES = {
    16: (Shape(2, XMX_TILE, 8, 1), Shape(1, XMX_TILE, 8, 1)),
    8: (Shape(2, XMX_TILE, 8, 1), Shape(4, XMX_TILE, 8, 1)),
}
MOST_TOKENS = max(shape.tokens for shapes in _DENSE_SHAPES.values() for shape in shapes)


class Method(NamedTuple):
    """A kind of kernel, and the input that it takes."""

    kernel: str  # cpu, amx, xmx, dot, decode or plain
    operand: Operand
    tile: int  # tokens whose inputs lie side by side
    routed: bool  # it multiplies by experts
    shape: Shape | None = None


def variant_name(kernel: str, format: Format, routed: bool) -> str:
    return f"{kernel} matmul of {format} {'experts' if routed else 'weights'}"


def xmx_shapes(facts: DeviceFacts, format: Format, routed: bool) -> dict[str, Shape]:
    """By their rows and tokens. F32 weights would lose precision on XMX."""
    shapes = (
        (_EXPERT_SHAPES if routed else _DENSE_SHAPES)[facts.hardware.lanes]
        if facts.hardware.xmx and format != F32
        else ()
    )
    # Four groups of large blocks with wide codes take longer to open than to multiply, and seconds to compile.
    most = GROUPS if format.block_size > 32 and format.code_bits > 4 else 4
    return {
        f"xmx {shape.groups * facts.hardware.lanes}x{shape.tokens}": shape for shape in shapes if shape.groups <= most
    }


def gpu_kernels(facts: DeviceFacts, format: Format, routed: bool = False) -> list[str]:
    """The fast kernels that this device has for `format`."""
    return [*xmx_shapes(facts, format, routed), "dot"]


def choose_method(facts: DeviceFacts, format: Format, n_tokens: int, routed: bool, candidate: str | None) -> Method:
    """For experts, `n_tokens` is the tile that their choices were grouped in. Only prompts have a `candidate`."""
    operand = Operand.BYTES if format.quantized else Operand.FLOATS
    if facts.hardware.amx and format.quantized and n_tokens >= AMX_TILE:
        return Method("amx", Operand.BFLOATS, AMX_TILE, routed)
    if facts.hardware.family == "cpu":
        # AVX2's byte product saturates on 8-bit weights, and its short product is as fast as any way around that.
        operand = Operand.SHORTS if facts.hardware.sums_pairs and format.code_bits == 8 else operand
        operand = Operand.BLOCK_CODES if format.name == "q4_k" else operand
        return Method("cpu", operand, CPU_TILE if n_tokens > 1 else 1, routed)
    if candidate not in (None, "dot"):
        shape = xmx_shapes(facts, format, routed)[candidate]
        tile = XMX_TILE if routed else min(other.tokens for other in _DENSE_SHAPES[facts.hardware.lanes])
        return Method("xmx", Operand.HALVES, tile, routed, shape)
    if not facts.allows(variant_name("dot", format, routed)):
        return Method("plain", Operand.FLOATS, 1, routed)
    return Method("dot", operand, DOT_TILE, routed) if n_tokens > 1 else Method("decode", Operand.FLOATS, 1, routed)


def _plain_tokens(method: Method) -> int:
    return 1 if method.routed else _PLAIN_TOKENS


def kernel_for(format: Format, method: Method, facts: DeviceFacts) -> Kernel:
    # One CPU kernel takes a single token and many.
    method = method._replace(tile=CPU_TILE) if method.kernel == "cpu" else method
    return _kernel(format, method, facts.hardware.lanes, facts.hardware.block_2d and facts.hardware.lanes == 16)


@cache
def _kernel(format: Format, method: Method, lanes: int, block_2d: bool) -> Kernel:
    tokens = _plain_tokens(method) if method.kernel == "plain" else method.tile
    groups, tokens = method.shape[:2] if method.shape else (GROUPS, tokens)
    shared = constants(TOKENS=tokens, GROUPS=groups, ROUTED=method.routed) + method.operand.code()
    shared += read_cl(__file__, "product")
    if method.kernel == "cpu":
        files = "cpu_sums", "cpu_q4_k" if method.operand == Operand.BLOCK_CODES else "cpu_runs", "cpu"
        return Kernel(
            "matmul", shared, format.interleaved_code(vectors=True), *(read_cl(__file__, file) for file in files)
        )
    if method.kernel == "amx":
        return Kernel("matmul_amx", shared, format.interleaved_code(vectors=True), read_cl(__file__, "amx_cpu"))
    if method.kernel == "plain":
        return Kernel("matmul_plain", shared, format.interleaved_code(), read_cl(__file__, "portable"))
    name, body = f"matmul_{method.kernel}", read_cl(__file__, f"gpu_{method.kernel}")
    shared += format.pair_code() if method.shape else format.interleaved_code(in_registers=True)
    loads = constants(BLOCK_2D=block_2d) + read_cl(__file__, "gpu_loads")
    if shape := method.shape:
        tile = constants(TILE=method.tile, DOWN=shape.down, ABREAST=shape.abreast) + xmx_code(True)
        size = shape.down * shape.abreast * lanes
        return Kernel(name, shared, loads, tile, body, group_size=size, large_registers=True)
    if method.kernel == "decode":
        shared += loads + gates_code(grouped=True) + constants(CHUNK=DECODE_CHUNK if format.quantized else 32)
    return Kernel(name, shared, constants(SHARES=_SHARES), body, group_size=_SHARES * lanes)


def count_tasks(method: Method, n_rows: int, n_tokens: int, n_spans: int, lanes: int) -> int:
    if shape := method.shape:
        return ceil_div(n_rows, shape.down * shape.groups * lanes) * ceil_div(n_tokens, shape.abreast * shape.tokens)
    if method.kernel in ("cpu", "amx"):
        return n_rows // (GROUPS * lanes) * n_spans
    if method.kernel == "plain":
        return n_rows * ceil_div(n_tokens, _plain_tokens(method))
    return n_rows // (lanes if method.kernel == "dot" else GROUPS * lanes) * ceil_div(n_tokens, method.tile)
