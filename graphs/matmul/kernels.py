"""Our own matmul kernels: which one serves a device and a batch, how it is built, and how many tasks it has.

    cpu      cpu.cl          Any batch on a CPU.
    amx      amx_cpu.cl      Prefill with quantized weights on a CPU with AMX.
    xmx      gpu_xmx.cl      Prefill on a GPU's matrix units, in several tile shapes.
    split-k  gpu_split_k.cl  A batch on the matrix units that is too small for those tiles. See split_k.py.
    grouped  gpu_grouped.cl  Prefill for the experts of an MoE layer, on the matrix units. grouped.py builds it.
    float    gpu_float.cl    Prefill on a GPU with floating-point weights that XMX does not take, such as a router's.
    dot      gpu_dot.cl      A few tokens for each expert on a GPU, and any batch that XMX cannot take.
    decode   gpu_decode.cl   One token on a GPU.
    plain    plain.cl        Any batch on a GPU on which `dot` or `decode` failed the tuner's check.

Every kernel gives each vector lane its own weight row, so rows come in groups of as many as the device has lanes.
`routed` means that the weights are the experts of an MoE layer. A candidate is the name of a kernel that the tuner may
choose, such as "dot" or "xmx 32x64".
"""

from functools import cache
from typing import NamedTuple

from dequant import F32, Format
from graphs.matmul import grouped, split_k
from graphs.moe import CPU_TILE, DOT_TILE
from graphs.rowwise import Operand, gates_code
from sycl_backend import DeviceFacts, Kernel, ceil_div, constants, read_cl, xmx_code

GROUPS = 2  # A register tile has this many groups of rows, unless an XmxShape says otherwise.
AMX_TILE = 32  # The AMX kernel takes this many tokens at a time.
_DECODE_CHUNK = 256
_FLOAT_DECODE_CHUNK = 32
_PLAIN_TOKENS = 4
_FLOAT_TILES = 4  # A work-group of the float kernel takes this many tiles of tokens.
_FLOAT_SPLITS = 4  # It cuts the columns into this many shares.
_K_SPLITS = 8  # This many sub-groups share the columns in the split-K and dot kernels, and mostly in decode.
_MAX_DECODE_SPLITS = 32
_SUB_GROUPS_TO_FILL_MEMORY = 5  # It takes this many for each vector engine, as others measured on a B70.
_MIN_XMX_TURN = 128  # A trip of an XMX kernel's loop takes this many columns, or a whole block if that is larger.


class XmxShape(NamedTuple):
    """How the XMX kernel divides its work."""

    groups: int
    """A sub-group computes this many groups of rows."""
    tokens: int
    """It computes them for this many tokens."""
    row_sub_groups: int
    """A work-group is this many sub-groups along the rows."""
    token_sub_groups: int
    """It is this many along the tokens."""
    block_2d: bool = False
    """It uses 2D block loads and prefetches."""

    def name(self, lanes: int) -> str:
        return f"xmx {self.groups * lanes}x{self.tokens}{' 2D' if self.block_2d else ''}"

    @property
    def n_sub_groups(self) -> int:
        return self.row_sub_groups * self.token_sub_groups

    def n_work_groups(self, n_rows: int, n_tokens: int, lanes: int) -> int:
        along_rows = ceil_div(n_rows, self.row_sub_groups * self.groups * lanes)
        return along_rows * ceil_div(n_tokens, self.token_sub_groups * self.tokens)

    def tile_code(self, matrix_mad: str, sum_type: str) -> str:
        """Return the device code of a sub-group's tile, which multiplies with the function `matrix_mad`."""
        tiling = constants(
            ROW_SUB_GROUPS=self.row_sub_groups,
            TOKEN_SUB_GROUPS=self.token_sub_groups,
            BLOCK_2D=self.block_2d,
            MATRIX_MAD=matrix_mad,
            SUM_TYPE=sum_type,
        )
        return tiling + _source("gpu_loads") + _source("gpu_xmx_tile")


# The keys are sub-group sizes, and the first shape is the default. With 16 lanes, the first dequantizes each weight
# half as often as the second, which loads less for each product. The third remains if 2D loads fail. Sub-groups of 8
# load twice as much, and gain from more rows.
_DENSE_SHAPES = {
    16: (XmxShape(1, 128, 16, 1, block_2d=True), XmxShape(2, 64, 8, 2, block_2d=True), XmxShape(2, 64, 8, 2)),
    8: (XmxShape(2, 64, 8, 2), XmxShape(4, 32, 4, 4)),
}
MAX_XMX_TOKENS = max(shape.tokens for shapes in _DENSE_SHAPES.values() for shape in shapes)


class KernelConfig(NamedTuple):
    """One of the kernels, with the form in which it takes the activations."""

    kind: str
    """It is cpu, amx, xmx, split-k, grouped, float, dot, decode or plain."""
    operand: Operand
    tile: int
    """The activations of this many tokens lie side by side."""
    routed: bool
    xmx_shape: XmxShape | None = None
    k_splits: int = _K_SPLITS
    """In the float, dot and decode kernels, this many sub-groups share the columns."""
    mapped: bool = False
    """The cpu and amx kernels can read weights that are still in the file's layout."""


