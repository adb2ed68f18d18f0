"""The matmul kernels, and which of them takes a batch."""

from functools import cache
from typing import NamedTuple

from dequant import F32, Format
from graphs.routing import CPU_TILE, DOT_TILE, XMX_TILE
from graphs.rowwise import Operand
from sycl_backend import DeviceFacts, Kernel, ceil_div, constants, read_cl, round_up, xmx_code

_GROUPS = 2  # of rows in a register tile, each as many as there are lanes
_PLAIN_TOKENS, _DOT_SHARES = 4, 8
XMX_TOKENS, _XMX_TILES, _XMX_ABREAST = 64, 8, 4


class Method(NamedTuple):
    """A kind of kernel, and the input that it takes."""

    kernel: str  # cpu, xmx, dot or plain
    operand: Operand
    tile: int  # tokens whose inputs lie side by side
    routed: bool  # it multiplies by experts


def variant_name(kernel: str, format: Format, routed: bool) -> str:
    return f"{kernel} matmul of {format} {'experts' if routed else 'weights'}"


def gpu_kernels(facts: DeviceFacts, format: Format) -> list[str]:
    """The fast kernels that this device has for `format`. F32 weights would lose precision on XMX."""
    return ["xmx", "dot"] if facts.xmx and format != F32 else ["dot"]


def choose_method(facts: DeviceFacts, format: Format, n_tokens: int, n_rows: int, routed: bool) -> Method:
    """For experts, `n_tokens` is the tile that their choices were grouped in."""
    operand = Operand.BYTES if format.quantized else Operand.FLOATS
    if facts.family == "cpu":
        # AVX2's byte product saturates on 8-bit weights, and its short product is as fast as any way around that.
        operand = Operand.SHORTS if facts.isa == "avx2" and format.signed else operand
        return Method("cpu", operand, CPU_TILE if n_tokens > 1 else 1, routed)
    allowed = [kernel for kernel in gpu_kernels(facts, format) if facts.allows(variant_name(kernel, format, routed))]
    if routed:
        worth_xmx = n_tokens >= XMX_TILE
    else:  # with fewer tiles than vector engines, the dot kernel's many sub-groups are faster
        tiles = n_tokens // XMX_TOKENS * n_rows // (_GROUPS * facts.lanes)
        worth_xmx = tiles >= facts.compute_units or "dot" not in allowed
    if "xmx" in allowed and worth_xmx:
        return Method("xmx", Operand.HALVES, XMX_TILE if routed else XMX_TOKENS, routed)
    if "dot" in allowed:
        return Method("dot", operand, DOT_TILE if n_tokens > 1 else 1, routed)
    return Method("plain", Operand.FLOATS, 1, routed)


def _plain_tokens(method: Method) -> int:
    return 1 if method.routed else _PLAIN_TOKENS


def _abreast(method: Method) -> int:
    """Neighbouring tiles of choices seldom share an expert."""
    return 1 if method.routed else _XMX_ABREAST


def kernel_for(format: Format, method: Method, lanes: int) -> Kernel:
    # One CPU kernel takes a single token and many.
    return _kernel(format, method._replace(tile=CPU_TILE) if method.kernel == "cpu" else method, lanes)


@cache
def _kernel(format: Format, method: Method, lanes: int) -> Kernel:
    tokens = _plain_tokens(method) if method.kernel == "plain" else method.tile
    shared = constants(TOKENS=tokens, GROUPS=_GROUPS, ROUTED=method.routed) + method.operand.code()
    shared += read_cl(__file__, "product")
    if method.kernel == "cpu":
        return Kernel("matmul", shared, format.lane_code(vectors=True), read_cl(__file__, "cpu"))
    if method.kernel == "plain":
        return Kernel("matmul_plain", shared, format.lane_code(), read_cl(__file__, "portable"))
    if method.kernel == "dot":
        parts = constants(SHARES=_DOT_SHARES), format.lane_code(gathered=True), read_cl(__file__, "gpu_dot")
        return Kernel("matmul_dot", shared, *parts, group_size=_DOT_SHARES * lanes)
    tile = constants(TILES=_XMX_TILES, ABREAST=_abreast(method)) + xmx_code(True)
    parts = tile, format.lane_code(), read_cl(__file__, "gpu_xmx")
    return Kernel("matmul_xmx", shared, *parts, group_size=_XMX_TILES * lanes, large_registers=True)


def count_tasks(method: Method, n_rows: int, n_tokens: int, n_spans: int, lanes: int) -> int:
    if method.kernel == "cpu":
        return n_rows // (_GROUPS * lanes) * n_spans
    if method.kernel == "plain":
        return n_rows * ceil_div(n_tokens, _plain_tokens(method))
    token_tiles = ceil_div(n_tokens, method.tile)
    if method.kernel == "dot":
        return n_rows // lanes * token_tiles
    token_tiles = round_up(token_tiles, min(token_tiles, _abreast(method)))
    return ceil_div(n_rows // (_GROUPS * lanes) * token_tiles, _XMX_TILES)
