"""Gemma 4 has Gemma 3's blocks: norms before and after each half, and a sliding window in most layers.

All sizes add a norm on V, larger heads in the full-attention layers, and a learned factor on each layer's output. The
small models also have per-layer embeddings, and their last layers read the KV caches of earlier ones. The MoE model
runs its experts beside the dense feed-forward network.

An image's tokens see each other both ways only in the layers with a window, and only if the projector asks for that.
"""

from typing import NamedTuple

from syclama.layers import (
    Activation,
    Attention,
    Decoder,
    FeedForward,
    Layer,
    LazyRows,
    MoE,
    RMSNorm,
    Rows,
    SharedKV,
    Step,
    activate,
    read_head_dim,
)
from syclama.models.gemma3 import Gemma3
from syclama.weights import Projection


class Gemma4(Gemma3):
    """The `gemma4` architecture."""

    def setup(self) -> None:
        super().setup()
        size = self.hparams.size_or_zero("embedding_length_per_layer_input")
        self.per_layer_embeddings = PerLayerEmbeddings(self, size) if size else None
        self.per_layer_input_width = self.n_layers * size
        self.output_scales = [self._read_output_scale(layer) for layer in range(self.n_layers)]
        # For each window length, this holds the latest layer so far that has a KV cache.
        self.kv_by_window: dict[int | None, SharedKV] = {}

    def _read_output_scale(self, layer: int) -> float:
        name = f"blk.{layer}.layer_output_scale.weight"
        return float(self.weights.read_now(name, 1)[0]) if name in self.weights else 1.0

    def make_layer(self, layer: int) -> Layer:
        attention = self._make_attention(layer)
        is_moe = self.has_tensor(layer, "ffn_gate_inp")
        ffn = DenseAndMoE(self, layer) if is_moe else FeedForward(self, layer, Activation.GEGLU)
        # The scale comes last in a layer. With per-layer embeddings, that is after the block, in `finish`.
        output_scale = 1.0 if self.per_layer_embeddings else self.output_scales[layer]
        return self.gemma_block(layer, attention, ffn, output_scale)

    def _make_attention(self, layer: int) -> Attention:
        window = self.sliding_window(layer, full_attention_every=6)
        head_dim = read_head_dim(self)
        if window:
            head_dim = self.hparams.size("attention.key_length_swa", head_dim)

        shared_kv = None
        # The last layers read the cache of an earlier layer with the same window. In the assistant, which is Gemma 4's
        # draft head, every layer reads one of its target model's.
        if self.uses_target_cache or layer >= self.n_layers - self.hparams.size_or_zero("attention.shared_kv_layers"):
            if window not in self.kv_by_window:
                raise self.weights.error(f"layer {layer} has no cache, and no earlier layer with its window has one")
            shared_kv = self.kv_by_window[window]

        attention = Attention(
            self,
            layer,
            rope=self.sliding_window_rope if window else self.rope,
            window=window,
            scale=1.0,
            two_way_spans=window is not None,
            qk_norm=True,
            v_norm=True,
            head_dim=head_dim,
            shared_kv=shared_kv,
        )
        if not shared_kv:
            self.kv_by_window[window] = SharedKV(layer, attention.n_kv_heads)
        return attention

    def per_layer_input(self, step: Step, x: Rows) -> Rows | None:
        return self.per_layer_embeddings.compute(step, x) if self.per_layer_embeddings else None

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, per_layer_input: Rows | None) -> None:
        super().finish(step, layer, x, mixed, per_layer_input)
        if self.per_layer_embeddings and per_layer_input:
            self.per_layer_embeddings.add_to_residual(step, layer, x, per_layer_input, self.output_scales[layer])


class DenseAndMoE:
    """Computes norm(dense(x)) + norm(moe(x)). The dense network, the router and the experts each have an input norm."""

    def __init__(self, model: Decoder, layer: int) -> None:
        router_weight = model.weights.vector(
            f"blk.{layer}.ffn_gate_inp.scale", model.n_embd, transform=lambda scale: scale * model.n_embd**-0.5
        )
        self._router_norm = RMSNorm(router_weight, model.epsilon)
        self._pre_moe_norm = model.norm(layer, "pre_ffw_norm_2")
        self._dense = FeedForward(model, layer, Activation.GEGLU)
        self._moe = MoE(model, layer, Activation.GEGLU, has_router_input=True)
        self._post_dense_norm = model.norm(layer, "post_ffw_norm_1")
        self._post_moe_norm = model.norm(layer, "post_ffw_norm_2")

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        """Return the sum. `x` is the residual stream with the dense network's norm still to be applied."""
        output = step.norm(self._dense(step, x), self._post_dense_norm, residual=onto, out=onto)
        unnormalized = x.x
        routed = self._moe.compute(step, self._pre_moe_norm(unnormalized), None, self._router_norm(unnormalized))
        return step.norm(routed, self._post_moe_norm, residual=output, out=output)


class _PerLayerWeights(NamedTuple):
    """The weights with which one layer takes in its embedding."""

    gate: Projection
    projection: Projection
    norm: RMSNorm


class PerLayerEmbeddings:
    """Gives each token an extra embedding of `size` values for every layer."""

    def __init__(self, model: Decoder, size: int) -> None:
        self._size = size
        weights = model.weights
        total_size = model.n_layers * size
        self._table = weights.embedding_table("per_layer_token_embd", model.n_vocab, total_size)
        self._projection = weights.projection("", model.n_embd, {"per_layer_model_proj": total_size})
        # The reference divides the projection by sqrt(n_embd). The norm undoes that, except in its epsilon.
        self._norm = RMSNorm(weights.vector("per_layer_proj_norm.weight", size), model.epsilon * model.n_embd)
        self._layers = [
            _PerLayerWeights(
                gate=model.projection(layer, model.n_embd, inp_gate=size),
                projection=model.projection(layer, size, proj=model.n_embd),
                norm=model.norm(layer, "post_norm"),
            )
            for layer in range(model.n_layers)
        ]

    def compute(self, step: Step, x: Rows) -> Rows:
        """Return (table[token] * sqrt(size) + norm(projection(x))) / sqrt(2), as [tokens, n_layers * size]."""
        looked_up = step.get_rows(self._table, self._size**0.5)
        (projected,) = step.matmul(x, self._projection)
        return step.norm(projected, self._norm, head_dim=self._size, residual=looked_up, scale=0.5**0.5, out=looked_up)

    def add_to_residual(self, step: Step, layer: int, x: Rows, embeddings: Rows, output_scale: float) -> None:
        """Set x to (x + norm(projection(gelu(gate(x)) * the layer's embedding))) * output_scale."""
        weights = self._layers[layer]
        (gate,) = step.matmul(x, weights.gate)
        gated = activate(Activation.GEGLU, gate, embeddings.columns(layer * self._size, self._size))
        (projected,) = step.matmul(gated, weights.projection)
        step.norm(projected, weights.norm, residual=x, scale=output_scale, out=x)