def variant_name(candidate: str, format: Format, routed: bool) -> str:
    """Return the name under which the tuner checks and times `candidate` on one format."""
    return f"{candidate} matmul of {format} {'experts' if routed else 'weights'}"


def xmx_shapes(facts: DeviceFacts, format: Format) -> dict[str, XmxShape]:
    """Return the XMX candidates, each named after a sub-group's rows and tokens."""
    # F32 weights would lose precision on XMX.
    if not facts.hardware.xmx or format == F32:
        return {}
    lanes = facts.hardware.lanes
    shapes = [shape for shape in _DENSE_SHAPES[lanes] if facts.hardware.block_2d or not shape.block_2d]
    # Four groups of large blocks with wide codes take longer to dequantize than to multiply, and seconds to compile.
    max_groups = GROUPS if format.block_size > 32 and format.code_bits > 4 else 4
    return {shape.name(lanes): shape for shape in shapes if shape.groups <= max_groups}


def gpu_kernels(facts: DeviceFacts, format: Format, routed: bool = False) -> list[str]:
    """Return a GPU's candidates for `format`, the likeliest to be fastest first."""
    if routed:
        return [grouped.CANDIDATE, "dot"] if grouped.is_offered(facts, format) else ["dot"]
    shapes = xmx_shapes(facts, format)
    return [*shapes, "dot"] if shapes or format.quantized else ["float", "dot"]


def choose_config(
    facts: DeviceFacts, format: Format, n_tokens: int, routed: bool, candidate: str | None
) -> KernelConfig:
    """Choose the kernel for a batch. Without a `candidate`, a GPU takes the dot or the decode kernel.

    If the weights are `routed`, `n_tokens` is the size of the tiles into which each expert's tokens were sorted.
    """
    hardware = facts.hardware
    if hardware.amx and format.quantized and n_tokens >= AMX_TILE:
        return KernelConfig("amx", Operand.BFLOATS, AMX_TILE, routed)
    if hardware.family == "cpu":
        tile = CPU_TILE if n_tokens > 1 else 1
        return KernelConfig("cpu", _cpu_operand(facts, format), tile, routed)
    if candidate == grouped.CANDIDATE:
        return KernelConfig("grouped", Operand.HALVES, 1, routed)
    if candidate == "float":
        return KernelConfig("float", Operand.FLOATS, DOT_TILE, routed, k_splits=_FLOAT_SPLITS)
    if candidate not in (None, "dot"):
        return _xmx_config(facts, format, n_tokens, candidate)
    # The tuner checks the dot and decode kernels together, under the name of the first.
    if not facts.allows(variant_name("dot", format, routed)):
        return KernelConfig("plain", Operand.FLOATS, 1, routed)
    if n_tokens <= 1:
        return KernelConfig("decode", Operand.FLOATS, 1, routed)
    operand = Operand.BYTES if format.quantized else Operand.FLOATS
    return KernelConfig("dot", operand, DOT_TILE, routed)


def _xmx_config(facts: DeviceFacts, format: Format, n_tokens: int, candidate: str) -> KernelConfig:
    # All shapes read the same tiles, so that one copy of the activations serves them all.
    tile = min(shape.tokens for shape in _DENSE_SHAPES[facts.hardware.lanes])
    if candidate != split_k.CANDIDATE:
        return KernelConfig("xmx", Operand.HALVES, tile, False, xmx_shapes(facts, format)[candidate])
    groups, tokens = split_k.shape_for(n_tokens)
    if n_tokens <= split_k.MAX_TUNED_TOKENS:
        tile = tokens  # No prefill kernel shares this input, so it needs no gaps.
    return KernelConfig("split-k", Operand.HALVES, tile, False, XmxShape(groups, tokens, 1, 1))


def _cpu_operand(facts: DeviceFacts, format: Format) -> Operand:
    if not format.quantized:
        return Operand.FLOATS
    if format.name == "q4_k":
        return Operand.BLOCK_CODES  # It has its own inner kernel, cpu_q4_k.cl.
    # AVX2's byte product saturates on 8-bit weights, and its product of shorts is as fast as any way around that.
    if facts.hardware.sums_pairs and format.code_bits == 8:
        return Operand.SHORTS
    return Operand.BYTES


def kernel_for(format: Format, config: KernelConfig, facts: DeviceFacts) -> Kernel:
    if config.kind == "cpu":
        # One build of this kernel serves both tile sizes. It is told which at its launch.
        config = config._replace(tile=CPU_TILE)
    return _build_kernel(format, config, facts.hardware.lanes)


