"""gpt-oss, with its experts in MXFP4 as they are published, or in floating point."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copied
from gguf_io.conversion.experts import Experts


class GptOss(ModelConverter):
    architecture = "gpt-oss"
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 64, "rope_theta": 150000.0, "rms_norm_eps": 1e-5}
    norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }
    quantization = "mxfp4"

    def _experts(self) -> Experts:
        return Experts.read(self, width="intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        for key, value in (("swiglu_limit", 7.0), ("swiglu_alpha", 1.702)):
            if self.config.positive_number(key, value) != value:
                raise self.config.fault(f"GGUF can only describe a {key} of {value}")
        return super().hyperparameters() | self.windows(period=2) | self._experts().keys

    def attention(self, index: int) -> Iterator[TensorRule]:
        yield from self.projections(index)
        yield copied("attn_sinks.weight", "self_attn.sinks", (self.n_heads,))

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        count, _, width = experts = self._experts()
        yield from experts.router(self, index, "mlp.router")
        # The rows of gate and up take turns.
        for name, part, picked, (rows, stored_rows, columns) in (
            ("gate", "gate_up_proj", np.s_[:, ::2], (width, 2 * width, self.width)),
            ("up", "gate_up_proj", np.s_[:, 1::2], (width, 2 * width, self.width)),
            ("down", "down_proj", np.s_[:, :], (self.width, self.width, width)),
        ):
            source, shape, pick = f"mlp.experts.{part}", (count, rows, columns), itemgetter(picked)
            yield TensorRule(f"ffn_{name}_exps.bias", shape[:2], {f"{source}_bias": (count, stored_rows)}, pick, "f32")
            if self.has(index, f"{source}_blocks"):
                blocks = count, stored_rows, columns // 32
                sources = {f"{source}_scales": blocks, f"{source}_blocks": (*blocks, 16)}
                yield TensorRule(f"ffn_{name}_exps.weight", shape, sources, partial(_mxfp4, pick), "mxfp4")
            else:
                sources = {source: (count, columns, stored_rows)}
                yield TensorRule(f"ffn_{name}_exps.weight", shape, sources, partial(_transposed, pick))


def _transposed(pick: Any, experts: np.ndarray) -> np.ndarray:
    return pick(experts.swapaxes(1, 2))


def _mxfp4(pick: Any, exponents: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A checkpoint's byte holds two neighbours, and GGUF's holds values j and j + 16."""
    first, second = np.split(pick(pairs), 2, axis=-1)
    blocks = np.empty((*first.shape[:-1], 17), np.uint8)
    blocks[..., 0] = pick(exponents)
    blocks[..., 1::2], blocks[..., 2::2] = first & 15 | second << 4, first >> 4 | second & 240
    return blocks
