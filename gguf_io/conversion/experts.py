"""Converts the router and the experts of a mixture-of-experts (MoE) layer.

GGUF stacks one matrix of all experts into a tensor of shape [n_experts, outputs, inputs]. A checkpoint holds them
either stacked too, or as a tensor for each expert. A rule says how to build one GGUF tensor, and `source` is the
checkpoint's name for the module that it comes from.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gguf_io.conversion.converter import ModelConverter, Shape, TensorRule, copy_rule

_MAX_EXPERTS = 4096
# These are values of `expert_gating_func`.
_SOFTMAX_GATING = 1
_SIGMOID_GATING = 2


class Experts:
    """Reads the sizes of a model's MoE layers, and yields their rules. Names are relative to the layer."""

    def __init__(
        self,
        converter: ModelConverter,
        n_used_key: str = "num_experts_per_tok",
        size_key: str = "moe_intermediate_size",
    ) -> None:
        self._converter = converter
        config = converter.config
        count_keys = [key for key in ("num_local_experts", "n_routed_experts") if config.values.get(key)]
        self.n_experts = config.positive_int(count_keys[0] if count_keys else "num_experts")
        self.n_used = config.positive_int(n_used_key)
        self.ffn_size = config.positive_int(size_key)
        if not self.n_used <= self.n_experts <= _MAX_EXPERTS:
            raise config.error(
                f"a token goes to {self.n_used} of {self.n_experts} experts; at most {_MAX_EXPERTS} convert"
            )

    @property
    def n_shared(self) -> int:
        """Number of experts that every token passes through, in a model that routes as DeepSeek's do."""
        return self._converter.config.non_negative_int("n_shared_experts", 1)

    def size_keys(self) -> dict[str, Any]:
        """Return the hyperparameters that every MoE model has."""
        return {
            "expert_count": self.n_experts,
            "expert_used_count": self.n_used,
            "expert_feed_forward_length": self.ffn_size,
        }

    def deepseek_keys(self, sigmoid_gating: bool = True) -> dict[str, Any]:
        """Return the hyperparameters of a model that routes as DeepSeek's do, with groups and shared experts."""
        config = self._converter.config
        has_groups = config.get("topk_method", str, "") != "greedy"
        return self.size_keys() | {
            "expert_gating_func": _SIGMOID_GATING if sigmoid_gating else _SOFTMAX_GATING,
            "expert_weights_norm": config.get("norm_topk_prob", bool, sigmoid_gating),
            "expert_weights_scale": config.positive_number("routed_scaling_factor", 1.0),
            "expert_group_count": config.positive_int("n_group", 1) if has_groups else 1,
            "expert_group_used_count": config.positive_int("topk_group", 1) if has_groups else 1,
            "expert_shared_count": self.n_shared,
        }

    def router(self, layer: int, source: str) -> Iterator[TensorRule]:
        # As in llama.cpp, the router stays in F32, because a small error sends a token to another expert.
        shape = (self.n_experts, self._converter.hidden_size)
        yield from self._converter.linear(layer, "ffn_gate_inp", source, shape, type="f32")
        bias = f"{source}.e_score_correction_bias"
        if self._converter.has_source(layer, bias):
            yield copy_rule("exp_probs_b.bias", bias, (self.n_experts,))

    def tensors(
        self, layer: int, source: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
    ) -> Iterator[TensorRule]:
        """Yield the experts' three matrices, which the checkpoint calls `gate`, `up` and `down`."""
        hidden_size = self._converter.hidden_size
        up_shape = (self.ffn_size, hidden_size)
        down_shape = (hidden_size, self.ffn_size)
        if self._converter.has_source(layer, f"{source}.gate_up_proj"):
            # In a fused tensor, each expert has all its gate rows and then all its up rows.
            fused = {f"{source}.gate_up_proj": (self.n_experts, 2 * self.ffn_size, hidden_size)}
            shape = (self.n_experts, *up_shape)
            yield TensorRule("ffn_gate_exps.weight", shape, fused, lambda gate_up: gate_up[:, : self.ffn_size])
            yield TensorRule("ffn_up_exps.weight", shape, fused, lambda gate_up: gate_up[:, self.ffn_size :])
            yield copy_rule("ffn_down_exps.weight", f"{source}.down_proj", (self.n_experts, *down_shape))
        else:
            yield self.stacked(layer, "ffn_gate_exps.weight", source, gate, up_shape)
            yield self.stacked(layer, "ffn_up_exps.weight", source, up, up_shape)
            yield self.stacked(layer, "ffn_down_exps.weight", source, down, down_shape)

    def stacked(self, layer: int, name: str, source: str, matrix: str, shape: Shape) -> TensorRule:
        """Return the rule that stacks the `matrix` of every expert. `shape` is that of one expert's."""
        stacked_shape = (self.n_experts, *shape)
        if self._converter.has_source(layer, f"{source}.{matrix}"):
            return copy_rule(name, f"{source}.{matrix}", stacked_shape)
        sources = {f"{source}.{expert}.{matrix}.weight": shape for expert in range(self.n_experts)}
        return TensorRule(name, stacked_shape, sources, lambda *matrices: np.stack(matrices))
