"""A context on the card and its reference on the CPU device, which go through the same batches.

The card's is a real executor, whose plan has the user's settings but fewer layers and a shorter cache. So it takes no
more memory than the user's context will, and it is gone before that one is allocated.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphs.attention import WORKSPACE
from graphs.cache import ExactEndsTable
from graphs.cache.fp16_pages import dequantize_pages
from sycl_backend import Arena, CommandGraph, Device, DeviceFacts
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import AttentionState, Network
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.first_run.batches import Batch, StretchedPlanner, long_context
from syclama.runtime.first_run.comparison import MAX_FULLY_COMPARED_ROWS, Comparison
from syclama.runtime.first_run.layers import LocalTransfers
from syclama.runtime.first_run.operations import Launched, WatchedBuilder, launched_by
from syclama.runtime.first_run.reference import Reference
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.prompt import EmbeddingSpan
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import PAGE_SIZE, LayerState, PagedState

_N_PREFILL_OUTPUTS = 3  # As in a real prompt, only the last rows have outputs.
_SPARE_PAGES_PER_SEQUENCE = 4
_MIN_ROWS_AROUND_SPAN = 4


def watched_plan(
    network: Network, facts: DeviceFacts, settings: ContextSettings, target_states: Sequence[LayerState] = ()
) -> MemoryPlan:
    """Plan a context that needs no other device, and whose graphs list their operations."""
    transfers = LocalTransfers(network.weights.shard.size)
    # A cache of experts needs the host, so it has a check of its own.
    alone = replace(settings, head=None, image_plan=None, moe_cache_mib=0)
    memory_plan = MemoryPlan(network, facts, alone, transfers, target_states)
    memory_plan.graph_builder = WatchedBuilder(network, memory_plan.states, transfers, settings)
    return memory_plan


class Pair:
    """Runs batches on both devices. An operation that differs raises `Mismatch`.

    Attributes:
        full_plan: The user's context for the network's few layers. It is never allocated, and only builds graphs.
        plan: The plan that runs. Its cache is short, and yet it has the kernels and the RoPE of `full_plan`.
        target: For a draft head, the pair of the model that it drafts for.
        latest: The shape of the latest batch.
    """

    def __init__(
        self,
        card: Device,
        network: Network,
        facts: DeviceFacts,
        settings: ContextSettings,
        seed: int,
        target: "Pair | None" = None,
    ) -> None:
        self.network = network
        self.target = target
        self.latest = Batch((), 0, 0)
        self.random = np.random.default_rng(seed)
        full = watched_plan(network, facts, settings, target.full_plan.states if target else ())
        settings = full.settings
        transfers = full.transfers
        self.full_plan: MemoryPlan = full

        n_positions = long_context(network, settings) + settings.n_ubatch
        n_positions += _SPARE_PAGES_PER_SEQUENCE * PAGE_SIZE * full.shard.period * settings.n_sequences
        short = replace(settings, n_ctx=min(settings.n_ctx, n_positions))
        plan = MemoryPlan(network, facts, short, transfers, target.plan.states if target else (), like=full)
        plan.kernels = []  # Each graph builds its own.
        plan.attention = self._planner = StretchedPlanner(network, facts, settings)
        plan.graph_builder = self.builder = WatchedBuilder(network, plan.states, transfers, settings)
        plan.arena = Arena(*full.scratch_sizes, {(WORKSPACE, 0): full.attention.workspace_bytes})
        self.plan: MemoryPlan = plan

        self.executor = ModelExecutor(card, plan)
        self.cache = self.executor.cache
        self.reference: Reference = Reference(card, plan, target.reference.states if target else ())
        self.cache.add_observer(self.reference)
        self.comparison = Comparison(card, network, self.reference, seed)
        self.builder.watcher = self.comparison

    def prefill(self, length: int) -> None:
        """Start sequence 0 afresh, with `length` positions."""
        self.cache.free(0)
        size = min(self.plan.settings.n_ubatch, MAX_FULLY_COMPARED_ROWS)
        for start in range(0, length, size):
            n_rows = min(size, length - start)
            self.forward((n_rows,), n_outputs=min(n_rows, _N_PREFILL_OUTPUTS))

    def forward(self, rows: tuple[int, ...], planned_length: int = 0, n_outputs: int | None = None) -> None:
        """Append `rows[i]` random tokens to sequence i. By default all of them have logits and hidden states."""
        starts = [self.cache.length(seq_id) for seq_id in range(len(rows))]
        if self.network.uses_target_cache:  # It appends nothing, and its queries are its target's last positions.
            starts = [start - n_rows for start, n_rows in zip(starts, rows, strict=True)]
        batch = [self._input(seq_id, starts[seq_id], n_rows, n_outputs or n_rows) for seq_id, n_rows in enumerate(rows)]
        self.latest = Batch(rows, starts[0], max(planned_length, starts[0] + max(rows)))
        self._planner.planned_length = planned_length
        self.reference.start_batch(batch, starts)

        n_output_rows = sum(each.n_logits for each in batch)
        buffers = self.builder.buffers
        logits = np.empty((min(n_output_rows, buffers.n_logit_rows), self.network.n_logits), np.float32)
        has_final_norm = self.plan.shard.holds("output_norm.weight")
        hidden = np.empty((n_output_rows, buffers.hidden_out.width), np.float32) if has_final_norm else None
        self.executor.forward(batch, logits, hidden)

    def _input(self, seq_id: int, start: int, n_rows: int, n_outputs: int) -> Input:
        network = self.network
        tokens = self.random.integers(network.n_vocab, size=n_rows).tolist()
        positions = np.arange(start, start + n_rows)
        if network.is_encoder:  # It has a table of positions.
            positions %= network.n_ctx_train
        else:  # RoPE's angles are largest at the end of the user's context.
            positions += self.full_plan.settings.n_ctx - self.plan.settings.n_ctx
        if isinstance(network, BlockDrafter):
            return Input(tokens, positions.tolist(), n_outputs, seq_id, is_two_way=True)
        target_hidden = [np.ones(network.target.residual_width, np.float32)] * n_rows if network.target else []
        spans = self._two_way_spans(n_rows)
        return Input(tokens, positions.tolist(), n_outputs, seq_id, spans=spans, target_hidden=target_hidden)

    def _two_way_spans(self, n_rows: int) -> list[EmbeddingSpan]:
        """Put a span in the middle of an input, if the model has layers that attend both ways in one.

        The kernels are the same with a span as without, so the rows on its two sides still check the causal mask.
        """
        network = self.network
        is_two_way = any(isinstance(state, AttentionState) and state.two_way_spans for state in network.states)
        if not is_two_way or network.target or n_rows < _MIN_ROWS_AROUND_SPAN:
            return []
        embeddings = self.random.standard_normal((n_rows // 2, network.span_width), np.float32)
        return [EmbeddingSpan(n_rows // 4, embeddings, is_two_way=True)]

    def lose_exact_ends(self) -> list[Launched]:
        """Drop sequence 0's FP16 pages, as a cached prefix may. Return what the next batch launches to refill them."""
        graph = CommandGraph(self.plan.facts)
        for state in self.plan.states + self.reference.states:
            if isinstance(state, PagedState) and isinstance(state.table, ExactEndsTable):
                state.make_readable(0)
                n_fp16_pages = state.table.n_fp16_pages
                state.table.resize(0, ())
                state.table.resize(n_fp16_pages, ())
                for pool in state.pools.values():
                    dequantize_pages(graph, pool, state.index, 1)
        return list(dict.fromkeys(launched_by(graph.steps)))
