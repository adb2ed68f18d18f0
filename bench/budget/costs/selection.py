"""The work of the kernels with which an indexer chooses blocks. Every query counts as the batch's middle one."""

from bench.budget.rows import Trips
from bench.budget.work import AtMost, Call, Work
from sycl_backend import ceil_div

_HISTOGRAM_ROUNDS = 2
_SCORES_PER_LOAD = 8


def _n_scored_blocks(call: Call) -> int:
    batch = call.context.batch
    return max((batch.depth + ceil_div(batch.n_tokens, 2)) >> call["block_shift"], 1)


def _queries(call: Call) -> Work:
    head_bytes = 4 * call.constant("INDEX_DIM") + call.constant("INDEX_KEY_BYTES")
    return Work(activations=call.tasks / call.lanes * head_bytes)


def _scan(call: Call) -> Work:
    """Each group of rows reads its sequence's keys."""
    n_blocks = _n_scored_blocks(call)
    n_rows = call["end_row"] - call["first_row"]
    n_heads = call.constant("PADDED_HEADS")
    run_rows = min(call["task_rows"], call.context.batch.n_tokens)
    n_tiles = ceil_div(n_blocks, call.constant("GROUPS") * call.lanes)
    n_busy_splits = min(n_tiles, call["n_splits"])
    n_turns = ceil_div(run_rows * min(n_heads, 8), 8)
    trips = [call["task_rows"] / run_rows, n_tiles / n_busy_splits, n_turns]
    # Without XMX, the tiles of heads and the slices of a key are loops too.
    if n_heads > 8:
        trips.append(n_heads // 8)
    trips.append(call.constant("INDEX_VALUE_BYTES") // 32)

    n_sequences = ceil_div(n_rows, call.context.batch.n_tokens)
    key_bytes = n_blocks * call.constant("INDEX_KEY_BYTES")
    nbytes = n_sequences * (key_bytes + call.reread(key_bytes, n_rows / run_rows / n_sequences))
    return Work(AtMost(*trips), nbytes, activations=4 * n_rows * n_blocks, busy=n_busy_splits / call["n_splits"])


def _top_blocks(call: Call) -> Work:
    n_blocks = _n_scored_blocks(call)
    n_items = call.constant("GROUP_ITEMS")
    one_pass = Trips(ceil_div(n_blocks, _SCORES_PER_LOAD * n_items))
    find_sequence = Trips(call["n_segments"] / 2)
    choose_all = Trips(1)
    loops = [find_sequence, choose_all, one_pass, Trips(_HISTOGRAM_ROUNDS, one_pass), one_pass, one_pass]
    return Work(loops, activations=4 * call.tasks * (n_blocks + call["budget"]))


KERNELS = {"index_queries": _queries, "index_scan_gpu": _scan, "top_blocks_gpu": _top_blocks}
