"""The `tiled` path: our flash-attention kernel, which reads blocks straight from the cache and needs no workspace."""

from functools import cache

from graphs.attention.call import Call, call_code
from graphs.attention.direct import Variant, plain_variant, record_splits
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, Place, Recording, ceil_div, constants, read_cl

_VECTORS = 3  # of rows in a register tile
# A block's queries and sums stay in L2, which is twice as large on CPUs with AVX-512. Its rows share each opened key.
_BLOCK_BYTES_A_LANE = 40 << 10
_TASKS_A_CORE = 4


def _max_tiles(layout: HeadLayout, lanes: int) -> int:
    row_bytes = (2 if layout.type_k.quantized else 4) * layout.padded_k + 4 * layout.padded_v
    return max(_BLOCK_BYTES_A_LANE * lanes // row_bytes, 192) // (_VECTORS * lanes)


@cache
def _cpu_kernel(layout: HeadLayout, lanes: int) -> Kernel:
    tile = constants(VECS=_VECTORS, COLUMNS=lanes // 2, MAX_TILES=_max_tiles(layout, lanes))
    return Kernel("attention_tiled", tile, call_code(layout), read_cl(__file__, "tiled_cpu"))


def tiled_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int = 1) -> Variant:
    if facts.family == "gpu":
        return plain_variant(spec)
    layout, n_kv_heads, tile_rows = spec.cache.layout, spec.cache.n_kv_heads, _VECTORS * facts.lanes
    rows = spec.n_rows * spec.group
    n_tiles = ceil_div(rows, tile_rows)
    for_all_cores = ceil_div(_TASKS_A_CORE * facts.compute_units, n_kv_heads * n_splits)
    n_blocks = max(for_all_cores, ceil_div(n_tiles, _max_tiles(layout, facts.lanes)))
    block_rows = ceil_div(n_tiles, n_blocks) * tile_rows
    # Each sequence starts a block of its own.
    n_blocks = ceil_div(rows, block_rows) + spec.n_sequences - 1
    return Variant(
        _cpu_kernel(layout, facts.lanes), n_blocks * n_kv_heads, {"block_rows": block_rows, "n_blocks": n_blocks}
    )


def arithmetic(spec: AttentionSpec, facts: DeviceFacts) -> str:
    """The narrowest operands that the kernel multiplies."""
    layout = spec.cache.layout
    return "int16" if facts.family == "cpu" and (layout.type_k.quantized or layout.type_v.quantized) else "f32"


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    return Proposal(None, 0, f"{arithmetic(spec, facts)} operands")


def record(recording: Recording, plan: Plan, call: Call, workspace: Place) -> None:
    record_splits(recording, plan.spec, call, tiled_variant(plan.spec, recording.facts), 1, workspace)
