"""The work of attention over chosen blocks.

Which blocks a query chooses depends on the weights. So this assumes the worst for the exact ends, that all of them are
chosen, and for the other keys that each query chooses at random.
"""

from math import ceil

from bench.budget.costs.split_attention import loop_unless_single, pass_loops, xmx_shape_of
from bench.budget.keys import keys_of, query_and_result_bytes
from bench.budget.rows import Trips
from bench.budget.work import AtMost, Call, Work
from graphs.attention.gpu import KEY_TILE
from graphs.attention.split_gpu import F32Shape, SplitShape, XmxShape
from graphs.cache import HeadLayout
from graphs.cache.exact_ends import FIRST_EXACT
from sycl_backend import ceil_div

_CENTRE_CHANNELS_AT_ONCE = 64


def _xmx_loops(shape: XmxShape, layout: HeadLayout, n_slots: int, per_centre: int) -> list[Trips]:
    # The dense kernel's loops for a type with no centres are those over K and over V.
    over_k, *_, over_v = pass_loops(shape, layout, n_slots, shape.rows, shape.lanes)
    if not layout.centred:
        return [over_k, over_v]
    n_tiles = ceil_div(n_slots, KEY_TILE * per_centre)
    over_channels = []
    if layout.type_k.centred:
        over_channels = loop_unless_single(ceil_div(layout.padded_k, _CENTRE_CHANNELS_AT_ONCE))
    # There may be so few centres that some sub-groups get none. The compiler then removes the loop over them.
    n_trips = KEY_TILE * n_tiles / (shape.lanes * shape.group_size)
    over_centres = [Trips(n_trips, *over_channels)]
    if n_trips <= 1:
        over_centres = [Trips(n_trips * loop.count) for loop in over_channels]
    loops = [over_k, *over_centres, over_v]
    if layout.type_v.centred:
        loops.append(Trips(n_tiles / shape.v_shares))
    return loops


def sparse_pass_loops(
    shape: SplitShape, layout: HeadLayout, n_slots: int, n_rows: int, lanes: int, per_centre: int
) -> list[Trips]:
    """Declare the loops in a pass over `n_slots`, of which `per_centre` share a centre."""
    if isinstance(shape, XmxShape):
        return _xmx_loops(shape, layout, n_slots, per_centre)
    return [Trips(ceil_div(n_slots, shape.items)), *pass_loops(shape, layout, n_slots, n_rows, lanes)]


def _cache_bytes(call: Call, n_slots: float) -> float:
    """Return what memory delivers in all launches. Half of L2 holds as much of one KV head as fits."""
    spec = call.context.attention
    keys = keys_of(call, 1)
    head_bytes = keys.total * keys.layout.token_bytes
    read_bytes = spec.n_queries * n_slots * keys.layout.token_bytes
    missed_share = 1 - call.context.limits.l2_bytes / 2 / max(head_bytes, 1)
    missed_bytes = max(min(read_bytes, head_bytes), missed_share * read_bytes)
    return spec.n_sequences * spec.cache.n_kv_heads * missed_bytes


def _sparse(call: Call, shape: SplitShape, other_trips: int, per_centre: int = 1) -> Work:
    """`other_trips` bounds the loops that load Q and write the results."""
    spec = call.context.attention
    keys = keys_of(call, 1)
    n_slots = min(keys.mean, call["n_blocks"] * call["block_size"])
    # The extra split has only the first keys, so it counts as a pass over one tile.
    n_splits = call["n_splits"]
    n_all_splits = n_splits + call["has_first_split"]
    slots_per_split = max(n_slots / call["n_launches"] / n_splits, 1)
    n_passes = (n_splits * ceil(slots_per_split / shape.keys) + call["has_first_split"]) / n_all_splits
    mean_slots = (n_splits * slots_per_split + FIRST_EXACT * call["has_first_split"]) / n_all_splits
    n_rows = min(spec.gqa_ratio, shape.rows)
    inner = sparse_pass_loops(shape, keys.layout, shape.keys, n_rows, call.lanes, per_centre)
    share_of_pass = max(mean_slots / n_passes, KEY_TILE) / shape.keys
    inner = [Trips(loop.count * share_of_pass, *loop.inner) for loop in inner]

    # The other loops also find the sequence, and look through the table.
    other_trips = max(other_trips, spec.n_sequences.bit_length(), ceil_div(call["n_blocks"], shape.items))
    n_tasks = spec.n_rows * spec.cache.n_kv_heads * call["n_row_blocks"] * n_all_splits
    share_of_tasks = call.tasks / n_tasks
    nbytes = _cache_bytes(call, n_slots) * share_of_tasks / call["n_launches"]
    activations = query_and_result_bytes(call) * share_of_tasks
    return Work(AtMost(other_trips, main=Trips(n_passes, *inner)), nbytes, activations)


def _sparse_xmx(call: Call) -> Work:
    shape = xmx_shape_of(call)
    other_trips = ceil_div(call.constant("PADDED_K"), 4 * shape.keys // KEY_TILE)
    return _sparse(call, shape, other_trips, call.constant("SLOTS_PER_CENTRE"))


def _sparse_f32(call: Call) -> Work:
    return _sparse(call, F32Shape(call.constant("ROWS")), ceil_div(call.constant("PADDED_V"), call.lanes))


KERNELS = {"attention_sparse_xmx": _sparse_xmx, "attention_sparse_gpu": _sparse_f32}
