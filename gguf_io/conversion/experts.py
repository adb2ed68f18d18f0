"""The tensors of a mixture of experts, which checkpoints hold one by one or stacked."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.family import Family, TensorRule, copied

_MOST_EXPERTS = 1 << 12


class Experts(NamedTuple):
    total: int
    used: int
    width: int

    @classmethod
    def read(cls, family: Family, used: str = "num_experts_per_tok", width: str = "moe_intermediate_size") -> "Experts":
        config = family.config
        count = config.size("num_local_experts" if config.values.get("num_local_experts") else "num_experts")
        experts = cls(count, config.size(used), config.size(width))
        if not experts.used <= count <= _MOST_EXPERTS:
            raise config.fault(f"a token goes to {experts.used} of {count} experts; at most {_MOST_EXPERTS} convert")
        return experts

    @property
    def keys(self) -> dict[str, Any]:
        return {"expert_count": self.total, "expert_used_count": self.used, "expert_feed_forward_length": self.width}

    def router(self, family: Family, index: int, source: str) -> Iterator[TensorRule]:
        # As in llama.cpp, it stays exact: a small error here sends a token to another expert.
        return family.linear(index, "ffn_gate_inp", source, (self.total, family.width), type="f32")

    def tensors(
        self, family: Family, index: int, source: str, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    ) -> Iterator[TensorRule]:
        up, down = (self.total, self.width, family.width), (self.total, family.width, self.width)
        if family.has(index, f"{source}.gate_up_proj"):
            both = {f"{source}.gate_up_proj": (self.total, 2 * self.width, family.width)}
            yield TensorRule("ffn_gate_exps.weight", up, both, lambda stacked: stacked[:, : self.width])
            yield TensorRule("ffn_up_exps.weight", up, both, lambda stacked: stacked[:, self.width :])
            yield copied("ffn_down_exps.weight", f"{source}.down_proj", down)
            return
        for name, part, shape in zip(("gate", "up", "down"), parts, (up, up, down), strict=True):
            each = {f"{source}.{expert}.{part}.weight": shape[1:] for expert in range(self.total)}
            yield TensorRule(f"ffn_{name}_exps.weight", shape, each, lambda *matrices: np.stack(matrices))
