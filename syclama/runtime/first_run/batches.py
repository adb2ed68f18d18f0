"""Chooses a few batches that between them launch every kernel which a context's graphs launch at any size.

It builds the graphs of many sizes, which needs no device, and keeps each size that launches something new.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from graphs.attention.planner import GATE_KEYS
from sycl_backend import CommandGraph, DeviceFacts, Error
from syclama.layers.network import AttentionState, Network
from syclama.runtime.attention import AttentionPlanner, Plans
from syclama.runtime.batch import BatchShape, RowCounts
from syclama.runtime.first_run.operations import operations_in
from syclama.runtime.forward import GraphSizes
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings

_ALL_COUNTS_UP_TO = 32
_SHORT_CONTEXT = 70
# A long context has this many positions before its exact ends, which is enough for a few quantized pages.
_QUANTIZED_POSITIONS = 205
_MAX_WINDOW_TO_PASS = 1024


class Batch(NamedTuple):
    """The shape of one batch. All of its rows have outputs."""

    rows: tuple[int, ...]  # Each sequence gets this many.
    n_before: int  # Each sequence has at least this many positions already.
    planned_length: int  # Attention is planned as if each sequence were this long, which it is at most.


class StretchedPlanner(AttentionPlanner):
    """Plans as if sequences were longer than they are, so that a short context runs the kernels of a long one."""

    def __init__(self, network: Network, facts: DeviceFacts, settings: ContextSettings) -> None:
        super().__init__(network, facts, settings)
        self.planned_length = 0

    def plans(self, batch: BatchShape) -> Plans:
        lengths = {seq_id: max(length, self.planned_length) for seq_id, length in batch.lengths.items()}
        return super().plans(batch._replace(lengths=lengths))


def _max_dense_length(network: Network) -> int:
    """Return the length up to which the model's indexer leaves out nothing, or 0 if it has none."""
    indexers = [state.indexer for state in network.states if isinstance(state, AttentionState) and state.indexer]
    return max((indexer.max_dense_length for indexer in indexers), default=0)


def long_context(network: Network, settings: ContextSettings) -> int:
    """Return a length at which an indexer leaves out most keys, and which is long for dense attention too."""
    n_dense = _long_dense_context(network, settings)
    max_dense_length = _max_dense_length(network)
    if not 0 < max_dense_length < settings.n_ctx:
        return n_dense
    return max(n_dense, 2 * max_dense_length + _QUANTIZED_POSITIONS)


def _long_dense_context(network: Network, settings: ContextSettings) -> int:
    """Return a length at which queries see quantized keys between the exact ends, and at which windows slide."""
    if network.is_encoder:  # It keeps nothing between batches.
        return 0
    windows = [state.window or 0 for state in network.states if isinstance(state, AttentionState)]
    n_exact = settings.kv_exact if settings.is_quantized else 0
    return max([n_exact, *(window for window in windows if window <= _MAX_WINDOW_TO_PASS)]) + _QUANTIZED_POSITIONS


def _row_counts(n_ubatch: int) -> list[int]:
    """Return every small count, from the top so that tiles are full, and then four counts in each power of two."""
    counts = list(range(min(n_ubatch, _ALL_COUNTS_UP_TO), 0, -1))
    count = _ALL_COUNTS_UP_TO
    while count < n_ubatch:
        count = min(count + (1 << count.bit_length() - 3), n_ubatch)
        counts.append(count)
    return counts


def _all_rows(settings: ContextSettings) -> Iterator[tuple[int, ...]]:
    for count in _row_counts(settings.n_ubatch):
        yield (count,)
    for n_sequences in sorted({settings.n_sequences, min(2, settings.n_sequences)} - {1}, reverse=True):
        for power in range(settings.n_ubatch.bit_length()):
            longest = 1 << power
            # The first is like verifying drafts, and the second like a prefill beside sequences in decode.
            for others in dict.fromkeys([max(longest - 1, 1), 1]):
                rows = (longest, *[others] * (n_sequences - 1))
                if sum(rows) <= settings.n_ubatch:
                    yield rows


def _all_batches(memory_plan: MemoryPlan) -> Iterator[Batch]:
    """Yield batches of all sizes in contexts of all lengths that the plan has room for, the longest contexts first."""
    n_ctx = memory_plan.settings.n_ctx
    n_long = _long_dense_context(memory_plan.network, memory_plan.settings)
    # So long a prefill is slow. With room left after it, several batches can follow the same one.
    n_sparse = max(n_long, min(long_context(memory_plan.network, memory_plan.settings), n_ctx * 3 // 4))
    max_dense_length = _max_dense_length(memory_plan.network)
    planned_lengths = [n_ctx]
    while planned_lengths[-1] > GATE_KEYS // 2:
        planned_lengths.append(1 << (planned_lengths[-1] - 1).bit_length() - 1)
    all_rows = list(_all_rows(memory_plan.settings))
    if 0 < max_dense_length < n_ctx:
        planned_lengths = sorted({*planned_lengths, max_dense_length}, reverse=True)
    for planned_length in planned_lengths:
        n_before = n_sparse if planned_length > max_dense_length else n_long
        for rows in all_rows:
            if max(rows) <= planned_length:
                yield Batch(rows, min(n_before, planned_length - max(rows)), planned_length)
    for rows in all_rows:
        n_before = min(n_long, _SHORT_CONTEXT, n_ctx - max(rows))
        yield Batch(rows, n_before, n_before + max(rows))


def _sizes_and_plans(memory_plan: MemoryPlan, batch: Batch) -> tuple[GraphSizes, Plans]:
    rows = RowCounts.padded(dict(enumerate(batch.rows)), memory_plan.settings.n_ubatch)
    shape = BatchShape(rows, rows, dict.fromkeys(rows.counts, batch.planned_length))
    plans = memory_plan.attention.padded(memory_plan.attention.plans(shape), shape)
    crossing = memory_plan.crossing()
    is_streamed = crossing is not None and crossing.streams(sum(batch.rows))
    return GraphSizes(rows.sizes.n_rows, rows.sizes.n_rows, rows.sizes.n_sequences, is_streamed=is_streamed), plans


def graphs_of(memory_plan: MemoryPlan, batch: Batch) -> Iterator[CommandGraph]:
    """Build the graphs that a batch runs."""
    facts = memory_plan.facts
    builder = memory_plan.graph_builder
    yield builder.layers(facts, *_sizes_and_plans(memory_plan, batch))
    n_rows = sum(batch.rows)
    if n_logit_rows := min(n_rows, builder.buffers.n_logit_rows):
        yield builder.logits(facts, 0, n_logit_rows)
    yield builder.hidden_states(facts, n_rows)


def covering_batches(memory_plan: MemoryPlan) -> list[Batch]:
    """Return batches in which each kind of operation makes each set of launches that it ever makes."""
    batches = []
    built: set[Hashable] = set()
    covered: set[Hashable] = set()
    for batch in _all_batches(memory_plan):
        try:
            _, plans = _sizes_and_plans(memory_plan, batch)
        except Error:  # The path that the user has forced refuses such a batch.
            continue
        # Building is slow, and a longer context changes a graph only if it changes how attention is tiled.
        graph_key = (batch.rows, *((plan.path, plan.tiling) for plan in plans.values()))
        if graph_key in built:
            continue
        built.add(graph_key)
        has_several = len(batch.rows) > 1
        launches = {
            (operation.kind, operation.launched, has_several and "layer" in operation.arguments)
            for graph in graphs_of(memory_plan, batch)
            for operation in operations_in(graph)
        }
        if not launches <= covered:
            covered |= launches
            batches.append(batch)
    return batches
