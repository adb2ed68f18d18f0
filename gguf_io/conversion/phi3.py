"""Phi 3, 3.5 and 4, whose fused tensors stay fused."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, TensorRule


class Phi3(ModelConverter):
    architecture = "phi3"
    defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}

    def hyperparameters(self) -> dict[str, Any]:
        window = self.config.get("sliding_window", int, 0) and self.config.size("sliding_window")
        return super().hyperparameters() | {"attention.sliding_window": window}

    def attention(self, index: int) -> Iterator[TensorRule]:
        rows = (self.n_heads + 2 * self.n_kv_heads) * self.head_dim
        yield from self.linear(index, "attn_qkv", "self_attn.qkv_proj", (rows, self.width))
        yield from self.linear(index, "attn_output", "self_attn.o_proj", (self.width, self.n_heads * self.head_dim))

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        inner = self.config.size("intermediate_size")
        yield from self.linear(index, "ffn_up", "mlp.gate_up_proj", (2 * inner, self.width))
        yield from self.linear(index, "ffn_down", "mlp.down_proj", (self.width, inner))
