"""Converts DeepSeek V2 and V3 to GGUF, and GLM's mixture-of-experts (MoE) models, which route tokens as those do."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.rope import RopeMetadata, read_rope


class _DeepSeekMoe(ModelConverter):
    """Converts a model whose first layers are dense, and whose other layers have routed and shared experts."""

    supports_mtp = True
    sigmoid_gating = True

    @property
    def n_dense_layers(self) -> int:
        layer_types = self.config.get("mlp_layer_types", list, [])
        if not layer_types:
            return self.config.non_negative_int("first_k_dense_replace")
        # The types are "dense" and "sparse", so the list is sorted if the dense layers come first.
        if layer_types != sorted(map(str, layer_types)):
            raise self.config.error("only models whose dense layers come first convert")
        return layer_types.count("dense")

    def hyperparameters(self) -> dict[str, Any]:
        moe_keys = Experts(self).deepseek_keys(self.sigmoid_gating)
        return super().hyperparameters() | moe_keys | {"leading_dense_block_count": self.n_dense_layers}

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        if layer < self.n_dense_layers:
            yield from super().feed_forward(layer)
            return
        experts = Experts(self)
        yield from experts.router(layer, "mlp.gate")
        yield from experts.tensors(layer, "mlp.experts")
        if experts.n_shared:
            # The shared experts are stored as one wide network.
            yield from self.mlp(layer, experts.n_shared * experts.ffn_size, "mlp.shared_experts", "_shexp")


class Glm4Moe(_DeepSeekMoe):
    """This GLM has DeepSeek's experts, and ordinary attention."""

    architecture = "glm4moe"
    config_defaults: ClassVar[dict[str, Any]] = {
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-5,
    }
    layer_norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }

    def attention(self, layer: int) -> Iterator[TensorRule]:
        self.has_qk_norm = self.config.get("use_qk_norm", bool, False)
        return self.attention_projections(layer)


class _MlaSizes(NamedTuple):
    """The sizes of multi-head latent attention. A head's query and key have a part without RoPE and a part with it."""

    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    q_rank: int
    """This is 0 if the queries come from one matrix, and not from two of low rank."""


class DeepSeek3(_DeepSeekMoe):
    """DeepSeek V3 has multi-head latent attention (MLA), which caches one compressed vector for all heads."""

    architecture = "deepseek2"
    config_defaults: ClassVar[dict[str, Any]] = {"first_k_dense_replace": 3}

    @cached_property
    def _mla(self) -> _MlaSizes:
        return _MlaSizes(
            kv_rank=self.config.positive_int("kv_lora_rank"),
            nope_dim=self.config.positive_int("qk_nope_head_dim"),
            rope_dim=self.config.positive_int("qk_rope_head_dim"),
            value_dim=self.config.positive_int("v_head_dim"),
            q_rank=self.config.non_negative_int("q_lora_rank"),
        )

    def rope(self) -> RopeMetadata:
        # This architecture stores YaRN's `mscale_all_dim` multiplied by 0.1.
        return read_rope(self.config, self._mla.rope_dim, yarn_log_unit=0.1)

    def hyperparameters(self) -> dict[str, Any]:
        if not self.config.get("rope_interleave", bool, True):
            raise self.config.error("only models with rope_interleave convert")
        mla = self._mla
        # The usual keys describe the cache, which has a single head. The "mla" keys describe the model's heads.
        return super().hyperparameters() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": mla.q_rank,
            "attention.kv_lora_rank": mla.kv_rank,
            "attention.key_length": mla.kv_rank + mla.rope_dim,
            "attention.value_length": mla.kv_rank,
            "attention.key_length_mla": mla.nope_dim + mla.rope_dim,
            "attention.value_length_mla": mla.value_dim,
        }

    def attention(self, layer: int) -> Iterator[TensorRule]:
        mla = self._mla
        q_size = self.n_heads * (mla.nope_dim + mla.rope_dim)
        if mla.q_rank:
            yield from self.linear(layer, "attn_q_a", "self_attn.q_a_proj", (mla.q_rank, self.hidden_size))
            yield self.norm("attn_q_a_norm", "self_attn.q_a_layernorm", mla.q_rank)
            yield from self.linear(layer, "attn_q_b", "self_attn.q_b_proj", (q_size, mla.q_rank))
        else:
            yield from self.linear(layer, "attn_q", "self_attn.q_proj", (q_size, self.hidden_size))

        latent_shape = (mla.kv_rank + mla.rope_dim, self.hidden_size)
        yield from self.linear(layer, "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", latent_shape)
        yield self.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", mla.kv_rank)
        yield from self._split_kv_b()
        output_shape = (self.hidden_size, self.n_heads * mla.value_dim)
        yield from self.linear(layer, "attn_output", "self_attn.o_proj", output_shape)

    def _split_kv_b(self) -> Iterator[TensorRule]:
        """Split the matrix that expands the latent vector into its K part and its V part.

        The K part is transposed, because it is applied to the queries and not to the cache.
        """
        mla = self._mla
        rows_per_head = mla.nope_dim + mla.value_dim
        source = {"self_attn.kv_b_proj.weight": (self.n_heads * rows_per_head, mla.kv_rank)}
        by_head = (self.n_heads, rows_per_head, mla.kv_rank)
        yield TensorRule(
            "attn_k_b.weight",
            (self.n_heads, mla.kv_rank, mla.nope_dim),
            source,
            lambda kv_b: kv_b.reshape(by_head)[:, : mla.nope_dim].swapaxes(1, 2),
        )
        yield TensorRule(
            "attn_v_b.weight",
            (self.n_heads, mla.value_dim, mla.kv_rank),
            source,
            lambda kv_b: kv_b.reshape(by_head)[:, mla.nope_dim :],
        )


class DeepSeek2(DeepSeek3):
    """DeepSeek V2 has V3's tensors, and scores its experts with a softmax."""

    config_defaults: ClassVar[dict[str, Any]] = {"topk_method": "greedy", "n_shared_experts": 2}
    sigmoid_gating = False


class Glm4MoeLite(DeepSeek3):
    """This GLM is DeepSeek V3 with other defaults."""

    config_defaults: ClassVar[dict[str, Any]] = {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5}
