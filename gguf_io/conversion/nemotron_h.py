"""Nemotron 3's mixtures, in which each layer is Mamba-2, attention, experts or a dense feed-forward block."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copied
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.json_config import JsonConfig

# The letters of `hybrid_override_pattern`, for the names that newer configurations have in its place.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "moe": "E", "mlp": "-"}
_SIZES = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")


class NemotronH(ModelConverter):
    architecture = "nemotron_h_moe"
    activation = ("mlp_hidden_act", "relu2")
    ends = "model.embeddings", "model.norm_f"
    ignored = r"mtp\..*"

    def __init__(self, config: JsonConfig) -> None:
        named = "".join(_LETTERS.get(str(kind), "?") for kind in config.get("layers_block_type", list, []))
        self._kinds = named or config.get("hybrid_override_pattern", str, "")
        if not re.fullmatch(r"[M*E-]{1,4096}", self._kinds) or "E" not in self._kinds:
            raise config.fault("only models with experts, beside layers of Mamba, attention or feed-forward, convert")
        super().__init__(JsonConfig(config.path, config.values | {"num_hidden_layers": len(self._kinds)}))
        self._sizes, self._experts = [config.size(key) for key in _SIZES], Experts.read(self)
        self._narrow = config.get("moe_latent_size", int, 0) and config.size("moe_latent_size")
        self._shared = config.size("moe_shared_expert_intermediate_size")

    def renamed(self, name: str) -> str:
        name = re.sub(r"^backbone\.", "model.", name).replace(".embedding.", ".embeddings.")
        return re.sub(r"\.mixer(?=\.[qkvo]_proj)", ".self_attn", name)

    def hyperparameters(self) -> dict[str, Any]:
        (groups, heads, state, size, taps), config = self._sizes, self.config
        widths = {"E": self._experts.width, "-": config.size("intermediate_size")}
        epsilon = config.positive_number("layer_norm_epsilon", 1e-5)
        return {
            **super().hyperparameters(),
            **self._experts.routing_keys(config),
            **({"moe_latent_size": self._narrow} if self._narrow else {}),
            "feed_forward_length": [widths.get(kind, 0) for kind in self._kinds],
            "attention.head_count_kv": [self.n_kv_heads * (kind == "*") for kind in self._kinds],
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.layer_norm_epsilon": epsilon,
            "expert_shared_feed_forward_length": self._shared,
            "ssm.group_count": groups,
            "ssm.time_step_rank": heads,
            "ssm.state_size": state,
            "ssm.inner_size": heads * size,
            "ssm.conv_kernel": taps,
        }

    def block(self, index: int) -> Iterator[TensorRule]:
        yield self.norm("attn_norm", "norm")
        kinds = {"M": self._mamba, "*": self.projections, "E": self._mixture, "-": self.feed_forward}
        yield from kinds[self._kinds[index]](index)

    def dense(self, index: int, width: int, source: str = "mixer", suffix: str = "") -> Iterator[TensorRule]:
        yield from self.linear(index, f"ffn_up{suffix}", f"{source}.up_proj", (width, self.width))
        yield from self.linear(index, f"ffn_down{suffix}", f"{source}.down_proj", (self.width, width))

    def _mixture(self, index: int) -> Iterator[TensorRule]:
        experts, width = self._experts, self._narrow or self.width
        yield from experts.router(self, index, "mixer.gate")
        yield experts.stacked(self, index, "up", "mixer.experts", "up_proj", (experts.width, width))
        yield experts.stacked(self, index, "down", "mixer.experts", "down_proj", (width, experts.width))
        yield from self.dense(index, self._shared, "mixer.shared_experts", "_shexp")
        if self._narrow:
            yield from self.linear(index, "ffn_latent_down", "mixer.fc1_latent_proj", (width, self.width))
            yield from self.linear(index, "ffn_latent_up", "mixer.fc2_latent_proj", (self.width, width))

    def _mamba(self, index: int) -> Iterator[TensorRule]:
        groups, heads, state, size, taps = self._sizes
        values, channels = heads * size, heads * size + 2 * groups * state
        yield from self.linear(index, "ssm_in", "mixer.in_proj", (values + channels + heads, self.width))
        yield from self.linear(index, "ssm_out", "mixer.out_proj", (self.width, values))
        yield copied("ssm_dt.bias", "mixer.dt_bias", (heads,))
        if self.has(index, "mixer.conv1d.bias"):
            yield copied("ssm_conv1d.bias", "mixer.conv1d.bias", (channels,))
        for name, shape, source, stored, change in (
            ("conv1d.weight", (channels, taps), "conv1d.weight", (channels, 1, taps), np.asarray),
            ("a", (heads, 1), "A_log", (heads,), lambda logs: -np.exp(logs.astype(np.float32))),
            ("d", (heads, 1), "D", (heads,), np.asarray),
            ("norm.weight", (groups, values // groups), "norm.weight", (values,), np.asarray),
        ):
            yield TensorRule(f"ssm_{name}", shape, {f"mixer.{source}": stored}, change, "f32")
