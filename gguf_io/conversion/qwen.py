"""Qwen 2, 2.5 and 3, and Qwen 3's mixture of experts."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts


class Qwen2(ModelConverter):
    architecture = "qwen2"

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("use_sliding_window")
        return super().hyperparameters()


class Qwen3(Qwen2):
    architecture = "qwen3"
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 128}
    head_norms = True


class Qwen3Moe(Qwen2):
    architecture = "qwen3moe"
    head_norms = True

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("mlp_only_layers")
        if not self.config.get("norm_topk_prob", bool, False) or self.config.size("decoder_sparse_step", 1) != 1:
            raise self.config.fault("only mixtures with norm_topk_prob and a decoder_sparse_step of 1 convert")
        return super().hyperparameters() | Experts.read(self).keys

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        yield from Experts.read(self).router(self, index, "mlp.gate")
        yield from Experts.read(self).tensors(self, index, "mlp.experts")
