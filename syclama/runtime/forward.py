"""The operations that an architecture's forward pass is written in."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from graphs.attention import Call, Plan, attend
from graphs.blend import blend, softcap
from graphs.cache import store
from graphs.gather import gather
from graphs.matmul import Matrix, embed, matmul
from graphs.recurrent import DeltaWeights, delta_rule
from graphs.rope import Rope, RopeTable, rope_table
from graphs.routing import Routes, combine, route
from graphs.rows import Rows
from graphs.rowwise import Pending, evaluate
from sycl_backend import DeviceFacts, Place, Recording, Scratch
from syclama.runtime.network import AttentionState
from syclama.runtime.weights import Projection

if TYPE_CHECKING:
    from syclama.runtime.layout import Layout


class Sizes(NamedTuple):
    """All of a batch that its recording depends on, beside the attention plans."""

    n_tokens: int
    n_wanted: int  # of those, that want logits
    n_sequences: int = 1


class Forward:
    """Records one pass over a batch."""

    def __init__(
        self, layout: "Layout", sizes: Sizes, plans: Mapping[AttentionState, Plan], facts: DeviceFacts | None = None
    ) -> None:
        self.recording = recording = Recording(facts or layout.facts)
        self._layout, self._sizes, self._plans = layout, sizes, plans
        self._part, self._links = layout.network.weights.part, layout.links
        self._tables: dict[tuple[Rope, bool], RopeTable] = {}
        self.blend, self.softcap = partial(blend, recording), partial(softcap, recording)
        self.route, self.combine = partial(route, recording), partial(combine, recording)

    def _input(self, index: int) -> Place:
        return self._layout.inputs.at(4 * index * self._sizes.n_tokens)

    def embed(self, matrix: Matrix, factor: float = 1.0) -> Rows:
        return embed(self.recording, matrix, self._input(0), self._sizes.n_tokens, factor)

    def _table(self, rope: Rope, wanted_only: bool) -> RopeTable:
        if (rope, wanted_only) not in self._tables:
            self._tables[rope, wanted_only] = (
                replace(whole := self._table(rope, False), rows=self.wanted(whole.rows))
                if wanted_only
                else rope_table(self.recording, rope, self._input(1), self._sizes.n_tokens)
            )
        return self._tables[rope, wanted_only]

    def wanted(self, rows: Rows, final: bool = False) -> Rows:
        """The rows of the tokens that want logits. The `final` ones are those that the output layer will read."""
        count = self._sizes.n_wanted
        out = self._layout.hidden.part(0, count) if final else Rows.scratch(count, rows.width)
        return gather(self.recording, rows, self._input(2), out)

    def matmul(
        self, x: Rows | Pending, projection: Projection, out: Rows | None = None, routes: Routes | None = None
    ) -> list[Rows]:
        products = matmul(self.recording, x, projection.matrix, out, routes=routes)
        return [
            product.columns(first, width)
            for product, widths in zip(products, projection.widths, strict=True)
            for first, width in zip(accumulate(widths, initial=0), widths, strict=False)
        ]

    def project(self, x: Rows | Pending, projection: Projection, onto: Rows | None = None) -> Rows:
        """The whole product, whatever part of it this rank has, added `onto` those rows if there are any."""
        accumulate = onto is not None and self.adds_base(projection.partial)
        (product,) = matmul(self.recording, x, projection.matrix, onto, accumulate)
        return self.summed(product) if projection.partial else product

    def adds_base(self, partial: bool) -> bool:
        """Of the ranks whose results will be summed, one adds what was there before."""
        return not partial or not self._part.rank

    def summed(self, rows: Rows) -> Rows:
        self._links.all_reduce(self.recording, rows)
        return rows

    def send(self, **named: Rows) -> None:
        """From a card to the CPU that helps it, or back."""
        for name, rows in named.items():
            self._links.send(self.recording, name, rows)

    def receive(self, name: str, width: int, count: int | None = None) -> Rows:
        return self._links.receive(self.recording, name, Rows.scratch(count or self._sizes.n_tokens, width))

    def host_experts(self, layer: int, x: Pending, scores: Rows) -> Rows:
        """Each token's sum over its experts, from the CPU."""
        evaluate(self.recording, x, normed := Rows.scratch(x.x.count, x.x.width))
        self.send(x=normed, scores=scores)
        self._links.visit_experts(self.recording, layer, normed.count)
        return self.receive("routed", normed.width, normed.count)

    def attention(self, layer: int, q: Rows, kv: tuple[Rows, Rows] | None, rope: Rope, sinks: Place | None) -> Rows:
        """Append K and V to the layer's cache, and attend to it. A layer that reads another's cache has no `kv`."""
        state = self._layout.network.states[layer]
        assert isinstance(state, AttentionState)
        borrows = state.source is not None
        pool = self._layout.pools[layer if state.source is None else state.source]
        plan, batch = self._plans[state], self._layout.batches[state.window, borrows]
        slots, table = batch.slots(plan.spec.n_sequences), self._table(rope, borrows)
        queries = store(self.recording, pool, q=q, kv=kv, slots=slots, table=table)
        out = Rows.scratch(q.count, state.n_heads * state.head_dim_v)
        lse = Scratch(("lse", state.n_heads), 4 * q.count * state.n_heads)
        if self._part.period == 1:
            attend(self.recording, plan, Call(pool, batch, queries, out, lse, sinks))
            return out
        out = replace(out, stride=out.width)
        attend(self.recording, plan, call := Call(pool, batch, queries, out, lse, sinks))
        self._links.join_attention(self.recording, plan.spec, call, self._part.size)
        return out

    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        pool, moves = self._layout.state_pools[layer], self._layout.moves
        return delta_rule(self.recording, pool, moves, self._sizes.n_sequences, weights, x, betas, alphas)
