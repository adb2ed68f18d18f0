"""Gemma 2 and 3."""

from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, plus_one


class Gemma(ModelConverter):
    defaults: ClassVar[dict[str, Any]] = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    window_period = 6

    def hyperparameters(self) -> dict[str, Any]:
        if self.config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise self.config.fault("models with use_bidirectional_attention cannot be converted")
        windows = self.windows(self.config.size("sliding_window_pattern", self.window_period))
        return super().hyperparameters() | windows | self.cap("final_logit_softcapping")

    def cap(self, key: str) -> dict[str, float]:
        return {key: cap} if (cap := self.config.positive_number(key, 0.0)) else {}

    def scale(self) -> dict[str, float]:
        return {"attention.scale": self.config.positive_number("query_pre_attn_scalar", 256) ** -0.5}

    def window_rope(self) -> dict[str, float]:
        rope = self.config.section("rope_parameters").section("sliding_attention")
        if rope.get("rope_type", str, "default") != "default" or rope.positive_number("partial_rotary_factor", 1) != 1:
            raise self.config.fault("only models whose windowed layers have a plain RoPE convert")
        base = rope.positive_number("rope_theta", self.config.positive_number("rope_local_base_freq", 1e4))
        return {"rope.freq_base_swa": base}


class Gemma2(Gemma):
    architecture = "gemma2"
    defaults: ClassVar[dict[str, Any]] = Gemma.defaults | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    norm_change = staticmethod(plus_one)
    window_period = 2

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | self.scale() | self.cap("attn_logit_softcapping")


class Gemma3(Gemma):
    architecture = "gemma3"
    defaults: ClassVar[dict[str, Any]] = Gemma.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
    }
    norm_change = staticmethod(plus_one)
    head_norms = True

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("attn_logit_softcapping")
        return super().hyperparameters() | self.scale() | self.window_rope()
