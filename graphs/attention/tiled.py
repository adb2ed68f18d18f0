"""The `tiled` path is flash attention for prefill.

A GPU with XMX and 2D block loads first dequantizes chunks of keys into the workspace (tiled_staged.py). Any other, or
one without room, reads the paged cache directly (tiled_gpu.py), as a CPU does.

This module sizes the CPU kernel, tiled_cpu.cl. A row is one query and one head. A tile is the rows that the CPU
multiplies at once, one in each lane of a few vectors. A task takes a block of several tiles, which share each key that
it dequantizes.
"""

from functools import cache
from typing import NamedTuple

from graphs.attention import tiled_gpu, tiled_staged
from graphs.attention.call import AttentionCall, call_code
from graphs.attention.launch import KernelChoice, record_splits
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from graphs.int8 import Int8Prefill
from sycl_backend import Argument, CommandGraph, DeviceFacts, Kernel, Place, ceil_div, constants, read_cl

_BLOCK_BYTES_PER_LANE = 48 << 10
"""A block's queries and accumulators should stay in L2, which is twice as large on CPUs with AVX-512's 16 lanes."""
_MIN_ROWS_PER_LANE = 24
"""With fewer rows in a block, dequantizing the keys costs more than overflowing L2 does."""
_MAX_STACK_BYTES = 3 << 19
"""A block lies on its task's stack, so its queries and accumulators may take no more than these 1.5 MiB."""
_TASKS_PER_CORE = 4
MAX_INT8_HEAD_SIZE = 256
"""A row's largest value sets the step for all of it. In larger heads, 8 bits would miss the operation suite's limit."""


class OperandBits(NamedTuple):
    """The width of the operands of Q times K, and of the weights times V. 8 and 16 are integers, and 32 is f32."""

    k: int
    v: int

    @classmethod
    def of(cls, layout: HeadLayout) -> "OperandBits":
        """Return the narrowest operands that add nothing to the error of the cache."""
        return cls(16 if layout.type_k.quantized else 32, 16 if layout.type_v.quantized else 32)


INT8 = OperandBits(8, 8)
INT16 = OperandBits(16, 16)


class DirectTiling(NamedTuple):
    """What the recorded launches depend on, beside the batch's size."""

    n_launches: int
    """A GPU's watchdog may call for more than one."""
    int8: bool


