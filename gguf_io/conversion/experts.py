"""The tensors of a mixture of experts, which checkpoints hold one by one or stacked."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.converter import ModelConverter, Shape, TensorRule, copied
from gguf_io.conversion.json_config import JsonConfig

_MOST_EXPERTS = 1 << 12


class Experts(NamedTuple):
    total: int
    used: int
    width: int

    @classmethod
    def read(
        cls, converter: ModelConverter, used: str = "num_experts_per_tok", width: str = "moe_intermediate_size"
    ) -> "Experts":
        config = converter.config
        count = config.size(next(filter(config.values.get, ("num_local_experts", "n_routed_experts")), "num_experts"))
        experts = cls(count, config.size(used), config.size(width))
        if not experts.used <= count <= _MOST_EXPERTS:
            raise config.fault(f"a token goes to {experts.used} of {count} experts; at most {_MOST_EXPERTS} convert")
        return experts

    @property
    def keys(self) -> dict[str, Any]:
        return {"expert_count": self.total, "expert_used_count": self.used, "expert_feed_forward_length": self.width}

    def routing_keys(self, config: JsonConfig, sigmoid: bool = True) -> dict[str, Any]:
        """Of the mixtures that came from DeepSeek's."""
        grouped = config.get("topk_method", str, "") != "greedy"
        return self.keys | {
            "expert_gating_func": 1 + sigmoid,
            "expert_weights_norm": config.get("norm_topk_prob", bool, sigmoid),
            "expert_weights_scale": config.positive_number("routed_scaling_factor", 1.0),
            "expert_group_count": config.size("n_group", 1) if grouped else 1,
            "expert_group_used_count": config.size("topk_group", 1) if grouped else 1,
            "expert_shared_count": config.get("n_shared_experts", int, 1) and config.size("n_shared_experts", 1),
        }

    def router(self, converter: ModelConverter, index: int, source: str) -> Iterator[TensorRule]:
        # As in llama.cpp, it stays exact: a small error here sends a token to another expert.
        yield from converter.linear(index, "ffn_gate_inp", source, (self.total, converter.width), type="f32")
        if converter.has(index, biases := f"{source}.e_score_correction_bias"):
            yield copied("exp_probs_b.bias", biases, (self.total,))

    def stacked(
        self, converter: ModelConverter, index: int, name: str, source: str, part: str, shape: Shape
    ) -> TensorRule:
        if converter.has(index, f"{source}.{part}"):
            return copied(f"ffn_{name}_exps.weight", f"{source}.{part}", (self.total, *shape))
        each = {f"{source}.{expert}.{part}.weight": shape for expert in range(self.total)}
        return TensorRule(f"ffn_{name}_exps.weight", (self.total, *shape), each, lambda *matrices: np.stack(matrices))

    def tensors(
        self,
        converter: ModelConverter,
        index: int,
        source: str,
        parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Iterator[TensorRule]:
        up, down = (self.total, self.width, converter.width), (self.total, converter.width, self.width)
        if converter.has(index, f"{source}.gate_up_proj"):
            both = {f"{source}.gate_up_proj": (self.total, 2 * self.width, converter.width)}
            yield TensorRule("ffn_gate_exps.weight", up, both, lambda stacked: stacked[:, : self.width])
            yield TensorRule("ffn_up_exps.weight", up, both, lambda stacked: stacked[:, self.width :])
            yield copied("ffn_down_exps.weight", f"{source}.down_proj", down)
            return
        for name, part, shape in zip(("gate", "up", "down"), parts, (up, up, down), strict=True):
            yield self.stacked(converter, index, name, source, part, shape[1:])
