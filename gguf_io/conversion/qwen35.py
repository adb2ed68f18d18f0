"""Converts Qwen 3.5 and 3.6, dense or mixture of experts (MoE), and Qwen3-Next to GGUF.

In these hybrid models most layers are recurrent (Gated DeltaNet), and the others have full attention with an output
gate. GGUF stores the recurrent layers under Mamba's `ssm` names. A multi-token prediction (MTP) head is converted too.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copy_rule, negative_exp, plus_one
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.qwen import check_qwen_moe
from gguf_io.conversion.rope import read_mrope_sections

# This maps the names under Qwen's "mtp." to DeepSeek's names for the same tensors, which the base class expects.
_MTP_NAMES = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "norm.": "shared_head.norm.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
}


class _DeltaNetSizes(NamedTuple):
    """The sizes of a Gated DeltaNet layer. Queries have as many heads as keys, and several value heads share each."""

    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def qk_size(self) -> int:
        """Number of values in a token's queries and keys together."""
        return 2 * self.n_key_heads * self.key_dim

    @property
    def v_size(self) -> int:
        return self.n_value_heads * self.value_dim


class Qwen35(ModelConverter):
    """Converts the dense Qwen 3.5 and 3.6."""

    architecture = "qwen35"
    config_defaults: ClassVar[dict[str, Any]] = {"head_dim": 256, "partial_rotary_factor": 0.25}
    layer_norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }
    norm_transform = staticmethod(plus_one)
    has_qk_norm = True
    supports_mtp = True

    def normalize_name(self, name: str) -> str:
        short_name = name.removeprefix("model.")
        for qwen_name, deepseek_name in _MTP_NAMES.items():
            prefix = f"mtp.{qwen_name}"
            if short_name.startswith(prefix):
                return f"model.layers.{self.n_layers}.{deepseek_name}{short_name.removeprefix(prefix)}"
        return super().normalize_name(name)

    @cached_property
    def _is_recurrent(self) -> list[bool]:
        return self.layers_of_type("linear_attention", self.config.positive_int("full_attention_interval", 4))

    @cached_property
    def _sizes(self) -> _DeltaNetSizes:
        sizes = _DeltaNetSizes(
            n_key_heads=self.config.positive_int("linear_num_key_heads"),
            n_value_heads=self.config.positive_int("linear_num_value_heads"),
            key_dim=self.config.positive_int("linear_key_head_dim"),
            value_dim=self.config.positive_int("linear_value_head_dim"),
            conv_kernel=self.config.positive_int("linear_conv_kernel_dim"),
        )
        if sizes.n_value_heads % sizes.n_key_heads:
            raise self.config.error(
                f"{sizes.n_value_heads} value heads do not divide among {sizes.n_key_heads} key heads"
            )
        return sizes

    def hyperparameters(self) -> dict[str, Any]:
        sizes = self._sizes
        # An MTP head follows the last layer, and always has full attention.
        with_mtp_head = [*self._is_recurrent, False]
        return super().hyperparameters() | {
            "rope.dimension_sections": read_mrope_sections(self.config, default=[11, 11, 10]),
            "attention.recurrent_layers": with_mtp_head if self.has_mtp_head else self._is_recurrent,
            "full_attention_interval": with_mtp_head.index(False) + 1,
            "ssm.group_count": sizes.n_key_heads,
            "ssm.time_step_rank": sizes.n_value_heads,
            "ssm.state_size": sizes.key_dim,
            "ssm.inner_size": sizes.v_size,
            "ssm.conv_kernel": sizes.conv_kernel,
        }

    def attention(self, layer: int) -> Iterator[TensorRule]:
        if layer < self.n_layers and self._is_recurrent[layer]:
            return self._delta_net()
        return self.attention_projections(layer, has_output_gate=True)

    def _reorder_value_heads(self, tensor: np.ndarray, start: int = 0, axis: int = 0) -> np.ndarray:
        """Reorder the value heads, which lie along `axis` from index `start` on.

        A checkpoint has all value heads of one key head side by side. GGUF has the first value head of every key head,
        then the second of every key head, and so on.
        """
        n_key_heads = self._sizes.n_key_heads
        order = np.arange(tensor.shape[axis])
        by_key_head = order[start:].reshape(n_key_heads, self._sizes.n_value_heads // n_key_heads, -1)
        order[start:] = by_key_head.swapaxes(0, 1).ravel()
        return tensor.take(order, axis)

    def _delta_net(self) -> Iterator[TensorRule]:
        sizes = self._sizes
        n_heads = sizes.n_value_heads
        qkv_size = sizes.qk_size + sizes.v_size
        reorder = self._reorder_value_heads
        reorder_qkv = partial(reorder, start=sizes.qk_size)
        reorder_columns = partial(reorder, axis=1)
        for name, source, shape, transform in (
            ("attn_qkv.weight", "in_proj_qkv.weight", (qkv_size, self.hidden_size), reorder_qkv),
            ("attn_gate.weight", "in_proj_z.weight", (sizes.v_size, self.hidden_size), reorder),
            ("ssm_beta.weight", "in_proj_b.weight", (n_heads, self.hidden_size), reorder),
            ("ssm_alpha.weight", "in_proj_a.weight", (n_heads, self.hidden_size), reorder),
            ("ssm_dt.bias", "dt_bias", (n_heads,), reorder),
            ("ssm_a", "A_log", (n_heads,), lambda a_log: negative_exp(reorder(a_log))),
            ("ssm_norm.weight", "norm.weight", (sizes.value_dim,), np.asarray),
            ("ssm_out.weight", "out_proj.weight", (self.hidden_size, sizes.v_size), reorder_columns),
        ):
            yield copy_rule(name, f"linear_attn.{source}", shape, transform)
        conv_source = {"linear_attn.conv1d.weight": (qkv_size, 1, sizes.conv_kernel)}
        yield TensorRule("ssm_conv1d.weight", (qkv_size, sizes.conv_kernel), conv_source, reorder_qkv, "f32")


class Qwen35Moe(Qwen35):
    """Every layer of this model has routed experts, and one shared expert with a gate of its own."""

    architecture = "qwen35moe"
    config_defaults: ClassVar[dict[str, Any]] = Qwen35.config_defaults | {"intermediate_size": 512}

    @property
    def _shared_ffn_size(self) -> int:
        return self.config.positive_int("shared_expert_intermediate_size")

    def hyperparameters(self) -> dict[str, Any]:
        keys = super().hyperparameters() | Experts(self).size_keys()
        keys["expert_shared_feed_forward_length"] = self._shared_ffn_size
        return keys

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        experts = Experts(self)
        yield from experts.router(layer, "mlp.gate")
        yield from experts.tensors(layer, "mlp.experts")
        yield from self.mlp(layer, self._shared_ffn_size, "mlp.shared_expert", "_shexp")
        gate_source = {"mlp.shared_expert_gate.weight": (1, self.hidden_size)}
        yield TensorRule("ffn_gate_inp_shexp.weight", (self.hidden_size,), gate_source, np.ravel)


class Qwen3Next(Qwen35Moe):
    """Qwen3-Next has plain RoPE and fused DeltaNet projections. Its value heads keep the checkpoint's order."""

    architecture = "qwen3next"

    def hyperparameters(self) -> dict[str, Any]:
        check_qwen_moe(self, default_norm_topk_prob=True)
        keys = super().hyperparameters()
        del keys["rope.dimension_sections"]
        return keys

    def _delta_net(self) -> Iterator[TensorRule]:
        sizes = self._sizes
        n_heads = sizes.n_value_heads
        qkv_size = sizes.qk_size + sizes.v_size

        # The fused matrix has the rows of one key head together: its query, its key, its values and their gates.
        n_fused_rows = qkv_size + sizes.v_size
        rows_by_key_head = np.arange(n_fused_rows).reshape(sizes.n_key_heads, -1)
        boundaries = np.cumsum([sizes.key_dim, sizes.key_dim, sizes.v_size // sizes.n_key_heads])
        q_rows, k_rows, v_rows, gate_rows = (rows.ravel() for rows in np.split(rows_by_key_head, boundaries, axis=1))
        qkv_rows = np.concatenate([q_rows, k_rows, v_rows])
        fused = {"linear_attn.in_proj_qkvz.weight": (n_fused_rows, self.hidden_size)}
        yield TensorRule("attn_qkv.weight", (qkv_size, self.hidden_size), fused, lambda qkvz: qkvz[qkv_rows])
        yield TensorRule("attn_gate.weight", (sizes.v_size, self.hidden_size), fused, lambda qkvz: qkvz[gate_rows])

        yield copy_rule("ssm_ba.weight", "linear_attn.in_proj_ba.weight", (2 * n_heads, self.hidden_size))
        yield copy_rule("ssm_dt.bias", "linear_attn.dt_bias", (n_heads,))
        yield copy_rule("ssm_a", "linear_attn.A_log", (n_heads,), negative_exp)
        yield copy_rule("ssm_norm.weight", "linear_attn.norm.weight", (sizes.value_dim,))
        yield copy_rule("ssm_out.weight", "linear_attn.out_proj.weight", (self.hidden_size, sizes.v_size))
        conv_source = {"linear_attn.conv1d.weight": (qkv_size, 1, sizes.conv_kernel)}
        yield TensorRule("ssm_conv1d.weight", (qkv_size, sizes.conv_kernel), conv_source, np.asarray, "f32")
