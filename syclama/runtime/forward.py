"""`ForwardStep` turns the operations that a model's layers name on a `Step` into the kernels of a command graph.

A batch's "output rows" are those that need logits or a hidden state. When part of a model is offloaded, the "host" is
the CPU that runs it, and the "card" is the device that runs the rest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from graphs.attention import AttentionCall, attend
from graphs.cache import quantize_pages, store
from graphs.cache.batch import max_filled_pages
from graphs.cache.block_pool import store_block_keys
from graphs.fetched_rows import fetch_rows
from graphs.gather import gather
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix, embed
from graphs.moe import Routes, SharedExpert
from graphs.recurrent import DeltaWeights, delta_rule
from graphs.recurrent.ngram import BatchTokens, convolve_ngrams, hash_ngrams
from graphs.rope import Rope, RopeTable, rope_table
from graphs.rows import ROW_STEP, PaddedCount, Rows
from graphs.rowwise import LazyRows, RowFunction, evaluate
from sycl_backend import CommandGraph, DeviceFacts, Place, Pointer, Scratch, round_up
from syclama.layers.network import AttentionState, Network
from syclama.layers.step import FeedForwardBlock, IndexerInputs, NgramWeights, Step
from syclama.runtime.attention import Plans
from syclama.runtime.batch_buffers import BatchBuffers, InputList
from syclama.runtime.expert_cache.cache import ExpertCache
from syclama.runtime.host_jobs import ExpertsJob, FeedForwardJob, HostJob, LookUpJob, MatmulJob
from syclama.runtime.int8_rule import Int8Rule
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import IndexedState, LayerState, PagedState, RecurrentState
from syclama.runtime.streaming.buffers import StreamingBuffers
from syclama.runtime.streaming.crossing import can_stream
from syclama.runtime.streaming.host_mixers import MixerJob, NgramConvolutionJob, NgramLookUpJob
from syclama.runtime.transfers import Transfers
from syclama.weights import Projection


class GraphSizes(NamedTuple):
    """All that a batch's graph depends on, other than its attention plans. The counts include padding."""

    n_rows: int
    n_outputs: int
    n_sequences: int = 1
    has_embeddings: bool = False  # Some rows are given as embeddings, and not looked up by token.
    quantizes_pages: bool = True  # The batch fills a page of a cache that quantizes whole pages, such as kv4.
    is_sample: bool = False  # The graph is only to be measured, so it leaves out whatever repeats. It cannot run.
    is_streamed: bool = False  # The cards multiply the weights in host memory too. See streaming/.


class ForwardContext:
    """What all graphs of one context on one device share: its network, its states and its buffers."""

    def __init__(
        self, network: Network, states: Sequence[LayerState], transfers: Transfers, settings: ContextSettings
    ) -> None:
        self.network = network
        self.transfers = transfers
        self.n_ctx = settings.n_ctx
        self.state_of_layer = {layer: state for state in states for layer in state.layers}
        self.buffers = BatchBuffers(network, settings)
        self.int8_rule = Int8Rule(network, settings)
        self.expert_cache: ExpertCache | None = None  # Without one, the CPU runs all offloaded experts.
        self.streaming: StreamingBuffers | None = None
        if network.streamed and can_stream(network.streamed, settings.n_ubatch):
            self.streaming = StreamingBuffers(network.streamed, network.weights.facts.hardware)


