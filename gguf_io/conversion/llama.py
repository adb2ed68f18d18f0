"""Converts Llama, Mistral and Mixtral to GGUF's `llama` architecture, and Ministral 3 to `mistral3`."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.rope import RopeMetadata, read_rope


class Llama(ModelConverter):
    """Llama differs from the base class only in the order of the rows of Q and K."""

    architecture = "llama"

    def hyperparameters(self) -> dict[str, Any]:
        self.reject_option("rope_interleaved")
        if self.rope().keys["rope.dimension_count"] != self.head_dim:
            raise self.config.error("models with a partial_rotary_factor cannot be converted")
        return super().hyperparameters()

    def attention(self, layer: int) -> Iterator[TensorRule]:
        return self.attention_projections(layer, qk_transform=self._interleave_rope_pairs)

    def _interleave_rope_pairs(self, rows: np.ndarray) -> np.ndarray:
        """`transformers` rotates row i of a head with row i + head_dim / 2; GGUF's llama rotates neighbouring rows."""
        halves = rows.reshape(-1, 2, self.head_dim // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)


class Mistral(Llama):
    """Mistral is Llama with an optional sliding window, which applies to every layer."""

    def hyperparameters(self) -> dict[str, Any]:
        keys = super().hyperparameters()
        if self.config.values.get("sliding_window") is not None:
            keys["attention.sliding_window"] = self.config.positive_int("sliding_window")
        return keys


class Mistral3(Mistral):
    """Ministral 3 has an architecture of its own, which stores YaRN's `mscale_all_dim` unscaled (a unit of 1)."""

    architecture = "mistral3"

    def rope(self) -> RopeMetadata:
        return read_rope(self.config, self.head_dim, yarn_log_unit=1.0)


class Mixtral(Mistral):
    """Mixtral is Mistral with a mixture of experts in every layer."""

    config_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}

    def _experts(self) -> Experts:
        return Experts(self, size_key="intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | self._experts().size_keys()

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        source = "mlp" if self.has_source(layer, "mlp.gate.weight") else "block_sparse_moe"
        experts = self._experts()
        yield from experts.router(layer, f"{source}.gate")
        yield from experts.tensors(layer, f"{source}.experts", gate="w1", up="w3", down="w2")
