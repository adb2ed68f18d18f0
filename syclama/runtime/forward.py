"""Recording a pass on one device: the layers that it runs, and what it exchanges with the other devices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from graphs.attention import AttentionCall, attend
from graphs.cache import quantize_pages, store
from graphs.cache.batch import max_filled_pages
from graphs.gather import gather
from graphs.matmul import Matrix, embed
from graphs.recurrent import DeltaWeights, delta_rule
from graphs.rope import Rope, RopeTable, rope_table
from graphs.rows import PaddedCount, Rows
from graphs.rowwise import LazyRows, evaluate
from sycl_backend import Buffer, CommandGraph, DeviceFacts, Place, Pointer, Scratch
from syclama.layers.network import AttentionState, Network
from syclama.layers.step import SharedExpert, Step
from syclama.runtime.attention import Plans
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import PagedState, RecurrentState, State
from syclama.runtime.transfers import Transfers
from syclama.weights import Projection

LOGIT_ROWS = 32  # computed at a time; a whole batch of logits would take hundreds of MiB


class PassSizes(NamedTuple):
    """All of a batch that its recording depends on, beside the attention plans. Fillers count."""

    n_rows: int
    n_wanted: int
    n_sequences: int = 1
    has_embeddings: bool = False
    quantizes_pages: bool = True


class Passes:
    """The memory through which batches come and go, and the recordings that use it."""

    def __init__(
        self, network: Network, states: Sequence[State], transfers: Transfers, settings: ContextSettings
    ) -> None:
        self.network, self.transfers, shard = network, transfers, network.weights.shard
        self.n_ctx, n_ubatch = settings.n_ctx, settings.n_ubatch
        self.state_of = {layer: state for state in states for layer in state.layers}
        # How many rows and wanted rows are real. Then for each row its token, its position, and itself if it is given
        # as an embedding or else -1. Then the rows that are wanted.
        self.inputs = Buffer(4 * (2 + 4 * n_ubatch))
        self.logit_rows = min(LOGIT_ROWS, n_ubatch) if shard.holds("output.weight") and network.n_logits else 0
        # Embeddings arrive here, and the last layer leaves the wanted rows here.
        self.hidden = Rows.persistent(n_ubatch if shard.runs_layer(0) or not shard.is_host else 0, network.n_embd)
        self.logits = Rows.persistent(self.logit_rows, network.n_logits)
        self.buffers = [self.inputs, self.hidden.place.buffer, self.logits.place.buffer]
        self.results = self.hidden  # where hidden states leave
        if network.target:
            self.results = self.carried = Rows.persistent(n_ubatch, network.target.n_embd)
            self.buffers.append(self.carried.place.buffer)

    def layers(self, facts: DeviceFacts, sizes: PassSizes, plans: Plans) -> CommandGraph:
        step, network, shard = _Forward(self, facts, sizes, plans), self.network, self.network.weights.shard
        if shard.runs_layer(0):
            x = network.first_layer_input(step, step.input_rows())
            side = network.per_layer_input(step, x)
        else:
            x, side = step.receive("x", network.n_embd), None
            side = step.receive("side", network.per_layer_input_width) if network.per_layer_input_width else None
        if network.uses_target_cache:
            x = step.wanted(x, final=True)
        for layer in filter(shard.runs_layer, network.layers):
            mixed = network.mix(step, layer, x)
            # Past the last layer that keeps anything, only the wanted rows matter.
            if layer == network.last_stateful_layer:
                x, mixed, side = step.wanted(x, final=True), step.wanted(mixed), side and step.wanted(side)
                if not x.count:
                    break
            network.finish(step, layer, x, mixed, side)
        if shard.is_host:
            step.send(x=x, **({"side": side} if side else {}))
        return step.graph

    def experts(self, facts: DeviceFacts, layer: int, n_rows: int) -> CommandGraph:
        """The work of a layer's experts, if it has any, for the card that runs the rest of the layer."""
        step = _Forward(self, facts, PassSizes(n_rows, 0), {})
        if experts := self.network.experts.get(layer):
            x, scores = step.receive("x", experts.width, n_rows), step.receive("scores", experts.n_experts, n_rows)
            experts(step, x, scores, out := Rows.scratch(n_rows, experts.width), False, None)
            step.send(routed=out)
        return step.graph

    def output(self, facts: DeviceFacts, first: int, count: int) -> CommandGraph:
        step = _Forward(self, facts, PassSizes(count, count), {})
        self.network.logits(step, self.hidden.part(first, count), self.logits.part(0, count))
        return step.graph

    def hidden_states(self, facts: DeviceFacts, count: int) -> CommandGraph:
        """In place, and so after the logits."""
        step = _Forward(self, facts, PassSizes(count, count), {})
        self.network.hidden_state(step, self.hidden.part(0, count), self.results.part(0, count))
        return step.graph


