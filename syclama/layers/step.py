"""The operations that layers and architectures are written in.

Activations are `Rows`, an f32 matrix of shape [tokens, width]. `LazyRows` are rows with a norm or an activation
function still to be applied, which a matmul fuses into its input.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from graphs.block_convolution import convolve_block
from graphs.experts import ExpertMatrices, fused_experts
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix, matmul
from graphs.matmul.multiply import result_rows
from graphs.moe import Router, Routes, SharedExpert, combine, route, route_to_all
from graphs.norm import Gating, Norm, RowSlices, norm_gate_add
from graphs.recurrent import DeltaWeights
from graphs.recurrent.ngram import NgramShape
from graphs.rope import Rope
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction, gated
from graphs.softcap import softcap
from graphs.stream_gate import stream_gate
from graphs.streams import add_to_streams, mix_streams
from sycl_backend import CommandGraph, Place
from syclama.weights import Projection
from syclama.weights.file_table import FileTable


class ExpertWeights(NamedTuple):
    """What the routed experts of one MoE layer compute: down(activation(gate(x)) * up(x)) for those of `router`."""

    router: Router
    gate_up: Projection
    activation: RowFunction
    down: Projection


class IndexerNorms(NamedTuple):
    """The norms of an indexer: of each head of a query, and of a block's mean key."""

    q: Norm
    k: Norm


class IndexerInputs(NamedTuple):
    """An indexer's projections, before their norms and RoPE."""

    q: Rows  # This is [tokens, n_heads * head_dim].
    k: Rows  # This is [tokens, head_dim].
    norms: IndexerNorms


class NgramWeights(NamedTuple):
    """A layer's n-gram embeddings: their hash, their table, and the convolution's f32 weights, [taps][channels]."""

    shape: NgramShape
    table: FileTable
    taps: Place

    @property
    def width(self) -> int:
        """The number of values that a token looks up."""
        return self.shape.n_heads * self.table.row_length


