"""Converts Gemma 2 and 3 to GGUF."""

from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, plus_one


class Gemma(ModelConverter):
    """Holds what Gemma 2, 3 and 4 share: four norms in each layer, and a sliding window in most layers."""

    config_defaults: ClassVar[dict[str, Any]] = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    activation_key = "hidden_activation"
    activations = ("gelu_pytorch_tanh",)
    layer_norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    full_attention_period = 6
    """Unless config.json says otherwise, the last of this many layers has full attention and the rest a window."""

    def hyperparameters(self) -> dict[str, Any]:
        if self.config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise self.config.error("models with use_bidirectional_attention cannot be converted")
        period = self.config.positive_int("sliding_window_pattern", self.full_attention_period)
        window_keys = self.sliding_window_keys(period)
        return super().hyperparameters() | window_keys | self.softcap_keys("final_logit_softcapping")

    def softcap_keys(self, key: str) -> dict[str, float]:
        """Return a soft cap under the same key as in config.json, or nothing if the model has none."""
        softcap = self.config.positive_number(key, 0.0)
        return {key: softcap} if softcap else {}

    def attention_scale_keys(self) -> dict[str, float]:
        return {"attention.scale": self.config.positive_number("query_pre_attn_scalar", 256) ** -0.5}

    def sliding_rope_keys(self) -> dict[str, float]:
        """Return the RoPE base of the sliding-window layers, which is all that GGUF can say about their RoPE."""
        rope = self.config.section("rope_parameters").section("sliding_attention")
        if rope.get("rope_type", str, "default") != "default" or rope.positive_number("partial_rotary_factor", 1) != 1:
            raise self.config.error("only models whose sliding-window layers have a plain RoPE convert")
        base = rope.positive_number("rope_theta", self.config.positive_number("rope_local_base_freq", 1e4))
        return {"rope.freq_base_swa": base}


class Gemma2(Gemma):
    """Gemma 2 has a window in every other layer, and soft-caps its attention scores."""

    architecture = "gemma2"
    config_defaults: ClassVar[dict[str, Any]] = Gemma.config_defaults | {
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    norm_transform = staticmethod(plus_one)
    full_attention_period = 2

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | self.attention_scale_keys() | self.softcap_keys("attn_logit_softcapping")


class Gemma3(Gemma):
    """Gemma 3 normalizes queries and keys, and gives its sliding-window layers a RoPE base of their own."""

    architecture = "gemma3"
    config_defaults: ClassVar[dict[str, Any]] = Gemma.config_defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
    }
    norm_transform = staticmethod(plus_one)
    has_qk_norm = True

    def hyperparameters(self) -> dict[str, Any]:
        self.reject_option("attn_logit_softcapping")
        return super().hyperparameters() | self.attention_scale_keys() | self.sliding_rope_keys()