@cache
def _build_kernel(format: Format, config: KernelConfig, lanes: int) -> Kernel:
    """Put a kernel's text together: its constants, the shared code, the format's reader, and its own file."""
    common = constants(TOKENS=_tokens_at_a_time(config), GROUPS=_groups_at_a_time(config), ROUTED=config.routed)
    common += config.operand.code() + _source("common")

    if config.kind == "cpu":
        inner_kernel = "cpu_q4_k" if config.operand == Operand.BLOCK_CODES else "cpu_generic"
        reader = cpu_reader(format, config.mapped)
        return Kernel("matmul", common, reader, _source("cpu_tile"), _source(inner_kernel), _source("cpu"))
    if config.kind == "amx":
        return Kernel("matmul_amx", common, cpu_reader(format, config.mapped), _source("amx_cpu"))
    if config.kind == "plain":
        return Kernel("matmul_plain", common, format.interleaved_code(), _source("plain"))
    if config.xmx_shape:
        return _build_xmx_kernel(format, config, config.xmx_shape, lanes, common)

    parts = [common, format.interleaved_code(in_registers=True), constants(K_SPLITS=config.k_splits)]
    if config.kind == "float":
        parts += [constants(TILE=config.tile), _source("gpu_float")]
        return Kernel("matmul_float", *parts, group_size=_FLOAT_TILES * config.k_splits * lanes)
    if config.kind == "dot":
        return Kernel("matmul_dot", *parts, _source("gpu_dot"), group_size=config.k_splits * lanes)
    parts += [_source("gpu_prefetch"), gates_code(grouped=True), constants(CHUNK=decode_chunk(format))]
    return Kernel("matmul_decode", *parts, _source("gpu_decode"), group_size=config.k_splits * lanes)


def cpu_reader(format: Format, mapped: bool) -> str:
    """Return the code with which a CPU's kernels reach weights, a row in each vector lane."""
    return format.interleaved_code(vectors=True) + constants(MAPPED=mapped) + _source("weight_rows_cpu")


def _build_xmx_kernel(format: Format, config: KernelConfig, shape: XmxShape, lanes: int, common: str) -> Kernel:
    """Put together the prefill kernel or the split-K kernel, which read their weights alike."""
    is_split = config.kind == "split-k"
    # The registers must hold a step's weights. Split-K has half as many, and with 8 lanes the input takes twice that.
    is_crowded = shape.groups > 2 or (is_split and lanes == 8 and shape.tokens == 16)
    step_columns = 32 if is_crowded else 64
    steps = constants(TURN_COLUMNS=xmx_turn_columns(format), STEP_COLUMNS=step_columns, TILE=config.tile)
    parts = [common, format.xmx_code(), xmx_code(True), steps, _source("gpu_xmx_steps")]
    if is_split:
        parts += [constants(K_SPLITS=_K_SPLITS), _source("gpu_prefetch"), _source("gpu_split_k")]
        return Kernel("matmul_split_k", *parts, group_size=_K_SPLITS * lanes)
    parts += [shape.tile_code("matrix_mad", "float"), _source("gpu_xmx")]
    return Kernel("matmul_xmx", *parts, group_size=shape.n_sub_groups * lanes, large_registers=True)


def xmx_turn_columns(format: Format) -> int:
    return max(format.block_size, _MIN_XMX_TURN)


def decode_chunk(format: Format) -> int:
    """Return how many columns a sub-group of the decode kernel takes at a time."""
    return _DECODE_CHUNK if format.quantized else _FLOAT_DECODE_CHUNK


def decode_splits(facts: DeviceFacts, format: Format, n_rows: int, columns: int, routed: bool) -> int:
    """Return how many sub-groups share the columns in decode: fewer for short rows, and more for a few long ones."""
    hardware = facts.hardware
    n_chunks = ceil_div(columns, decode_chunk(format))
    splits = _K_SPLITS
    # Each group of rows needs a sub-group to add up its splits.
    while splits // 2 >= max(n_chunks, GROUPS):
        splits //= 2
    if routed:
        return splits
    splits_to_fill = _SUB_GROUPS_TO_FILL_MEMORY * hardware.compute_units * GROUPS * hardware.lanes / n_rows
    while splits < splits_to_fill and 2 * splits <= min(n_chunks, _MAX_DECODE_SPLITS):
        splits *= 2
    return splits


def count_tasks(config: KernelConfig, n_rows: int, n_tokens: int, n_expert_ranges: int, lanes: int) -> int:
    """Return the tasks or work-groups of a launch. `n_expert_ranges` is the most experts in use, or 1 with no MoE."""
    rows = _groups_at_a_time(config) * lanes
    tokens = _tokens_at_a_time(config)
    if config.kind in ("cpu", "amx"):
        return n_rows // rows * n_expert_ranges
    if config.xmx_shape:
        return config.xmx_shape.n_work_groups(n_rows, n_tokens, lanes)
    if config.kind == "plain":
        return n_rows * ceil_div(n_tokens, tokens)
    if config.kind == "dot":
        return n_rows // lanes * ceil_div(n_tokens, tokens)
    return n_rows // rows * ceil_div(n_tokens, tokens)


def _tokens_at_a_time(config: KernelConfig) -> int:
    if config.xmx_shape:
        return config.xmx_shape.tokens
    if config.kind == "plain" and not config.routed:
        return _PLAIN_TOKENS
    return _FLOAT_TILES * config.tile if config.kind == "float" else config.tile


def _groups_at_a_time(config: KernelConfig) -> int:
    return config.xmx_shape.groups if config.xmx_shape else GROUPS


def _source(name: str) -> str:
    return read_cl(__file__, name)
