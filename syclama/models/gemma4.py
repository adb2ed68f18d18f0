"""Gemma 4: Gemma 3's blocks with a norm on V too, larger heads in the full layers, and a factor on each block's result.

The small models give each block an embedding of its own, and their last blocks read earlier ones' caches. The mixture
runs its experts beside the dense feed-forward block.
"""

from dataclasses import replace

from graphs.norm import Norm, RowSlices
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction, gated
from syclama.layers import Attention, Block, Decoder, FeedForward, MoE
from syclama.layers.attention import head_size
from syclama.layers.step import Step
from syclama.models.gemma3 import Gemma3


class DenseAndExperts:
    def __init__(self, model: Decoder, index: int) -> None:
        name = f"blk.{index}.ffn_gate_inp.scale"
        self._router_norm = model.weights.vector(name, model.n_embd, change=lambda scale: scale * model.n_embd**-0.5)
        self._experts_norm = model.vector(index, "pre_ffw_norm_2")
        self._dense, self._experts = (
            FeedForward(model, index, RowFunction.GEGLU),
            MoE(model, index, RowFunction.GEGLU),
        )
        self._after_dense, self._after_experts = (model.norm(index, f"post_ffw_norm_{n}") for n in (1, 2))

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        dense = step.norm_gate_add(self._dense(step, x), self._after_dense, base=onto, out=onto)
        routed = self._experts(
            step, replace(x, other=self._experts_norm), router_input=replace(x, other=self._router_norm)
        )
        return step.norm_gate_add(routed, self._after_experts, base=dense, out=dense)


class LayerInputs:
    """Each block's own `size` values for a token: looked up, and projected from its embedding."""

    def __init__(self, model: Decoder, size: int) -> None:
        self._size, weights, width, layers = size, model.weights, model.n_embd, range(model.n_layers)
        self._table = weights.table("per_layer_token_embd", model.n_vocab, len(layers) * size)
        self._projection = weights.projection("", width, {"per_layer_model_proj": len(layers) * size})
        # The projection is divided by the root of the width, which matters to its norm through epsilon alone.
        self._norm = Norm(weights.vector("per_layer_proj_norm.weight", size), model.epsilon * width)
        self._blocks = [
            (
                model.projection(i, width, inp_gate=size),
                model.projection(i, size, proj=width),
                model.norm(i, "post_norm"),
            )
            for i in layers
        ]

    def make(self, step: Step, x: Rows) -> Rows:
        looked_up, (projected,) = step.get_rows(self._table, self._size**0.5), step.matmul(x, self._projection)
        return step.norm_gate_add(
            RowSlices.of(projected, self._size), self._norm, base=looked_up, factor=0.5**0.5, out=looked_up
        )

    def add(self, step: Step, index: int, x: Rows, inputs: Rows, factor: float) -> None:
        gate, projection, norm = self._blocks[index]
        opened = gated(RowFunction.GEGLU, step.matmul(x, gate)[0], inputs.columns(index * self._size, self._size))
        step.norm_gate_add(step.matmul(opened, projection)[0], norm, base=x, factor=factor, out=x)


class Gemma4(Gemma3):
    def prepare(self) -> None:
        super().prepare()
        size = self.count("embedding_length_per_layer_input")
        self.layer_inputs = LayerInputs(self, size) if size else None
        self.per_layer_input_width = self.n_layers * size
        names = (f"blk.{index}.layer_output_scale.weight" for index in range(self.n_layers))
        self.factors = [float(self.weights.values(name, 1)[0]) if name in self.weights else 1.0 for name in names]
        self.lenders: dict[int | None, tuple[int, int]] = {}  # by window: the last layer with a cache, and its KV heads

    def _attention(self, index: int) -> Attention:
        window = self.window(index, period=6)
        size = self.size("attention.key_length_swa", head_size(self)) if window else head_size(self)
        state = {"window": window, "head_dim": size, "head_dim_v": size, "scale": 1.0}
        if borrows := self.uses_target_cache or index >= self.n_layers - self.count("attention.shared_kv_layers"):
            if window not in self.lenders:
                raise self.weights.fault(f"layer {index} has no cache, and no earlier layer of its kind has one")
            state["kv_source_layer"], state["n_kv_heads"] = self.lenders[window]
        rope = self.window_rope if window else self.rope
        attention = Attention(self, index, rope, head_norms=True, value_norm=True, gated=False, **state)
        if not borrows:
            self.lenders[window] = index, attention.n_kv_heads
        return attention

    def block(self, index: int) -> Block:
        feed = DenseAndExperts(self, index) if f"blk.{index}.ffn_gate_inp.weight" in self.weights else None
        return self.gemma_block(index, self._attention(index), feed, 1.0 if self.layer_inputs else self.factors[index])

    def per_layer_input(self, step: Step, x: Rows) -> Rows | None:
        return self.layer_inputs.make(step, x) if self.layer_inputs else None

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, side: Rows | None) -> None:
        super().finish(step, layer, x, mixed, side)
        if self.layer_inputs and side:
            self.layer_inputs.add(step, layer, x, side, self.factors[layer])