class ForwardStep(Step):
    """Implements the operations that depend on the batch, the cache, or how the model is divided among devices."""

    def __init__(self, context: ForwardContext, facts: DeviceFacts, sizes: GraphSizes, plans: Plans) -> None:
        super().__init__(CommandGraph(facts))
        self._context = context
        self._buffers = context.buffers
        self._network = context.network
        self._shard = context.network.weights.shard
        self._transfers = context.transfers
        self._sizes = sizes
        self._plans = plans
        self._n_rows = PaddedCount(sizes.n_rows, context.buffers.real_row_count)
        self._n_outputs = PaddedCount(sizes.n_outputs, context.buffers.real_output_count)
        # Layers with the same RoPE share its table of angles.
        self._rope_tables: dict[Rope, RopeTable] = {}
        self._output_rope_tables: dict[Rope, RopeTable] = {}

    @property
    def _only_fills_cache(self) -> bool:
        """A draft head's batch without outputs has no use for the result of attention."""
        return self._network.target is not None and not self._sizes.n_outputs

    def _int8_for(self, matrix: Matrix) -> Int8Prefill:
        return self._context.int8_rule.for_matrix(matrix)

    def _starts_of_parts(self, n_rows: int, part_size: int) -> Sequence[int]:
        starts = super()._starts_of_parts(n_rows, part_size)
        # The parts between the first and the last are all alike.
        return sorted({*starts[:2], starts[-1]}) if self._sizes.is_sample else starts

    def _input_list(self, which: InputList) -> Pointer:
        return self._buffers.input_list(which, self._sizes.n_rows)

    def get_rows(self, table: Matrix, factor: float = 1.0, by_position: bool = False) -> Rows:
        indices = self._input_list(InputList.POSITIONS if by_position else InputList.TOKENS)
        number = self.offloaded_table_number(table)
        if number is None:
            return embed(self.graph, table, indices, self._n_rows, factor)
        rows = Rows.scratch(self._n_rows, table.columns)
        self._transfers.round_trip(self.graph, LookUpJob(number, 1, table.columns, factor), indices, rows)
        return rows

    def offloaded_table_number(self, table: Matrix) -> int | None:
        """Return the index of an embedding table that is in host memory. A draft head may use its target's."""
        for network in (self._network, self._network.target):
            if network and table in network.weights.tables and network.weights.is_offloaded(table):
                return network.weights.tables.index(table)
        return None

    def target_hidden_states(self) -> Rows:
        return self._buffers.target_hidden.part(0, self._n_rows)

    def input_embeddings(self) -> Rows:
        """Look up each token's embedding, and replace those that the batch gives."""
        x = self.get_rows(self._network.embeddings, self._network.embedding_factor)
        if not self._sizes.has_embeddings:
            return x
        return gather(self.graph, self._buffers.embeddings, self._input_list(InputList.EMBEDDING_ROWS), x)

    def output_rows(self, rows: Rows, is_residual: bool = False) -> Rows:
        """Gather the output rows. Those of the residual stream go where the output layer will read them."""
        if is_residual:
            out = self._buffers.hidden.part(0, self._n_outputs)
        else:
            out = Rows.scratch(self._n_outputs, rows.width)
        return gather(self.graph, rows, self._input_list(InputList.OUTPUT_ROWS), out)

    def send(self, name: str, rows: Rows) -> None:
        """Send rows to another device of this process."""
        self._transfers.send(self.graph, name, rows)

    def receive(self, name: str, width: int) -> Rows:
        return self._transfers.receive(self.graph, name, Rows.scratch(self._n_rows, width))

    def needs_host(self, projection: Projection, n_rows: int) -> bool:
        """Say whether the CPU multiplies a batch of `n_rows` by a projection for this card."""
        streaming = self._context.streaming
        is_streamed = self._sizes.is_streamed and streaming is not None and projection.matrix in streaming.matrices
        return projection.is_offloaded and not is_streamed

    def mixes_on_host(self, layer: int) -> bool:
        """Say whether this card runs a layer whose cache is the CPU's, as it does in a streamed batch."""
        return self._sizes.is_streamed and not self._shard.is_host and layer < self._shard.offload.n_layers

    def _mix_on_host(self, layer: int, *inputs: Rows, kind: type[MixerJob] = MixerJob) -> Rows:
        job = kind.of(self._network, layer)
        count = inputs[0].count
        sent = Scratch("for the host's mixer", job.sent_bytes(count)).at(0)
        for rows, sent_rows in zip(inputs, job.inputs(sent, count), strict=False):  # A latent V is not sent.
            self.copy(rows, out=sent_rows)
        mixed = Rows.scratch(count, job.out_width)
        self._transfers.round_trip(self.graph, job, sent, mixed)
        return mixed

    def on_host(self, job: HostJob, x: LazyRows, out: Rows | None = None, onto: Rows | None = None) -> Rows:
        """Have the CPU run a job on `x`. Its results go to `out` or to new rows, or are added to `onto`."""
        count = x.x.count
        is_dense = out and out.stride == round_up(job.out_width, ROW_STEP)
        results = out if out and is_dense else Rows.scratch(count, job.out_width)
        if not count:
            return onto or out or results
        sent = x.x
        if x.function != RowFunction.IDENTITY or sent.stride != sent.width or sent.width % ROW_STEP:
            sent = Rows.scratch(count, x.x.width)
            evaluate(self.graph, x, sent)
        self._transfers.round_trip(self.graph, job, sent.place, results)
        if onto:
            return self.add(results.columns(0, onto.width), onto)
        if out and not is_dense:
            return self.copy(results.columns(0, out.width), out=out)
        return results

    def _multiply(
        self, x: Rows | LazyRows, projection: Projection, out: Rows | None, add: bool, routes: Routes | None = None
    ) -> list[Rows]:
        lazy = x if isinstance(x, LazyRows) else LazyRows(x)
        if not self.needs_host(projection, lazy.x.count):
            return super()._multiply(x, projection, out, add, routes)
        job = MatmulJob.of(projection)
        results = self.on_host(job, lazy, onto=out) if add else self.on_host(job, lazy, out=out)
        matrix = projection.matrix
        return [
            results.columns(first_row // job.n_heads, n_rows // job.n_heads)
            for first_row, (_, n_rows) in zip(matrix.first_rows, matrix.tensors, strict=True)
        ]

    def feed_forward(self, block: FeedForwardBlock, x: LazyRows, onto: Rows | None) -> Rows:
        if not all(self.needs_host(projection, x.x.count) for projection in block.projections):
            return block.compute(self, x, onto)
        return self.on_host(FeedForwardJob(block.number, x.x.width, x.x.width), x, onto=onto)

    def _adds_residual(self, projection: Projection, onto: Rows | None) -> bool:
        """Say whether this rank adds its product to `onto`. Of ranks whose products are summed, only rank 0 does."""
        return onto is not None and not (projection.partial and self._shard.rank)

    def _sum_over_ranks(self, projection: Projection, rows: Rows) -> Rows:
        if projection.partial:
            self._transfers.all_reduce(self.graph, rows)
        return rows

    def project(self, x: Rows | LazyRows, projection: Projection, onto: Rows | None = None) -> Rows:
        (product,) = self._multiply(x, projection, onto, self._adds_residual(projection, onto))
        return self._sum_over_ranks(projection, product)

    def moe(self, layer: int, x: LazyRows, scores: Rows, onto: Rows | None, shared: SharedExpert | None) -> Rows:
        experts = self._network.experts[layer]
        count = x.x.count
        width = x.x.width
        out = onto or Rows.scratch(count, width)
        if not self.needs_host(experts.down, count):
            experts(self, x, scores, out, self._adds_residual(experts.down, onto), shared)
            return self._sum_over_ranks(experts.down, out)
        cache = self._context.expert_cache
        if cache and cache.serves(layer, count):
            cache.record(self, layer, x, scores, out, onto is not None, shared)
            return out
        # The host runs the routed experts, and the card adds the shared one.
        job = ExpertsJob.of(self._network, layer)
        sent = Scratch("for the host's experts", job.sent_bytes(count)).at(0)
        sent_x, sent_scores = job.inputs(sent, count)
        evaluate(self.graph, x, sent_x)
        self.copy(scores, out=sent_scores)
        routed = Rows.scratch(count, width)
        if count:
            self._transfers.round_trip(self.graph, job, sent, routed)
        self.combine(routed, out, onto is not None, shared)
        return out

    def _rope_table(self, rope: Rope) -> RopeTable:
        if rope not in self._rope_tables:
            positions = self._input_list(InputList.POSITIONS)
            scaled_rope = rope.for_context(self._context.n_ctx)
            grid_offsets = self._buffers.span_inputs.grid_offsets if self._sizes.has_embeddings else None
            self._rope_tables[rope] = rope_table(self.graph, scaled_rope, positions, self._n_rows, grid_offsets)
        return self._rope_tables[rope]

    def _output_rope_table(self, rope: Rope) -> RopeTable:
        if rope not in self._output_rope_tables:
            table = self._rope_table(rope)
            self._output_rope_tables[rope] = replace(table, rows=self.output_rows(table.rows))
        return self._output_rope_tables[rope]

    def attention(
        self,
        layer: int,
        q: Rows,
        kv: tuple[Rows, Rows] | None,
        rope: Rope | None,
        sinks: Place | None,
        blocks: Rows | None = None,
    ) -> Rows:
        """`blocks` is a table from `choose_blocks`, which the sparse path needs."""
        if kv and self.mixes_on_host(layer):
            return self._mix_on_host(layer, q, *kv)
        declared = cast(AttentionState, self._network.states[layer])
        state = cast(PagedState, self._context.state_of_layer[layer])
        pool = state.pools[layer]
        plan = self._plans[declared]
        n_sequences = plan.spec.n_sequences
        if kv:
            index = state.index
            table = self._rope_table(rope) if rope else None
        else:  # A layer that reads another's cache has only the output rows.
            assert state.output_index
            index = state.output_index
            table = self._output_rope_table(rope) if rope else None

        slots = index.slots(n_sequences)
        fp16_slots = index.fp16_slots(n_sequences)
        queries = store(self.graph, pool, q=q, kv=kv, slots=slots, fp16_slots=fp16_slots, table=table)
        # The centred types (kv4, kv3, kv2) subtract a page's mean, so a page is quantized only once it is full.
        if kv and pool.shape.layout.centred and self._sizes.quantizes_pages:
            quantize_pages(self.graph, pool, index, max_filled_pages(plan.spec.n_rows, n_sequences))

        out = Rows.scratch(q.count, declared.n_heads * declared.head_dim_v)
        if self._only_fills_cache:
            return out
        splits_context = self._shard.period > 1
        if splits_context:  # The ranks exchange their results, which must be contiguous for that.
            out = replace(out, stride=out.width)
        log_sum_exp = Scratch(("lse", declared.n_heads), 4 * q.count * declared.n_heads)
        call = AttentionCall(pool, index, queries, out, log_sum_exp, sinks, blocks=blocks.place if blocks else None)
        attend(self.graph, plan, call)
        if splits_context:
            self._transfers.merge_attention(self.graph, plan.spec, call, self._shard.size)
        return out

    def indexed_attention(self, layer: int, q: Rows, kv: tuple[Rows, Rows], rope: Rope, indexer: IndexerInputs) -> Rows:
        if self.mixes_on_host(layer):
            return self._mix_on_host(layer, q, *kv, indexer.q, indexer.k)
        declared = cast(AttentionState, self._network.states[layer])
        assert declared.indexer
        selects = self._plans[declared].spec.n_blocks and not self._only_fills_cache
        tables = self.choose_blocks(layer, indexer, rope, (declared.indexer.n_blocks,) if selects else ())
        return self.attention(layer, q, kv, rope, None, *tables)

    def choose_blocks(self, layer: int, indexer: IndexerInputs, rope: Rope, counts: tuple[int, ...]) -> list[Rows]:
        """Store the indexer's keys. For each of `counts`, return the int32 table of each query's best so many blocks.

        A dense batch needs no table and a sparse batch one. The first-run check asks for several.
        """
        state = cast(IndexedState, self._context.state_of_layer[layer])
        n_sequences = self._plans[cast(AttentionState, self._network.states[layer])].spec.n_sequences
        queries = store_block_keys(
            self.graph,
            state.block_pools[layer],
            k=indexer.k,
            k_norm=indexer.norms.k,
            q=indexer.q if counts else None,
            q_norm=indexer.norms.q,
            table=self._rope_table(rope),
            block_rows=state.block_rows,
            slots=state.index.slots(n_sequences),
        )
        if not queries:
            return []
        # The scan is recorded for a full context, so that one graph serves every length.
        n_ctx = self._context.n_ctx
        return [state.select(self.graph, layer, queries, n_sequences, n_ctx, n_blocks) for n_blocks in counts]

    def ngram_embeddings(self, layer: int, ngrams: NgramWeights) -> Rows:
        tokens = self._input_list(InputList.TOKENS)
        out = Rows.scratch(self._n_rows, ngrams.width)
        if self.mixes_on_host(layer):
            self._transfers.round_trip(self.graph, NgramLookUpJob.of(self._network, layer), tokens, out)
            return out
        state = cast(RecurrentState, self._context.state_of_layer[layer])
        batch = BatchTokens(tokens, self._input_list(InputList.EMBEDDING_ROWS))
        pool = state.ngram_pools[layer]
        indices = hash_ngrams(self.graph, pool, state.updates, self._sizes.n_sequences, batch, out.count)
        table = ngrams.table
        return fetch_rows(self.graph, table.fetch, table.format, indices, out, table.row_length, table.scale)

    def ngram_convolution(self, layer: int, ngrams: NgramWeights, x: Rows) -> Rows:
        if self.mixes_on_host(layer):
            return self._mix_on_host(layer, x, kind=NgramConvolutionJob)
        state = cast(RecurrentState, self._context.state_of_layer[layer])
        pool = state.ngram_pools[layer]
        return convolve_ngrams(self.graph, pool, state.updates, self._sizes.n_sequences, ngrams.taps, x)

    def store_kv(self, layer: int, kv: tuple[Rows, Rows], rope: Rope | None) -> None:
        state = cast(PagedState, self._context.state_of_layer[layer])
        pool = state.pools[layer]
        index = state.index
        n_sequences = self._sizes.n_sequences
        table = self._rope_table(rope) if rope else None
        slots = index.slots(n_sequences)
        store(self.graph, pool, kv=kv, slots=slots, fp16_slots=index.fp16_slots(n_sequences), table=table)
        if pool.shape.layout.centred and self._sizes.quantizes_pages:
            quantize_pages(self.graph, pool, index, max_filled_pages(self._sizes.n_rows, n_sequences))

    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        if self.mixes_on_host(layer):
            return self._mix_on_host(layer, x, betas, alphas)
        state = cast(RecurrentState, self._context.state_of_layer[layer])
        state.weights[layer] = weights  # Undoing a rejected draft needs them again.
        pool = state.pools[layer]
        return delta_rule(self.graph, pool, state.updates, self._sizes.n_sequences, weights, x, betas, alphas)
