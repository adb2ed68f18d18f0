"""DeepSeek V2 and V3, and GLM's mixtures, which route as those do. All but `glm4moe` have latent attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.rope import RopeSettings


class _DenseThenExperts(ModelConverter):
    may_have_head = True
    sigmoid = True

    @property
    def n_dense(self) -> int:
        kinds, key = self.config.get("mlp_layer_types", list, []), "first_k_dense_replace"
        if kinds != sorted(map(str, kinds)):
            raise self.config.fault("only models whose dense layers come first convert")
        return kinds.count("dense") if kinds else self.config.get(key, int, 0) and self.config.size(key)

    def hyperparameters(self) -> dict[str, Any]:
        routing = Experts.read(self).routing_keys(self.config, self.sigmoid)
        return super().hyperparameters() | routing | {"leading_dense_block_count": self.n_dense}

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        if index < self.n_dense:
            yield from super().feed_forward(index)
            return
        yield from (experts := Experts.read(self)).router(self, index, "mlp.gate")
        yield from experts.tensors(self, index, "mlp.experts")
        if n_shared := experts.routing_keys(self.config)["expert_shared_count"]:
            yield from self.dense(index, n_shared * experts.width, "mlp.shared_experts", "_shexp")


class Glm4Moe(_DenseThenExperts):
    architecture = "glm4moe"
    defaults: ClassVar[dict[str, Any]] = {
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-5,
    }
    norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }

    def attention(self, index: int) -> Iterator[TensorRule]:
        self.head_norms = self.config.get("use_qk_norm", bool, False)
        return self.projections(index)


class DeepSeek3(_DenseThenExperts):
    architecture = "deepseek2"
    defaults: ClassVar[dict[str, Any]] = {"first_k_dense_replace": 3}

    @property
    def _sizes(self) -> list[int]:
        return [self.config.size(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")]

    @property
    def _q_rank(self) -> int:
        return self.config.get("q_lora_rank", int, 0) and self.config.size("q_lora_rank")

    def rope(self) -> RopeSettings:
        return RopeSettings.read(self.config, self._sizes[2], per_log=0.1)

    def hyperparameters(self) -> dict[str, Any]:
        if not self.config.get("rope_interleave", bool, True):
            raise self.config.fault("only models with rope_interleave convert")
        rank, plain, turned, value = self._sizes
        sizes = {"head_count_kv": 1, "q_lora_rank": self._q_rank, "kv_lora_rank": rank, "value_length": rank}
        sizes |= {"key_length": rank + turned, "key_length_mla": plain + turned, "value_length_mla": value}
        return super().hyperparameters() | {f"attention.{key}": size for key, size in sizes.items()}

    def attention(self, index: int) -> Iterator[TensorRule]:
        (rank, plain, turned, value), heads, q_rank = self._sizes, self.n_heads, self._q_rank
        if q_rank:
            yield from self.linear(index, "attn_q_a", "self_attn.q_a_proj", (q_rank, self.width))
            yield self.norm("attn_q_a_norm", "self_attn.q_a_layernorm", q_rank)
        last = "q_b" if q_rank else "q"
        yield from self.linear(
            index, f"attn_{last}", f"self_attn.{last}_proj", (heads * (plain + turned), q_rank or self.width)
        )
        yield from self.linear(index, "attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + turned, self.width))
        yield self.norm("attn_kv_a_norm", "self_attn.kv_a_layernorm", rank)
        both, by_head = {"self_attn.kv_b_proj.weight": (heads * (plain + value), rank)}, (heads, plain + value, rank)
        yield TensorRule(
            "attn_k_b.weight", (heads, rank, plain), both, lambda m: m.reshape(by_head)[:, :plain].swapaxes(1, 2)
        )
        yield TensorRule("attn_v_b.weight", (heads, value, rank), both, lambda m: m.reshape(by_head)[:, plain:])
        yield from self.linear(index, "attn_output", "self_attn.o_proj", (self.width, heads * value))


class DeepSeek2(DeepSeek3):
    defaults: ClassVar[dict[str, Any]] = {"topk_method": "greedy", "n_shared_experts": 2}
    sigmoid = False


class Glm4MoeLite(DeepSeek3):
    defaults: ClassVar[dict[str, Any]] = {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5}
