"""Qwen 3.5 and 3.6, dense and mixture, and Qwen3-Next, each with its draft head."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copied, plus_one
from gguf_io.conversion.experts import Experts

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_HEAD_NAMES = {"layers.0.": "", "fc.": "eh_proj.", "norm.": "shared_head.norm."}
_HEAD_NAMES |= {"pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}


class Qwen35(ModelConverter):
    architecture = "qwen35"
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 256, "partial_rotary_factor": 0.25}
    norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }
    norm_change = staticmethod(plus_one)
    head_norms = True
    may_have_head = True

    def renamed(self, name: str) -> str:
        for theirs, ours in _HEAD_NAMES.items():
            if (plain := name.removeprefix("model.")).startswith(f"mtp.{theirs}"):
                return f"model.layers.{self.n_layers}.{ours}{plain.removeprefix(f'mtp.{theirs}')}"
        return super().renamed(name)

    @cached_property
    def _recurrent(self) -> list[bool]:
        return self.layer_kinds("linear_attention", self.config.size("full_attention_interval", 4))

    @cached_property
    def _sizes(self) -> list[int]:
        sizes = [self.config.size(f"linear_{key}") for key in _SIZES]
        if sizes[1] % sizes[0]:
            raise self.config.fault(f"{sizes[1]} value heads do not divide among {sizes[0]} key heads")
        return sizes

    def hyperparameters(self) -> dict[str, Any]:
        key_heads, value_heads, key_size, value_size, taps = self._sizes
        sections = self.config.section("rope_parameters").get("mrope_section", list, [11, 11, 10])
        if len(sections) != 3 or not all(type(size) is int and 0 <= size < 1 << 16 for size in sections):
            raise self.config.fault("mrope_section should be three whole numbers")
        return super().hyperparameters() | {
            "rope.dimension_sections": [*sections, 0],
            "attention.recurrent_layers": self._recurrent + [False] * self.has_head,
            "full_attention_interval": [*self._recurrent, False].index(False) + 1,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.state_size": key_size,
            "ssm.inner_size": value_heads * value_size,
            "ssm.conv_kernel": taps,
        }

    def attention(self, index: int) -> Iterator[TensorRule]:
        is_recurrent = index < self.n_layers and self._recurrent[index]
        return self._delta_net() if is_recurrent else self.projections(index, queries_a_head=2)

    def _delta_net(self) -> Iterator[TensorRule]:
        key_heads, heads, key_size, value_size, taps = self._sizes
        values, keys, width = heads * value_size, 2 * key_heads * key_size, self.width

        def dealt(tensor: np.ndarray, first: int = 0, axis: int = 0) -> np.ndarray:
            """A checkpoint has each key head's value heads side by side, and GGUF deals them out in turn."""
            order = np.arange(tensor.shape[axis])
            order[first:] = order[first:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()
            return tensor.take(order, axis)

        for name, source, shape, change in (
            ("attn_qkv.weight", "in_proj_qkv.weight", (keys + values, width), partial(dealt, first=keys)),
            ("attn_gate.weight", "in_proj_z.weight", (values, width), dealt),
            ("ssm_beta.weight", "in_proj_b.weight", (heads, width), dealt),
            ("ssm_alpha.weight", "in_proj_a.weight", (heads, width), dealt),
            ("ssm_dt.bias", "dt_bias", (heads,), dealt),
            ("ssm_a", "A_log", (heads,), lambda logs: -np.exp(dealt(logs).astype(np.float32))),
            ("ssm_norm.weight", "norm.weight", (value_size,), np.asarray),
            ("ssm_out.weight", "out_proj.weight", (width, values), partial(dealt, axis=1)),
        ):
            yield copied(name, f"linear_attn.{source}", shape, change)
        stored = {"linear_attn.conv1d.weight": (keys + values, 1, taps)}
        yield TensorRule("ssm_conv1d.weight", (keys + values, taps), stored, partial(dealt, first=keys), "f32")


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {"intermediate_size": 512}

    def hyperparameters(self) -> dict[str, Any]:
        shared = {"expert_shared_feed_forward_length": self.config.size("shared_expert_intermediate_size")}
        return super().hyperparameters() | Experts.read(self).keys | shared

    def feed_forward(self, index: int) -> Iterator[TensorRule]:
        yield from Experts.read(self).router(self, index, "mlp.gate")
        yield from Experts.read(self).tensors(self, index, "mlp.experts")
        yield from self.dense(index, self.config.size("shared_expert_intermediate_size"), "mlp.shared_expert", "_shexp")
        gate = {"mlp.shared_expert_gate.weight": (1, self.width)}
        yield TensorRule("ffn_gate_inp_shexp.weight", (self.width,), gate, np.ravel)


class Qwen3Next(Qwen35Moe):
    architecture = "qwen3next"

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("mlp_only_layers")
        if not self.config.get("norm_topk_prob", bool, True) or self.config.size("decoder_sparse_step", 1) != 1:
            raise self.config.fault("only mixtures with norm_topk_prob and a decoder_sparse_step of 1 convert")
        return {key: value for key, value in super().hyperparameters().items() if key != "rope.dimension_sections"}

    def _delta_net(self) -> Iterator[TensorRule]:
        key_heads, heads, key_size, value_size, taps = self._sizes
        values, keys, width = heads * value_size, 2 * key_heads * key_size, self.width
        # The checkpoint has a key head's query, key, values and gates together.
        by_head = np.arange(keys + 2 * values).reshape(key_heads, -1)
        parts = [part.ravel() for part in np.split(by_head, np.cumsum([key_size, key_size, values // key_heads]), 1)]
        fused = {"linear_attn.in_proj_qkvz.weight": (keys + 2 * values, width)}
        for name, rows in (("attn_qkv", np.concatenate(parts[:3])), ("attn_gate", parts[3])):
            yield TensorRule(f"{name}.weight", (len(rows), width), fused, partial(np.take, indices=rows, axis=0))
        yield copied("ssm_ba.weight", "linear_attn.in_proj_ba.weight", (2 * heads, width))
        yield copied("ssm_dt.bias", "linear_attn.dt_bias", (heads,))
        yield copied("ssm_a", "linear_attn.A_log", (heads,), lambda logs: -np.exp(logs.astype(np.float32)))
        yield copied("ssm_norm.weight", "linear_attn.norm.weight", (value_size,))
        yield copied("ssm_out.weight", "linear_attn.out_proj.weight", (width, values))
        stored = {"linear_attn.conv1d.weight": (keys + values, 1, taps)}
        yield TensorRule("ssm_conv1d.weight", (keys + values, taps), stored, np.asarray, "f32")
