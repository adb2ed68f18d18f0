"""Converts Qwen 2, 2.5 and 3, and Qwen 3's mixture of experts (MoE), to GGUF."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.experts import Experts


class Qwen2(ModelConverter):
    """Qwen 2 and 2.5 have the base class's tensors, which include the biases of Q, K and V."""

    architecture = "qwen2"

    def hyperparameters(self) -> dict[str, Any]:
        self.reject_option("use_sliding_window")
        return super().hyperparameters()


class Qwen3(Qwen2):
    """Qwen 3 adds a norm to each head's queries and keys."""

    architecture = "qwen3"
    config_defaults: ClassVar[dict[str, Any]] = {"head_dim": 128}
    has_qk_norm = True


class Qwen3Moe(Qwen2):
    """This is Qwen 3 with experts in every layer. Its `head_dim` has no default of 128."""

    architecture = "qwen3moe"
    has_qk_norm = True

    def hyperparameters(self) -> dict[str, Any]:
        check_qwen_moe(self, default_norm_topk_prob=False)
        return super().hyperparameters() | Experts(self).size_keys()

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        experts = Experts(self)
        yield from experts.router(layer, "mlp.gate")
        yield from experts.tensors(layer, "mlp.experts")


def check_qwen_moe(converter: ModelConverter, default_norm_topk_prob: bool) -> None:
    """Check what GGUF assumes of Qwen's MoE models: every layer has experts, and their weights sum to 1."""
    converter.reject_option("mlp_only_layers")
    config = converter.config
    normalizes_weights = config.get("norm_topk_prob", bool, default_norm_topk_prob)
    if not normalizes_weights or config.positive_int("decoder_sparse_step", 1) != 1:
        raise config.error("only MoE models with norm_topk_prob and a decoder_sparse_step of 1 convert")
