"""Converts Nemotron 3's hybrid mixture-of-experts (MoE) models to GGUF."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copy_rule, negative_exp
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.json_config import JsonConfig

# `hybrid_override_pattern` in config.json has one of these letters for each layer.
_MAMBA = "M"
_ATTENTION = "*"
_MOE = "E"
_MLP = "-"
# Newer configurations have a list of names, `layers_block_type`, in its place.
_LETTERS = {
    "linear_attention": _MAMBA,
    "mamba": _MAMBA,
    "full_attention": _ATTENTION,
    "attention": _ATTENTION,
    "moe": _MOE,
    "mlp": _MLP,
}


class NemotronH(ModelConverter):
    """Each layer is a norm and one "mixer": Mamba-2, attention, experts or a dense feed-forward network."""

    architecture = "nemotron_h_moe"
    activation_key = "mlp_hidden_act"
    activations = ("relu2",)
    embedding_source = "model.embeddings"
    output_norm_source = "model.norm_f"
    ignored_sources = r"mtp\..*"

    def __init__(self, config: JsonConfig) -> None:
        listed = "".join(_LETTERS.get(str(name), "?") for name in config.get("layers_block_type", list, []))
        self._layer_types = listed or config.get("hybrid_override_pattern", str, "")
        if not re.fullmatch(r"[M*E-]{1,4096}", self._layer_types) or _MOE not in self._layer_types:
            raise config.error("only models with experts, beside layers of Mamba, attention or feed-forward, convert")
        super().__init__(config.with_overrides({"num_hidden_layers": len(self._layer_types)}))
        self._n_groups = config.positive_int("n_groups")
        self._n_mamba_heads = config.positive_int("mamba_num_heads")
        self._state_size = config.positive_int("ssm_state_size")
        self._inner_size = self._n_mamba_heads * config.positive_int("mamba_head_dim")
        self._conv_kernel = config.positive_int("conv_kernel")
        self._experts = Experts(self)
        # If this is not 0, the hidden state is projected down to this size for the routed experts.
        self._latent_size = config.non_negative_int("moe_latent_size")
        self._shared_ffn_size = config.positive_int("moe_shared_expert_intermediate_size")

    def normalize_name(self, name: str) -> str:
        name = re.sub(r"^backbone\.", "model.", name)
        name = name.replace(".embedding.", ".embeddings.")
        return re.sub(r"\.mixer(?=\.[qkvo]_proj)", ".self_attn", name)

    def hyperparameters(self) -> dict[str, Any]:
        ffn_sizes = {_MOE: self._experts.ffn_size, _MLP: self.config.positive_int("intermediate_size")}
        epsilon = self.config.positive_number("layer_norm_epsilon", 1e-5)
        keys = super().hyperparameters() | self._experts.deepseek_keys()
        if self._latent_size:
            keys["moe_latent_size"] = self._latent_size
        # GGUF tells the types of layers apart by the zeros in these two lists. A Mamba layer has a zero in both.
        return keys | {
            "feed_forward_length": [ffn_sizes.get(letter, 0) for letter in self._layer_types],
            "attention.head_count_kv": [self.n_kv_heads if letter == _ATTENTION else 0 for letter in self._layer_types],
            "attention.layer_norm_rms_epsilon": epsilon,
            "attention.layer_norm_epsilon": epsilon,
            "expert_shared_feed_forward_length": self._shared_ffn_size,
            "ssm.group_count": self._n_groups,
            "ssm.time_step_rank": self._n_mamba_heads,
            "ssm.state_size": self._state_size,
            "ssm.inner_size": self._inner_size,
            "ssm.conv_kernel": self._conv_kernel,
        }

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        yield self.norm("attn_norm", "norm")
        mixers = {_MAMBA: self._mamba, _ATTENTION: self.attention, _MOE: self._moe, _MLP: self.feed_forward}
        mixer = mixers[self._layer_types[layer]]
        yield from mixer(layer)

    def mlp(self, layer: int, ffn_size: int, source: str = "mixer", suffix: str = "") -> Iterator[TensorRule]:
        """Yield a feed-forward network, which in this model has no gate."""
        yield from self.linear(layer, f"ffn_up{suffix}", f"{source}.up_proj", (ffn_size, self.hidden_size))
        yield from self.linear(layer, f"ffn_down{suffix}", f"{source}.down_proj", (self.hidden_size, ffn_size))

    def _moe(self, layer: int) -> Iterator[TensorRule]:
        experts = self._experts
        input_size = self._latent_size or self.hidden_size
        yield from experts.router(layer, "mixer.gate")
        yield experts.stacked(layer, "ffn_up_exps.weight", "mixer.experts", "up_proj", (experts.ffn_size, input_size))
        yield experts.stacked(
            layer, "ffn_down_exps.weight", "mixer.experts", "down_proj", (input_size, experts.ffn_size)
        )
        yield from self.mlp(layer, self._shared_ffn_size, "mixer.shared_experts", "_shexp")
        if self._latent_size:
            yield from self.linear(layer, "ffn_latent_down", "mixer.fc1_latent_proj", (input_size, self.hidden_size))
            yield from self.linear(layer, "ffn_latent_up", "mixer.fc2_latent_proj", (self.hidden_size, input_size))

    def _mamba(self, layer: int) -> Iterator[TensorRule]:
        n_heads = self._n_mamba_heads
        # The convolution runs over x, B and C. The input projection also gives the gate z, and dt for each head.
        n_channels = self._inner_size + 2 * self._n_groups * self._state_size
        in_size = self._inner_size + n_channels + n_heads
        yield from self.linear(layer, "ssm_in", "mixer.in_proj", (in_size, self.hidden_size))
        yield from self.linear(layer, "ssm_out", "mixer.out_proj", (self.hidden_size, self._inner_size))
        yield copy_rule("ssm_dt.bias", "mixer.dt_bias", (n_heads,))
        if self.has_source(layer, "mixer.conv1d.bias"):
            yield copy_rule("ssm_conv1d.bias", "mixer.conv1d.bias", (n_channels,))

        # The last four tensors have another shape in GGUF than in the checkpoint, and stay in F32.
        conv_source = {"mixer.conv1d.weight": (n_channels, 1, self._conv_kernel)}
        yield TensorRule("ssm_conv1d.weight", (n_channels, self._conv_kernel), conv_source, np.asarray, "f32")
        yield TensorRule("ssm_a", (n_heads, 1), {"mixer.A_log": (n_heads,)}, negative_exp, "f32")
        yield TensorRule("ssm_d", (n_heads, 1), {"mixer.D": (n_heads,)}, np.asarray, "f32")
        norm_shape = (self._n_groups, self._inner_size // self._n_groups)
        yield TensorRule("ssm_norm.weight", norm_shape, {"mixer.norm.weight": (self._inner_size,)}, np.asarray, "f32")
