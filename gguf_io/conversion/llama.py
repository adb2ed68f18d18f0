"""Llama, Mistral and Mixtral to the `llama` architecture, and Ministral 3 to its own."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.rope import RopeSettings


class Llama(ModelConverter):
    architecture = "llama"

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("rope_interleaved")
        if self.rope().keys["rope.dimension_count"] != self.head_dim:
            raise self.config.fault("models with a partial_rotary_factor cannot be converted")
        return super().hyperparameters()

    def attention(self, index: int) -> Iterator[TensorRule]:
        return self.projections(index, turned=self._interleave_rope_pairs)

    def _interleave_rope_pairs(self, rows: np.ndarray) -> np.ndarray:
        """`transformers` rotates row i of a head with row i + head_dim / 2; GGUF's llama rotates neighbouring rows."""
        return rows.reshape(-1, 2, self.head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class Mistral(Llama):
    def hyperparameters(self) -> dict[str, Any]:
        windowed = self.config.values.get("sliding_window") is not None
        window = {"attention.sliding_window": self.config.size("sliding_window")} if windowed else {}
        return super().hyperparameters() | window


class Mistral3(Mistral):
    architecture = "mistral3"

    def rope(self) -> RopeSettings:
        return RopeSettings.read(self.config, self.head_dim, per_log=1.0)


class Mixtral(Mistral):
    defaults: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}

    def _experts(self) -> Experts:
        return Experts.read(self, width="intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | self._experts().keys

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        source = "mlp" if self.has(index, "mlp.gate.weight") else "block_sparse_moe"
        yield from self._experts().router(self, index, f"{source}.gate")
        yield from self._experts().tensors(self, index, f"{source}.experts", ("w1", "w3", "w2"))
