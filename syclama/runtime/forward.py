"""The operations that an architecture's forward pass is written in."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from graphs.attention import Call, Plan, attend
from graphs.cache import store
from graphs.gather import gather
from graphs.matmul import Matrix, embed, matmul
from graphs.rope import Rope, RopeTable, rope_table
from graphs.rows import Rows
from graphs.rowwise import Pending
from sycl_backend import Place, Recording, Scratch
from syclama.runtime.network import AttentionState

if TYPE_CHECKING:
    from syclama.runtime.layout import Layout


class Forward:
    """Records one pass over a batch of `n_tokens`, of which `n_wanted` want logits."""

    def __init__(self, layout: "Layout", n_tokens: int, n_wanted: int, plans: Mapping[AttentionState, Plan]) -> None:
        self.recording = Recording(layout.facts)
        self._layout, self._n_tokens, self._n_wanted, self._plans = layout, n_tokens, n_wanted, plans

    def _input(self, index: int) -> Place:
        return self._layout.inputs.at(4 * index * self._n_tokens)

    def embed(self, matrix: Matrix) -> Rows:
        return embed(self.recording, matrix, self._input(0), self._n_tokens)

    def rope(self, rope: Rope) -> RopeTable:
        return rope_table(self.recording, rope, self._input(1), self._n_tokens)

    def wanted(self, rows: Rows, final: bool = False) -> Rows:
        """The rows of the tokens that want logits. The `final` ones are those that the output layer will read."""
        out = self._layout.hidden.part(0, self._n_wanted) if final else Rows.scratch(self._n_wanted, rows.width)
        return gather(self.recording, rows, self._input(2), out)

    def matmul(self, x: Rows | Pending, matrix: Matrix, out: Rows | None = None) -> list[Rows]:
        return matmul(self.recording, x, matrix, out)

    def add_matmul(self, onto: Rows, x: Rows | Pending, matrix: Matrix) -> None:
        matmul(self.recording, x, matrix, onto, accumulate=True)

    def attention(
        self, layer: int, q: Rows, k: Rows, v: Rows, rope: RopeTable | None, sinks: Place | None = None
    ) -> Rows:
        """Append `k` and `v` to the layer's cache, and attend to it."""
        state, pool = self._layout.network.states[layer], self._layout.pools[layer]
        plan, batch = self._plans[state], self._layout.batches[state.window]
        queries = store(self.recording, pool, q=q, kv=(k, v), slots=batch.slots(plan.spec.n_sequences), table=rope)
        out = Rows.scratch(q.count, state.n_heads * state.head_dim_v)
        lse = Scratch(("lse", state.n_heads), 4 * q.count * state.n_heads)
        attend(self.recording, plan, Call(pool, batch, queries, out, lse, sinks))
        return out