def _max_tiles(layout: HeadLayout, bits: OperandBits, lanes: int, row_vectors: int) -> int:
    """Return the most tiles in a block."""
    # In 8 bits, Q keeps the remainders of its rounding too.
    q_value_bytes = 4 if bits.k == 32 else 2
    row_bytes = q_value_bytes * layout.padded_k + 4 * layout.padded_v
    rows_in_l2 = _BLOCK_BYTES_PER_LANE * lanes // row_bytes
    min_rows = min(_MIN_ROWS_PER_LANE * lanes, _MAX_STACK_BYTES // row_bytes)
    return max(rows_in_l2, min_rows) // (row_vectors * lanes)


def _uses_amx(layout: HeadLayout, bits: OperandBits, facts: DeviceFacts) -> bool:
    """AMX multiplies only integers here, 64 channels at a time."""
    return facts.hardware.amx and bits in (INT8, INT16) and layout.padded_k % 64 == 0


def _register_tile(layout: HeadLayout, bits: OperandBits, facts: DeviceFacts) -> tuple[int, int]:
    """Return a tile's vectors of rows, and the number of keys, or of V's channels, whose sums fit the registers."""
    hardware = facts.hardware
    if _uses_amx(layout, bits, facts):
        return 3, 16
    if hardware.lanes == 16 and bits != OperandBits.of(layout):
        # In 8-bit prefill, three vectors multiply no faster, and span more keys that only some of their rows see.
        return 2, 8
    if hardware.winograd and bits.k == 16:
        return 3, 4
    # AVX2's product of shorts needs one register more than an FMA.
    return 2 if hardware.isa == "avx2" else 3, hardware.lanes // 2


@cache
def _cpu_kernel(
    layout: HeadLayout, bits: OperandBits, lanes: int, row_vectors: int, columns: int, use_amx: bool
) -> Kernel:
    max_tiles = _max_tiles(layout, bits, lanes, row_vectors)
    return Kernel(
        "attention_tiled",
        constants(ROW_VECTORS=row_vectors, COLUMNS=columns, MAX_TILES=max_tiles, USE_AMX=use_amx),
        constants(INT16_K=bits.k == 16, INT16_V=bits.v == 16),
        call_code(layout),
        read_cl(__file__, "tiled_amx" if use_amx else "tiled_simd"),
        read_cl(__file__, "tiled_softmax_cpu"),
        read_cl(__file__, "tiled_bytes_cpu" if bits == INT8 else "tiled_shorts_cpu"),
        read_cl(__file__, "tiled_cpu"),
    )


def why_not_int8(spec: AttentionSpec, facts: DeviceFacts) -> str | None:
    """Say why the `tiled` path would not multiply 8-bit integers for `spec`, or return None if it would."""
    hardware = facts.hardware
    layout = spec.cache.layout
    if spec.int8 == Int8Prefill.OFF:
        return "they are turned off"
    if hardware.family == "gpu":
        return "attention on a GPU multiplies FP16"
    if not layout.type_k.quantized or not layout.type_v.quantized:
        return f"they need a quantized K and V, and the cache is {layout.type_k}/{layout.type_v}"
    if layout.head_dim > MAX_INT8_HEAD_SIZE:
        return f"they are too coarse for heads larger than {MAX_INT8_HEAD_SIZE}, and these have {layout.head_dim}"
    if _uses_amx(layout, INT8, facts):
        return None if spec.int8 == Int8Prefill.ALWAYS else "their speed has not been measured on AMX"
    if hardware.isa == "plain" or hardware.sums_pairs:
        return f"they need VNNI, which the {hardware.isa} kernels do not use"
    return None


def describe_cpu_operands(layout: HeadLayout) -> str:
    """Name the narrowest type that the CPU kernels multiply."""
    return "int16 operands" if layout.quantized else "f32 operands"


def _operand_bits(spec: AttentionSpec, facts: DeviceFacts) -> OperandBits:
    """Return a CPU's operands without int8. In 16 bits, a row of K must fill whole vectors."""
    layout = spec.cache.layout
    if not spec.int16 or facts.hardware.isa == "plain":
        return OperandBits.of(layout)
    return OperandBits(32 if layout.padded_k % 32 else 16, 16)


def choose_kernel(
    spec: AttentionSpec,
    facts: DeviceFacts,
    n_splits: int = 1,
    bits: OperandBits | None = None,
    adds_first_keys: bool = False,
) -> KernelChoice:
    """Choose the kernel that reads the cache directly. The `split` path uses it too, over splits of the keys.

    On a CPU, `bits` replaces the operands that the cache's types call for. With `adds_first_keys`, the one split of
    the latest keys of a cache's exact ends also takes their first keys.
    """
    hardware = facts.hardware
    if hardware.family == "gpu":
        return tiled_gpu.choose_kernel(spec, facts, n_splits)
    layout = spec.cache.layout
    bits = bits or _operand_bits(spec, facts)
    row_vectors, columns = _register_tile(layout, bits, facts)
    tile_rows = row_vectors * hardware.lanes
    rows_per_kv_head = spec.n_rows * spec.gqa_ratio
    n_tiles = ceil_div(rows_per_kv_head, tile_rows)

    blocks_to_fill_cores = ceil_div(_TASKS_PER_CORE * hardware.compute_units, spec.cache.n_kv_heads * n_splits)
    blocks_to_fit_cache = ceil_div(n_tiles, _max_tiles(layout, bits, hardware.lanes, row_vectors))
    block_rows = ceil_div(n_tiles, max(blocks_to_fill_cores, blocks_to_fit_cache)) * tile_rows
    # Each sequence starts a new block.
    n_blocks = ceil_div(rows_per_kv_head, block_rows) + spec.n_sequences - 1

    use_amx = _uses_amx(layout, bits, facts)
    kernel = _cpu_kernel(layout, bits, hardware.lanes, row_vectors, columns, use_amx)
    detail = "8-bit integers" if bits == INT8 else describe_cpu_operands(layout)
    if spec.int16 and bits.v == 16:
        detail = "int16 operands"
    if use_amx:
        detail += " on AMX"
    arguments: dict[str, Argument] = {
        "block_rows": block_rows,
        "n_blocks": n_blocks,
        "adds_first_keys": adds_first_keys,
    }
    return KernelChoice(kernel, n_blocks * spec.cache.n_kv_heads, detail, (arguments,))


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    """Any budget will do, because the kernels that read the cache directly need no workspace."""
    if staged := tiled_staged.propose(spec, facts, budget):
        return staged
    int8 = why_not_int8(spec, facts) is None
    choice = choose_kernel(spec, facts, bits=INT8 if int8 else None)
    return Proposal(DirectTiling(len(choice.launches), int8), workspace_bytes=0, detail=choice.detail)


def uses_int8(plan: Plan) -> bool:
    return isinstance(plan.tiling, DirectTiling) and plan.tiling.int8


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    if isinstance(plan.tiling, tiled_staged.StagedTiling):
        tiled_staged.record(graph, plan.spec, plan.tiling, call, workspace)
        return
    choice = choose_kernel(plan.spec, graph.facts, bits=INT8 if uses_int8(plan) else None)
    record_splits(graph, plan.spec, call, choice, n_splits=1, workspace=workspace)