class Experts(Protocol):
    """The routed experts of one MoE layer. The runtime may run them on the CPU while a GPU runs the rest."""

    n_experts: int
    width: int  # This is the width of their input and output.
    gate_up: Projection
    down: Projection
    weights: ExpertWeights

    def __call__(
        self, step: "Step", x: LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        """Write each token's weighted sum over its top experts to `out`, or add it to `out` if `add` is set."""


class FeedForwardBlock(Protocol):
    """A dense feed-forward network or a mixture of experts. The CPU runs all of it at once if it has all weights."""

    number: int  # This is its index in `Network.feed_forwards`.

    @property
    def projections(self) -> list[Projection]: ...

    def compute(self, step: "Step", x: LazyRows, onto: Rows | None) -> Rows:
        """Return the output, [tokens, n_embd]. If `onto` is given, the output is added to it in place."""


class Step(ABC):
    """One forward pass while it is being recorded. Each method appends kernel launches, and runs nothing.

    The abstract methods need the batch, the KV cache or other devices, so `syclama/runtime/forward.py` provides them.
    """

    def __init__(self, graph: CommandGraph) -> None:
        self.graph = graph

    def matmul(
        self, x: Rows | LazyRows, projection: Projection, out: Rows | None = None, routes: Routes | None = None
    ) -> list[Rows]:
        """Multiply `x` by a projection, and return one result for each output that it declares, such as Q, K and V.

        With `routes`, the projection holds a matrix for each expert, and each token meets those that it was routed to.
        """
        products = self._multiply(x, projection, out, add=False, routes=routes)
        results = []
        for product, widths in zip(products, projection.widths, strict=True):
            results += product.split_columns(*widths)
        return results

    def _multiply(
        self, x: Rows | LazyRows, projection: Projection, out: Rows | None, add: bool, routes: Routes | None = None
    ) -> list[Rows]:
        """Compute W x, plus B (A x) if there is a LoRA adapter. Return one product for each of the matrix's tensors."""
        int8 = self._int8_for(projection.matrix)
        if not projection.adapter:
            return matmul(self.graph, x, projection.matrix, out, add, routes, int8=int8)
        lora_a, lora_b = projection.adapter
        # A x comes first, because `out` may be the same memory as `x`.
        (low_rank,) = matmul(self.graph, x, lora_a, routes=routes)
        out = out or result_rows(low_rank.count, lora_b, routes)
        matmul(self.graph, x, projection.matrix, out, add, routes, int8=int8)
        return matmul(self.graph, low_rank, lora_b, out, True, routes)

    def _int8_for(self, matrix: Matrix) -> Int8Prefill:
        """Say whether prefill may multiply by `matrix` in 8-bit integers. The runtime overrides this."""
        return Int8Prefill.OFF

    def norm(
        self,
        x: Rows,
        norm: Norm,
        *,
        head_dim: int | None = None,
        residual: Rows | None = None,
        scale: float = 1.0,
        out: Rows | None = None,
    ) -> Rows:
        """Compute (residual + norm(x)) * scale. With `head_dim`, each head of a row is normalized separately.

        `out` may be `x` or `residual`.
        """
        return norm_gate_add(self.graph, RowSlices.of(x, head_dim), norm, base=residual, factor=scale, out=out)

    def gate(self, x: RowSlices, function: Gating, gates: RowSlices, norm: Norm | None = None) -> Rows:
        """Replace `x` with norm(x) * function(gates), slice by slice, and return it."""
        return norm_gate_add(self.graph, x, norm, gate=(function, gates), out=x.rows)

    def copy(self, x: Rows | RowSlices, norm: Norm | None = None, out: Rows | None = None) -> Rows:
        """Copy rows, or pack slices of them side by side. With `norm`, each row or slice is normalized on the way."""
        return norm_gate_add(self.graph, x, norm, out=out)

    def add(self, x: Rows, onto: Rows) -> Rows:
        """Add `x` to `onto` in place, and return `onto`."""
        return norm_gate_add(self.graph, x, base=onto, out=onto)

    def mix_streams(self, x: Rows, n_streams: int, gates: Rows | None = None, out: Rows | None = None) -> Rows:
        """Return the sum of x * sigmoid(gates) over a residual's streams, or their mean if there are no gates."""
        return mix_streams(self.graph, x, n_streams, gates, out)

    def add_to_streams(self, x: Rows, update: Rows, gates: Rows, norm: Norm | None = None) -> list[Rows]:
        """Add update * 2 * sigmoid(gate) to each stream of `x`. Return `x`, and with a `norm`, norm(x) / n_streams."""
        result = add_to_streams(self.graph, x, update, gates, norm)
        return [x, result] if norm else [x]

    def stream_gate(self, keys: Rows, streams: Rows, value: Rows, key_norm: Norm, stream_norm: Norm) -> Rows:
        """Replace each residual stream's key with `value`, weighted by how well the two match. Return `keys`."""
        return stream_gate(self.graph, keys, streams, value, key_norm, stream_norm)

    def scale(self, x: Rows, factor: float) -> Rows:
        """Multiply `x` by `factor` in place, and return it."""
        return norm_gate_add(self.graph, x, factor=factor, out=x)

    def convolve_block(self, x: Rows, base: Place, dynamic: Rows, n_taps: int, block_size: int) -> Rows:
        """Convolve each block of rows with the weights `base`, to which each row adds its own from `dynamic`."""
        return convolve_block(self.graph, x, base, dynamic, n_taps, block_size)

    def softcap(self, x: Rows, cap: float) -> None:
        """Replace `x` with cap * tanh(x / cap)."""
        softcap(self.graph, x, cap)

    def routed_experts(
        self, weights: ExpertWeights, x: LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        """Route the tokens by their `scores`, [tokens, experts], and write or `add` their experts' sums to `out`."""
        router, gate_up, activation, down = weights
        matrices = ExpertMatrices(gate_up.matrix, activation, down.matrix)
        has_adapter = gate_up.adapter or down.adapter
        case = None if has_adapter else matrices.fused_case(self.graph.facts, scores.width, router.n_used)
        if case is None or scores.count <= case.max_unfused_tokens:
            self._unfused_experts(weights, x, scores, out, add, shared)
            return
        self.graph.tunable_ops[case] = None
        if self.graph.facts.allows(case.variant):
            fused_experts(self.graph, x, matrices, route(self.graph, scores, router), out, add, shared)
            return
        # The fused kernels failed their check. In small parts, the batch needs little memory without them.
        for first in self._starts_of_parts(scores.count, case.max_unfused_tokens):
            part = (first, min(case.max_unfused_tokens, scores.count - first))
            shared_part = shared and shared.part(*part)
            self._unfused_experts(weights, x.part(*part), scores.part(*part), out.part(*part), add, shared_part)

    def _starts_of_parts(self, n_rows: int, part_size: int) -> Sequence[int]:
        return range(0, n_rows, part_size)

    def _unfused_experts(
        self, weights: ExpertWeights, x: LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        self.chosen_experts(weights, x, route(self.graph, scores, weights.router), out, add, shared)

    def chosen_experts(
        self, weights: ExpertWeights, x: LazyRows, routes: Routes, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        """Do as `routed_experts` does, for tokens that have been routed already."""
        hidden = gated(weights.activation, *self.matmul(x, weights.gate_up, routes=routes))
        (results,) = self.matmul(hidden, weights.down, routes=routes)
        combine(self.graph, routes, results, out, add, shared)

    def combine(self, sums: Rows, out: Rows, add: bool, shared: SharedExpert | None) -> None:
        """Write or `add` to `out` the routed experts' `sums`, which another device computed, and the shared expert."""
        combine(self.graph, None, sums, out, add, shared)

    def route_to_all(self, n_tokens: int, n_matrices: int) -> Routes:
        """Route row i of each token to matrix i. This turns the experts' matmul into one with a matrix per head."""
        return route_to_all(self.graph, n_tokens, n_matrices)

    @abstractmethod
    def get_rows(self, table: Matrix, factor: float = 1.0, by_position: bool = False) -> Rows:
        """Look up each token's row of `table` by its id, or by its position, and multiply it by `factor`.

        A position whose input is an embedding counts as the placeholder token that the prompt has there.
        """

    @abstractmethod
    def target_hidden_states(self) -> Rows:
        """Return the hidden states of the target model, which a draft head is given beside its tokens."""

    @abstractmethod
    def project(self, x: Rows | LazyRows, projection: Projection, onto: Rows | None = None) -> Rows:
        """Multiply by a row-parallel projection, such as attention's output, and all-reduce if it is sharded.

        If `onto` is given, the result is added to it in place, which is how the residual stream is updated.
        """

    @abstractmethod
    def feed_forward(self, block: FeedForwardBlock, x: LazyRows, onto: Rows | None) -> Rows:
        """Compute a block on whichever device holds its weights. If `onto` is given, add the result to it."""

    @abstractmethod
    def moe(self, layer: int, x: LazyRows, scores: Rows, onto: Rows | None, shared: SharedExpert | None) -> Rows:
        """Run `Network.experts[layer]` on whichever device holds them. If `onto` is given, add the result to it."""

    @abstractmethod
    def attention(
        self, layer: int, q: Rows, kv: tuple[Rows, Rows] | None, rope: Rope | None, sinks: Place | None
    ) -> Rows:
        """Apply RoPE, append K and V to the layer's cache, and attend to the cache.

        `q` is [tokens, n_heads * head_dim], and the result is [tokens, n_heads * head_dim_v]. `kv` is None for a layer
        that reads another layer's cache.
        """

    @abstractmethod
    def indexed_attention(self, layer: int, q: Rows, kv: tuple[Rows, Rows], rope: Rope, indexer: IndexerInputs) -> Rows:
        """Do as `attention` does, but let each query see only the blocks of positions that the indexer chooses."""

    @abstractmethod
    def ngram_embeddings(self, layer: int, ngrams: NgramWeights) -> Rows:
        """Hash each token with those before it, and return the table's rows for all heads, [tokens, ngrams.width]."""

    @abstractmethod
    def ngram_convolution(self, layer: int, ngrams: NgramWeights, x: Rows) -> Rows:
        """Return SiLU of the dilated causal convolution of `x`, [tokens, channels], and update the layer's history."""

    @abstractmethod
    def store_kv(self, layer: int, kv: tuple[Rows, Rows], rope: Rope | None) -> None:
        """Apply RoPE, and append K and V to the layer's cache without attending to it."""

    @abstractmethod
    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        """Run a recurrent layer's convolution and scan over the tokens, and update its state.

        `x` holds Q, K and V side by side. `betas` and `alphas` are [tokens, value heads].
        """
