"""The `tiled` path: our flash-attention kernel, which reads blocks straight from the cache and needs no workspace."""

from functools import cache

from graphs.attention import tiled_gpu
from graphs.attention.call import AttentionCall, call_code
from graphs.attention.direct import Variant, record_splits
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from sycl_backend import Argument, CommandGraph, DeviceFacts, Kernel, Place, ceil_div, constants, read_cl

# A block's queries and sums stay in L2, which is twice as large on CPUs with AVX-512. Its rows share each opened key.
_BLOCK_BYTES_A_LANE = 40 << 10
_STACK_BYTES = 3 << 19
_TASKS_A_CORE = 4


def _tile_vectors(facts: DeviceFacts) -> int:
    """Of rows, in a register tile. AVX2's product of shorts needs a register more than an FMA does."""
    return 2 if facts.hardware.isa == "avx2" else 3


def _max_tiles(layout: HeadLayout, lanes: int, vectors: int) -> int:
    row_bytes = (2 if layout.type_k.quantized else 4) * layout.padded_k + 4 * layout.padded_v
    fewest = min(24 * lanes, _STACK_BYTES // row_bytes)  # with fewer, opening keys costs more than leaving L2
    return max(_BLOCK_BYTES_A_LANE * lanes // row_bytes, fewest) // (vectors * lanes)


@cache
def _cpu_kernel(layout: HeadLayout, lanes: int, vectors: int, columns: int, on_tiles: bool) -> Kernel:
    tile = constants(VECS=vectors, COLUMNS=columns, MAX_TILES=_max_tiles(layout, lanes, vectors), ON_TILES=on_tiles)
    products = read_cl(__file__, "tiled_amx") if on_tiles else ""
    return Kernel("attention_tiled", tile, call_code(layout), products, read_cl(__file__, "tiled_cpu"))


def cpu_operands(layout: HeadLayout) -> str:
    """The narrowest that the kernels multiply."""
    return "int16 operands" if layout.quantized else "f32 operands"


def tiled_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int = 1) -> Variant:
    if facts.hardware.family == "gpu":
        return tiled_gpu.tiled_variant(spec, facts, n_splits)
    layout, n_kv_heads, vectors = spec.cache.layout, spec.cache.n_kv_heads, _tile_vectors(facts)
    rows, tile_rows = spec.n_rows * spec.gqa_ratio, vectors * facts.hardware.lanes
    n_tiles = ceil_div(rows, tile_rows)
    for_all_cores = ceil_div(_TASKS_A_CORE * facts.hardware.compute_units, n_kv_heads * n_splits)
    n_blocks = max(for_all_cores, ceil_div(n_tiles, _max_tiles(layout, facts.hardware.lanes, vectors)))
    block_rows = ceil_div(n_tiles, n_blocks) * tile_rows
    # Each sequence starts a block of its own.
    n_blocks = ceil_div(rows, block_rows) + spec.n_sequences - 1
    launch: dict[str, Argument] = {"block_rows": block_rows, "n_blocks": n_blocks}
    on_tiles = facts.hardware.amx and layout.type_k.quantized and layout.type_v.quantized and layout.padded_k % 64 == 0
    about = cpu_operands(layout) + " on AMX" * on_tiles
    columns = (
        16 if on_tiles else 4 if facts.hardware.winograd and layout.type_k.quantized else facts.hardware.lanes // 2
    )
    kernel = _cpu_kernel(layout, facts.hardware.lanes, vectors, columns, on_tiles)
    return Variant(kernel, n_blocks * n_kv_heads, about, (launch,))


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    variant = tiled_variant(spec, facts)
    return Proposal(len(variant.launches), 0, variant.about)


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    record_splits(graph, plan.spec, call, tiled_variant(plan.spec, graph.facts), 1, workspace)
