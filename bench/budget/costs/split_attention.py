"""The work of flash decoding, and of the kernel that merges its splits."""

from bench.budget.keys import keys_of, query_and_result_bytes
from bench.budget.rows import Trips
from bench.budget.work import AtMost, Call, Work
from graphs.attention.gpu import KEY_TILE, SUB_BLOCK
from graphs.attention.split_gpu import F32Shape, SplitShape, XmxShape
from graphs.cache import HeadLayout
from graphs.cache.shape import CENTRED_PAGE_SIZE
from sycl_backend import ceil_div

_PARTS_AT_ONCE = 4  # The merge kernel loads this many parts together.


def loop_unless_single(count: int, *inner: Trips) -> list[Trips]:
    """Declare a loop with a constant count. The compiler removes one that has a single trip."""
    return [Trips(count, *inner)] if count > 1 else list(inner)


def _xmx_loops(shape: XmxShape, layout: HeadLayout, n_keys: int) -> list[Trips]:
    n_tiles = ceil_div(n_keys, KEY_TILE)
    k_steps = ceil_div(layout.padded_k, SUB_BLOCK * shape.k_sub_blocks_at_once)
    loops = [Trips(ceil_div(KEY_TILE * n_tiles, shape.lanes * shape.group_size), *loop_unless_single(k_steps))]
    if layout.type_k.centred:
        loops += loop_unless_single(ceil_div(layout.padded_k, CENTRED_PAGE_SIZE))  # This is Q times the centre.
    loops.append(Trips(ceil_div(n_tiles, shape.v_shares * shape.v_tiles_at_once)))
    return loops


def _f32_loops(shape: F32Shape, layout: HeadLayout, n_keys: int, n_rows: int, lanes: int) -> list[Trips]:
    # A cluster of lanes shares a key, and each takes 16 of its channels at a time.
    cluster_size = 4 if max(layout.padded_k, layout.padded_v) <= 64 else 8
    over_keys = Trips(ceil_div(n_keys * cluster_size, shape.items))
    n_row_steps = ceil_div(n_rows, shape.rows_at_once)
    over_k, over_v = (
        Trips(n_row_steps, *loop_unless_single(ceil_div(size, 16 * cluster_size), over_keys))
        for size in (layout.padded_k, layout.padded_v)
    )
    softmax = Trips(ceil_div(n_keys, lanes))
    return [over_k, softmax, softmax, over_v]


def pass_loops(shape: SplitShape, layout: HeadLayout, n_keys: int, n_rows: int, lanes: int) -> list[Trips]:
    """Declare the loops in a pass over `n_keys` keys: the scores, the softmax, and the weighted sum of values."""
    if isinstance(shape, XmxShape):
        return _xmx_loops(shape, layout, n_keys)
    return _f32_loops(shape, layout, n_keys, n_rows, lanes)


def _split(call: Call, shape: SplitShape, other_trips: int) -> Work:
    """`other_trips` bounds the loops that load Q and write the results."""
    spec = call.context.attention
    keys = keys_of(call, spec.n_queries)
    n_keys = keys.total / call["n_launches"]
    keys_per_split = max(int(n_keys / call["n_splits"]), 1)
    n_passes = ceil_div(keys_per_split, shape.keys)
    n_rows = spec.n_queries * spec.gqa_ratio
    inner = pass_loops(shape, keys.layout, ceil_div(keys_per_split, n_passes), n_rows, call.lanes)
    nbytes = spec.n_sequences * spec.cache.n_kv_heads * n_keys * keys.layout.token_bytes
    nbytes += call.reread(nbytes, ceil_div(n_rows, shape.rows))
    return Work(AtMost(other_trips, main=Trips(n_passes, *inner)), nbytes, query_and_result_bytes(call))


def xmx_shape_of(call: Call) -> XmxShape:
    names = ("ROW_GROUPS", "GROUP_ROWS", "GROUP_SIZE", "BLOCK_N", "V_SHARES", "V_TILES_AT_ONCE")
    row_groups, group_rows, group_size, keys, v_shares, v_tiles = map(call.constant, names)
    return XmxShape(call.lanes, row_groups, group_rows, group_size, keys, v_shares, v_tiles)


def _split_xmx(call: Call) -> Work:
    shape = xmx_shape_of(call)
    # A row has a lane for each tile, and each lane takes four channels at a time.
    return _split(call, shape, ceil_div(call.constant("PADDED_K"), 4 * shape.keys // KEY_TILE))


def _split_f32(call: Call) -> Work:
    return _split(call, F32Shape(call.constant("ROWS")), ceil_div(call.constant("PADDED_V"), call.lanes))


def _merge(call: Call) -> Work:
    n_parts = max(call["n_parts"], call["n_exact_parts"], 1)
    inner_trips = max(divmod(min(n_parts, call.lanes), _PARTS_AT_ONCE))
    loops = AtMost(ceil_div(n_parts, call.lanes), inner_trips)
    part_bytes = 2 if call.constant("HALF_PARTS") else 4
    channel_bytes = part_bytes * call["n_parts"] + 4 * (call["n_exact_parts"] + call["accumulate"] + 1)
    return Work(loops, activations=call.tasks * call.constant("HEAD_V") * channel_bytes)


KERNELS = {"attention_split_xmx": _split_xmx, "attention_split_gpu": _split_f32, "merge_gpu": _merge}
