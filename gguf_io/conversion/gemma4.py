"""Converts Gemma 4 and its assistant, a small model that drafts tokens for it, to GGUF."""

from collections.abc import Iterator
from typing import Any

from gguf_io.conversion.converter import TensorRule, copy_rule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.gemma import Gemma
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.rope import RopeMetadata, read_rope


class Gemma4(Gemma):
    """Converts every variant of Gemma 4.

    Layers with full attention have other head sizes than those with a sliding window, and may compute V with K's
    matrix. A variant may also have experts beside each dense feed-forward network, a token embedding for each layer,
    and last layers that read the KV cache of earlier ones ("shared KV").
    """

    architecture = "gemma4"

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        config = self.config
        self._is_sliding = self.layers_of_type("sliding_attention", self.full_attention_period)
        self._k_equals_v = config.get("attention_k_eq_v", bool, False)
        self._full_head_dim, self._full_n_kv_heads = self._full_attention_sizes()
        self._n_shared_kv_layers = config.non_negative_int("num_kv_shared_layers")
        self._first_shared_kv_layer = self.n_layers - self._n_shared_kv_layers
        self._per_layer_input_size = config.non_negative_int("hidden_size_per_layer_input")
        is_moe = config.get("enable_moe_block", bool, False)
        self._experts = Experts(self, n_used_key="top_k_experts") if is_moe else None
        # Checkpoints keep the K and V weights of the shared-KV layers, which never use them.
        shared_kv_layers = "|".join(map(str, range(max(self._first_shared_kv_layer, 0), self.n_layers)))
        self.ignored_sources += rf"|model\.layers\.({shared_kv_layers})\.self_attn\.[kv]_(proj|norm)\.weight"

    def _full_attention_sizes(self) -> tuple[int, int]:
        """Return the head size and the number of KV heads of the layers that have full attention."""
        per_layer = self.config.section("per_layer_config")
        if per_layer.values:
            # Newer configurations repeat the sizes for every such layer.
            first = per_layer.section(next(iter(per_layer.values)))
            head_dim = first.positive_int("head_dim", self.head_dim)
            return head_dim, first.positive_int("num_key_value_heads", self.n_kv_heads)
        n_kv_heads = self.n_kv_heads
        if self._k_equals_v:
            n_kv_heads = self.config.positive_int("num_global_key_value_heads", self.n_kv_heads)
        return self.config.positive_int("global_head_dim", 512), n_kv_heads

    def _layer_n_kv_heads(self, layer: int) -> int:
        return self.n_kv_heads if self._is_sliding[layer] else self._full_n_kv_heads

    def _layer_ffn_size(self, layer: int) -> int:
        ffn_size = self.config.positive_int("intermediate_size")
        if layer >= self._first_shared_kv_layer and self.config.get("use_double_wide_mlp", bool, False):
            return 2 * ffn_size
        return ffn_size

    def rope(self) -> RopeMetadata:
        return read_rope(self.config, self._full_head_dim)

    def hyperparameters(self) -> dict[str, Any]:
        keys = super().hyperparameters() | {
            "feed_forward_length": [self._layer_ffn_size(layer) for layer in range(self.n_layers)],
            "attention.head_count_kv": [self._layer_n_kv_heads(layer) for layer in range(self.n_layers)],
            "attention.shared_kv_layers": self._n_shared_kv_layers,
            "embedding_length_per_layer_input": self._per_layer_input_size,
            "rope.dimension_count_swa": self.head_dim,
            "attention.key_length": self._full_head_dim,
            "attention.value_length": self._full_head_dim,
            "attention.key_length_swa": self.head_dim,
            "attention.value_length_swa": self.head_dim,
        }
        keys |= self.sliding_rope_keys()
        if self._experts:
            keys |= self._experts.size_keys()
        return keys

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        if self._per_layer_input_size:
            size = self.n_layers * self._per_layer_input_size
            yield copy_rule("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight", (self.n_vocab, size))
            yield copy_rule(
                "per_layer_model_proj.weight", "model.per_layer_model_projection.weight", (size, self.hidden_size)
            )
            yield self.norm("per_layer_proj_norm", "model.per_layer_projection_norm", self._per_layer_input_size)

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        yield from super().layer_tensors(layer)
        yield copy_rule("layer_output_scale.weight", "layer_scalar", (1,))
        if size := self._per_layer_input_size:
            yield from self.linear(layer, "inp_gate", "per_layer_input_gate", (size, self.hidden_size))
            yield from self.linear(layer, "proj", "per_layer_projection", (self.hidden_size, size))
            yield self.norm("post_norm", "post_per_layer_input_norm")

    def attention(self, layer: int) -> Iterator[TensorRule]:
        is_sliding = self._is_sliding[layer]
        has_k = layer < self._first_shared_kv_layer
        has_v = has_k and (is_sliding or not self._k_equals_v)
        head_dim = self.head_dim if is_sliding else self._full_head_dim
        q_size = self.n_heads * head_dim
        kv_shape = (self._layer_n_kv_heads(layer) * head_dim, self.hidden_size)

        yield from self.linear(layer, "attn_q", "self_attn.q_proj", (q_size, self.hidden_size))
        if has_k:
            yield from self.linear(layer, "attn_k", "self_attn.k_proj", kv_shape)
        if has_v:
            yield from self.linear(layer, "attn_v", "self_attn.v_proj", kv_shape)
        yield self.norm("attn_q_norm", "self_attn.q_norm", head_dim)
        if has_k:
            yield self.norm("attn_k_norm", "self_attn.k_norm", head_dim)
        yield from self.linear(layer, "attn_output", "self_attn.o_proj", (self.hidden_size, q_size))

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        yield from self.mlp(layer, self._layer_ffn_size(layer))
        if self._experts:
            yield from self._experts.router(layer, "router.proj")
            yield from self._experts.tensors(layer, "experts")
            yield copy_rule("ffn_gate_inp.scale", "router.scale", (self.hidden_size,))
            yield copy_rule("ffn_down_exps.scale", "router.per_expert_scale", (self._experts.n_experts,))
            yield self.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
            yield self.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
            yield self.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")


class Gemma4Assistant(Gemma4):
    """The assistant is a Gemma 4 whose layers all read the KV cache of the main model, the "backbone"."""

    architecture = "gemma4-assistant"
    ignored_sources = rf"{Gemma4.ignored_sources}|masked_embedding\..*|lm_head\.weight"

    def __init__(self, config: JsonConfig) -> None:
        n_layers = config.positive_int("num_hidden_layers")
        super().__init__(config.with_overrides({"num_kv_shared_layers": n_layers, "tie_word_embeddings": True}))
        self._backbone_size = config.positive_int("backbone_hidden_size")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {
            "embedding_length_out": self._backbone_size,
            "nextn_predict_layers": self.n_layers,
        }

    def tensors(self) -> Iterator[TensorRule]:
        yield from (rule for rule in super().tensors() if rule.name != "output.weight")
        pre_shape = (self.hidden_size, 2 * self._backbone_size)
        post_shape = (self._backbone_size, self.hidden_size)
        yield copy_rule("nextn.pre_projection.weight", "pre_projection.weight", pre_shape)
        yield copy_rule("nextn.post_projection.weight", "post_projection.weight", post_shape)
