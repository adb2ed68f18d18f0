"""Converts gpt-oss to GGUF. Its experts may be in MXFP4, as they are published, or in floating point."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, Shape, TensorRule, copy_rule
from gguf_io.conversion.experts import Experts

# An MXFP4 block has 32 values of 4 bits, and one byte for their shared exponent.
_MXFP4_BLOCK_SIZE = 32
_MXFP4_VALUE_BYTES = 16


class GptOss(ModelConverter):
    """gpt-oss has attention sinks, a sliding window in every other layer, and experts with biases."""

    architecture = "gpt-oss"
    config_defaults: ClassVar[dict[str, Any]] = {"head_dim": 64, "rope_theta": 150000.0, "rms_norm_eps": 1e-5}
    layer_norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }
    quant_method = "mxfp4"

    def _experts(self) -> Experts:
        return Experts(self, size_key="intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        for key, value in (("swiglu_limit", 7.0), ("swiglu_alpha", 1.702)):
            if self.config.positive_number(key, value) != value:
                raise self.config.error(f"GGUF can only describe a {key} of {value}")
        return super().hyperparameters() | self.sliding_window_keys(period=2) | self._experts().size_keys()

    def attention(self, layer: int) -> Iterator[TensorRule]:
        yield from self.attention_projections(layer)
        yield copy_rule("attn_sinks.weight", "self_attn.sinks", (self.n_heads,))

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        experts = self._experts()
        yield from experts.router(layer, "mlp.router")
        up_shape = (experts.n_experts, experts.ffn_size, self.hidden_size)
        down_shape = (experts.n_experts, self.hidden_size, experts.ffn_size)
        # The checkpoint fuses gate and up: the even rows are gate's, and the odd rows are up's.
        yield from self._expert_matrix(layer, "ffn_gate_exps", "gate_up_proj", up_shape, first_row=0, row_step=2)
        yield from self._expert_matrix(layer, "ffn_up_exps", "gate_up_proj", up_shape, first_row=1, row_step=2)
        yield from self._expert_matrix(layer, "ffn_down_exps", "down_proj", down_shape, first_row=0, row_step=1)

    def _expert_matrix(
        self, layer: int, name: str, matrix: str, shape: Shape, first_row: int, row_step: int
    ) -> Iterator[TensorRule]:
        """Yield the bias and the weight of one matrix of all experts, from every `row_step`-th row of the source."""
        n_experts, n_rows, n_columns = shape
        n_source_rows = n_rows * row_step
        rows = slice(first_row, None, row_step)
        source = f"mlp.experts.{matrix}"

        bias_source = {f"{source}_bias": (n_experts, n_source_rows)}
        yield TensorRule(f"{name}.bias", (n_experts, n_rows), bias_source, lambda bias: bias[:, rows], "f32")
        if self.has_source(layer, f"{source}_blocks"):
            scales_shape = (n_experts, n_source_rows, n_columns // _MXFP4_BLOCK_SIZE)
            sources = {f"{source}_scales": scales_shape, f"{source}_blocks": (*scales_shape, _MXFP4_VALUE_BYTES)}
            yield TensorRule(f"{name}.weight", shape, sources, partial(_repack_mxfp4, rows), "mxfp4")
        else:
            # Floating-point experts are stored transposed.
            sources = {source: (n_experts, n_columns, n_source_rows)}
            yield TensorRule(f"{name}.weight", shape, sources, lambda weight: weight.swapaxes(1, 2)[:, rows])


def _repack_mxfp4(rows: slice, exponents: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return GGUF's MXFP4 blocks for some rows, as bytes of shape [experts, rows, blocks, 17].

    `exponents` is [experts, rows, blocks], and `values` is [experts, rows, blocks, 16]. A byte of the checkpoint holds
    two neighbouring values, whereas byte j of GGUF holds values j and j + 16.
    """
    first_half, second_half = np.split(values[:, rows], 2, axis=-1)
    blocks = np.empty((*first_half.shape[:-1], 1 + _MXFP4_VALUE_BYTES), np.uint8)
    blocks[..., 0] = exponents[:, rows]
    # Byte 0 is the exponent. The checkpoint's low nibbles hold the even values, and its high nibbles the odd ones.
    blocks[..., 1::2] = (first_half & 0x0F) | (second_half << 4)
    blocks[..., 2::2] = (first_half >> 4) | (second_half & 0xF0)
    return blocks
