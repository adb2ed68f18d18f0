"""Records the selection: the queries are quantized once, and then each chunk of them is scanned and ranked.

A block's score is the sum over the indexer's heads of relu(q . k), up to a factor that does not change the ranking.
"""

from graphs.attention.watchdog import VECTOR_SLOWDOWN, tasks_to_fill
from graphs.cache import BatchIndex
from graphs.rows import Rows
from graphs.selection import kernels
from graphs.selection.spec import SelectionSpec
from sycl_backend import Argument, CommandGraph, DeviceFacts, Place, Scratch, ceil_div, round_up

MAX_SCORE_BYTES = 16 << 20
"""The scores of one chunk of queries take at most this much, unless a single query's take more."""

_FLOAT_BYTES = 4
_TASKS_PER_CORE = 8
# A task loads a tile of keys once for this many queries. They stay in a CPU's L2, or in a GPU's L1.
_MAX_TASK_ROWS = {"cpu": 64, "gpu": 32}


def _chunk_rows(spec: SelectionSpec, facts: DeviceFacts, scan: kernels.ScanKernel, stride: int) -> int:
    """Return how many queries are scored in one launch, which the workspace and a GPU's watchdog limit."""
    flops_per_row = 2 * stride * kernels.padded_heads(spec.n_heads) * spec.layout.padded_dim
    slowdown = 1 if scan.uses_xmx else VECTOR_SLOWDOWN
    by_watchdog = facts.hardware.max_flops_per_launch // (slowdown * flops_per_row)
    max_rows = max(min(MAX_SCORE_BYTES // (_FLOAT_BYTES * stride), by_watchdog), 1)
    return ceil_div(spec.n_rows, ceil_div(spec.n_rows, max_rows))


def _count_splits(spec: SelectionSpec, facts: DeviceFacts, scan: kernels.ScanKernel, n_row_groups: int) -> int:
    """Return among how many CPU tasks or GPU sub-groups the blocks of each group of rows are dealt out."""
    hardware = facts.hardware
    if hardware.kind == "gpu":
        n_wanted = tasks_to_fill(facts, hardware.lanes)
        # Twice as many threads fit if they have the smaller register file.
        n_wanted *= 1 if scan.uses_xmx else 2
    else:
        n_wanted = _TASKS_PER_CORE * hardware.compute_units
    n_tiles = ceil_div(spec.max_finished_blocks, scan.tile_blocks)
    n_splits = min(n_tiles, n_wanted // n_row_groups)
    return max(n_splits // scan.splits_per_task, 1) * scan.splits_per_task


def select_blocks(
    graph: CommandGraph,
    spec: SelectionSpec,
    queries: Rows,
    keys: Place,
    page_bytes: int,
    batch: BatchIndex,
    table: Place,
    kept_scores: Place | None = None,
) -> None:
    """Choose each query's blocks.

    Args:
        queries: The indexer's queries after their norm and RoPE, as [row][head][head size].
        keys: Page 0 of the blocks' keys. Each page starts with a row of `spec.layout.key_bytes` for each of its blocks.
        page_bytes: The distance between pages, a multiple of 4.
        batch: The sequences' rows, positions and page tables. This device must hold all of their positions.
        table: The result, as int32 [row][n_blocks + 1]. A row has the best of the blocks that end at or before its
            position, in ascending order and padded with -1. Ties go to the lower block. Its last entry is the block
            that is still open, or -1 if the query ends a block. A row that pads the batch is all -1.
        kept_scores: For checking a batch of one chunk, this takes the place of the temporary scores. They are f32
            [row][block], with rows padded to `kernels.SCORE_STEP`.
    """
    facts = graph.facts
    hardware = facts.hardware
    scan = kernels.scan_kernel(spec, facts)
    stride = round_up(max(spec.max_finished_blocks, 1), kernels.SCORE_STEP)
    row_bytes = _FLOAT_BYTES * stride
    # This size never falls as the batch or the sequences grow, so the largest batch's plan covers all others.
    scores = Scratch("block scores", min(spec.n_rows * row_bytes, max(MAX_SCORE_BYTES, row_bytes)))
    tiles = Scratch("indexer queries", kernels.query_bytes(spec))
    graph.launch(
        kernels.queries_kernel(spec.layout, spec.n_heads),
        spec.n_rows * kernels.padded_heads(spec.n_heads) * hardware.threads_per_row,
        grain=64,
        queries=queries.place,
        stride=queries.stride,
        tiles=tiles,
    )

    chunk_rows = _chunk_rows(spec, facts, scan, stride)
    # Queries of different sequences share no keys, so a task gains nothing from more rows than a sequence has.
    max_task_rows = min(_MAX_TASK_ROWS[hardware.family], ceil_div(spec.n_rows, spec.n_sequences))
    for first_row in range(0, spec.n_rows, chunk_rows):
        n_rows = min(chunk_rows, spec.n_rows - first_row)
        chunk: dict[str, Argument] = {
            "segments": batch.buffer,
            "n_segments": spec.n_sequences,
            "block_shift": spec.block_size.bit_length() - 1,
            "budget": spec.n_blocks,
            "first_row": first_row,
            "scores": kept_scores or scores,
            "scores_stride": stride,
        }
        n_row_groups = ceil_div(n_rows, max_task_rows)
        n_splits = _count_splits(spec, facts, scan, n_row_groups)
        graph.launch(
            scan.kernel,
            n_row_groups * n_splits // scan.splits_per_task,
            0,
            False,
            tiles=tiles,
            keys=keys,
            page_bytes=page_bytes,
            pages=batch.pages(spec.n_sequences, spec.n_rows),
            page_shift=(spec.page_size // spec.block_size).bit_length() - 1,
            end_row=first_row + n_rows,
            task_rows=ceil_div(n_rows, n_row_groups),
            n_splits=n_splits,
            **chunk,
        )
        graph.launch(kernels.top_kernel(hardware.family), n_rows, 1, False, table=table, **chunk)
