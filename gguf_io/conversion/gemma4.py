"""Gemma 4: dense or a mixture, with or without per-layer embeddings and shared caches; and its assistant."""

from collections.abc import Iterator
from typing import Any

from gguf_io.conversion.converter import TensorRule, copied
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.gemma import Gemma
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.rope import RopeSettings

_MIXTURE_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


class Gemma4(Gemma):
    architecture = "gemma4"

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        config = self.config
        self._windowed = self.layer_kinds("sliding_attention", self.window_period)
        self._v_is_k = config.get("attention_k_eq_v", bool, False)
        self._full_dim, self._full_kv_heads = self._full_layer_sizes()
        self._n_shared, self._input_size = (
            config.get(key, int, 0) and config.size(key)
            for key in ("num_kv_shared_layers", "hidden_size_per_layer_input")
        )
        self._n_caching = self.n_layers - self._n_shared
        mixture = config.get("enable_moe_block", bool, False)
        self._experts = Experts.read(self, used="top_k_experts") if mixture else None
        # Checkpoints keep the K and V weights of layers that never use them.
        borrowing = "|".join(map(str, range(max(self._n_caching, 0), self.n_layers)))
        self.ignored += rf"|model\.layers\.({borrowing})\.self_attn\.[kv]_(proj|norm)\.weight"

    def _full_layer_sizes(self) -> tuple[int, int]:
        """Older configurations have a key for each; newer ones repeat them for every full layer."""
        config, layers = self.config, self.config.section("per_layer_config")
        if not layers.values:
            heads = config.size("num_global_key_value_heads", self.n_kv_heads) if self._v_is_k else self.n_kv_heads
            return config.size("global_head_dim", 512), heads
        layer = layers.section(next(iter(layers.values)))
        return layer.size("head_dim", self.head_dim), layer.size("num_key_value_heads", self.n_kv_heads)

    def _feed_width(self, index: int) -> int:
        doubled = index >= self._n_caching and self.config.get("use_double_wide_mlp", bool, False)
        return self.config.size("intermediate_size") * (1 + doubled)

    def rope(self) -> RopeSettings:
        return RopeSettings.read(self.config, self._full_dim)

    def hyperparameters(self) -> dict[str, Any]:
        sizes = {
            "feed_forward_length": [self._feed_width(index) for index in range(self.n_layers)],
            "attention.head_count_kv": [self.n_kv_heads if w else self._full_kv_heads for w in self._windowed],
            "attention.shared_kv_layers": self._n_shared,
            "embedding_length_per_layer_input": self._input_size,
            "rope.dimension_count_swa": self.head_dim,
            **{f"attention.{side}_length": self._full_dim for side in ("key", "value")},
            **{f"attention.{side}_length_swa": self.head_dim for side in ("key", "value")},
        }
        return super().hyperparameters() | sizes | self.window_rope() | (self._experts.keys if self._experts else {})

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        if size := self.n_layers * self._input_size:
            yield copied("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight", (self.n_vocab, size))
            yield copied("per_layer_model_proj.weight", "model.per_layer_model_projection.weight", (size, self.width))
            yield self.norm("per_layer_proj_norm", "model.per_layer_projection_norm", self._input_size)

    def block(self, index: int) -> Iterator[TensorRule]:
        yield from super().block(index)
        yield copied("layer_output_scale.weight", "layer_scalar", (1,))
        if size := self._input_size:
            yield from self.linear(index, "inp_gate", "per_layer_input_gate", (size, self.width))
            yield from self.linear(index, "proj", "per_layer_projection", (self.width, size))
            yield self.norm("post_norm", "post_per_layer_input_norm")

    def attention(self, index: int) -> Iterator[TensorRule]:
        windowed = self._windowed[index]
        size, kv_heads = (self.head_dim, self.n_kv_heads) if windowed else (self._full_dim, self._full_kv_heads)
        sides = "q" if index >= self._n_caching else "qk" if self._v_is_k and not windowed else "qkv"
        for side in sides:
            rows = size * (self.n_heads if side == "q" else kv_heads)
            yield from self.linear(index, f"attn_{side}", f"self_attn.{side}_proj", (rows, self.width))
        yield from (self.norm(f"attn_{side}_norm", f"self_attn.{side}_norm", size) for side in sides[:2])
        yield from self.linear(index, "attn_output", "self_attn.o_proj", (self.width, self.n_heads * size))

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        yield from self.dense(index, self._feed_width(index))
        if self._experts:
            yield from self._experts.router(self, index, "router.proj")
            yield from self._experts.tensors(self, index, "experts")
            yield copied("ffn_gate_inp.scale", "router.scale", (self.width,))
            yield copied("ffn_down_exps.scale", "router.per_expert_scale", (self._experts.total,))
            yield from (self.norm(name, source) for name, source in _MIXTURE_NORMS.items())


class Gemma4Assistant(Gemma4):
    architecture = "gemma4-assistant"
    ignored = rf"{Gemma4.ignored}|masked_embedding\..*|lm_head\.weight"

    def __init__(self, config: JsonConfig) -> None:
        shared = {"num_kv_shared_layers": config.size("num_hidden_layers"), "tie_word_embeddings": True}
        super().__init__(JsonConfig(config.path, config.values | shared))
        self._wide = config.size("backbone_hidden_size")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {"embedding_length_out": self._wide, "nextn_predict_layers": self.n_layers}

    def tensors(self) -> Iterator[TensorRule]:
        yield from (rule for rule in super().tensors() if rule.name != "output.weight")
        yield copied("nextn.pre_projection.weight", "pre_projection.weight", (self.width, 2 * self._wide))
        yield copied("nextn.post_projection.weight", "post_projection.weight", (self._wide, self.width))
