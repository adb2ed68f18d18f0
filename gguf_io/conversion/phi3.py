"""Converts Phi 3, 3.5 and 4 to GGUF."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, TensorRule


class Phi3(ModelConverter):
    """Phi fuses Q, K and V into one matrix, and gate and up into another. Both stay fused in GGUF."""

    architecture = "phi3"
    config_defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}

    def hyperparameters(self) -> dict[str, Any]:
        # A window of 0 means that there is none.
        window = self.config.non_negative_int("sliding_window")
        return super().hyperparameters() | {"attention.sliding_window": window}

    def attention(self, layer: int) -> Iterator[TensorRule]:
        q_size = self.n_heads * self.head_dim
        kv_size = self.n_kv_heads * self.head_dim
        yield from self.linear(layer, "attn_qkv", "self_attn.qkv_proj", (q_size + 2 * kv_size, self.hidden_size))
        yield from self.linear(layer, "attn_output", "self_attn.o_proj", (self.hidden_size, q_size))

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        ffn_size = self.config.positive_int("intermediate_size")
        yield from self.linear(layer, "ffn_up", "mlp.gate_up_proj", (2 * ffn_size, self.hidden_size))
        yield from self.linear(layer, "ffn_down", "mlp.down_proj", (self.hidden_size, ffn_size))