class _Forward(Step):
    def __init__(self, passes: Passes, facts: DeviceFacts, sizes: PassSizes, plans: Plans) -> None:
        super().__init__(CommandGraph(facts))
        self._passes, self._sizes, self._plans = passes, sizes, plans
        self._network, self._shard, self._transfers = passes.network, passes.network.weights.shard, passes.transfers
        self._n_rows = PaddedCount(sizes.n_rows, passes.inputs.at(0))
        self._n_wanted = PaddedCount(sizes.n_wanted, passes.inputs.at(4))
        self._tables: dict[tuple[Rope, bool], RopeTable] = {}

    def _input(self, index: int) -> Pointer:
        return self._passes.inputs.at(4 * (2 + index * self._n_rows))

    def get_rows(self, table: Matrix, factor: float = 1.0, by_position: bool = False) -> Rows:
        return embed(self.graph, table, self._input(int(by_position)), self._n_rows, factor)

    def target_hidden_states(self) -> Rows:
        return self._passes.carried.part(0, self._n_rows)

    def input_rows(self) -> Rows:
        x = self.get_rows(self._network.embeddings, self._network.embedding_factor)
        return gather(self.graph, self._passes.hidden, self._input(2), x) if self._sizes.has_embeddings else x

    def wanted(self, rows: Rows, final: bool = False) -> Rows:
        """The `final` ones are those that the output layer will read."""
        out = self._passes.hidden.part(0, self._n_wanted) if final else Rows.scratch(self._n_wanted, rows.width)
        return gather(self.graph, rows, self._input(3), out)

    def send(self, **named: Rows) -> None:
        """From a card to the CPU that helps it, or back."""
        for name, rows in named.items():
            self._transfers.send(self.graph, name, rows)

    def receive(self, name: str, width: int, count: int | None = None) -> Rows:
        return self._transfers.receive(self.graph, name, Rows.scratch(count or self._n_rows, width))

    def _adds_base(self, projection: Projection, onto: Rows | None) -> bool:
        """Of the ranks whose results will be summed, one adds what was there before."""
        return onto is not None and not (projection.partial and self._shard.rank)

    def _summed(self, projection: Projection, rows: Rows) -> Rows:
        if projection.partial:
            self._transfers.all_reduce(self.graph, rows)
        return rows

    def project(self, x: Rows | LazyRows, projection: Projection, onto: Rows | None = None) -> Rows:
        (product,) = self._multiply(x, projection, onto, self._adds_base(projection, onto))
        return self._summed(projection, product)

    def moe(self, layer: int, x: LazyRows, scores: Rows, onto: Rows | None, shared: SharedExpert) -> Rows:
        experts, (count, width) = self._network.experts[layer], (x.x.count, x.x.width)
        out = onto or Rows.scratch(count, width)
        if not self._shard.offloads_experts(layer):
            experts(self, x, scores, out, self._adds_base(experts.down, onto), shared)
            return self._summed(experts.down, out)
        evaluate(self.graph, x, normed := Rows.scratch(count, width))
        self.send(x=normed, scores=scores)
        self._transfers.visit_experts(self.graph, layer, int(count))
        self.combine(None, self.receive("routed", width, count), out, onto is not None, shared)
        return out

    def _table(self, rope: Rope, wanted_only: bool) -> RopeTable:
        if (rope, wanted_only) not in self._tables:
            self._tables[rope, wanted_only] = (
                replace(whole := self._table(rope, False), rows=self.wanted(whole.rows))
                if wanted_only
                else rope_table(self.graph, rope.for_context(self._passes.n_ctx), self._input(1), self._n_rows)
            )
        return self._tables[rope, wanted_only]

    def attention(
        self, layer: int, q: Rows, kv: tuple[Rows, Rows] | None, rope: Rope | None, sinks: Place | None
    ) -> Rows:
        declared, state = (
            cast(AttentionState, self._network.states[layer]),
            cast(PagedState, self._passes.state_of[layer]),
        )
        pool, index, plan = state.pools[layer], state.indexes[kv is None], self._plans[declared]
        slots, fp16_slots = index.slots(plan.spec.n_sequences), index.fp16_slots(plan.spec.n_sequences)
        table = self._table(rope, kv is None) if rope else None
        queries = store(self.graph, pool, q=q, kv=kv, slots=slots, fp16_slots=fp16_slots, table=table)
        if kv and pool.shape.layout.centred and self._sizes.quantizes_pages:
            quantize_pages(self.graph, pool, index, max_filled_pages(plan.spec.n_rows, plan.spec.n_sequences))
        out = Rows.scratch(q.count, declared.n_heads * declared.head_dim_v)
        if self._network.target and not self._sizes.n_wanted:  # a draft head that only fills its cache
            return out
        out = replace(out, stride=out.width) if self._shard.period > 1 else out
        lse = Scratch(("lse", declared.n_heads), 4 * q.count * declared.n_heads)
        attend(self.graph, plan, call := AttentionCall(pool, index, queries, out, lse, sinks))
        if self._shard.period > 1:
            self._transfers.join_attention(self.graph, plan.spec, call, self._shard.size)
        return out

    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        state = cast(RecurrentState, self._passes.state_of[layer])
        moves, state.weights[layer] = (state.moves, self._sizes.n_sequences), weights
        return delta_rule(self.graph, state.pools[layer], *moves, weights, x, betas, alphas)
