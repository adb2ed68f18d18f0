"""Converts Qwen 4, dense or mixture of experts (MoE), and the experimental release before it to GGUF.

Its layers are Qwen 3.5's, with hyper-connections in place of their norms, and with an indexer for each attention layer.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion import ngram
from gguf_io.conversion.converter import TensorRule, copy_rule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.qwen import check_qwen_moe
from gguf_io.conversion.qwen35 import Qwen35, Qwen35Moe

_OUTPUT_GATES = ("sigmoid", "silu")
_FINAL_MIXER = "hyper_connection_mixer"
_STREAM_DEFAULTS = {"hc_count": 4, "hc_lowrank": 320}
_INDEXER_DEFAULTS = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
# This maps the names under "mtp." that Qwen 3.5 lacks to names in the head's layer. `fc_hidden` is the half of
# `eh_proj` that multiplies the hidden state, and takes that name because it shows that there is a head.
_MTP_NAMES = {"fc_hidden.": "eh_proj.", "fc_embedding.": "fc_embedding.", f"{_FINAL_MIXER}.": f"{_FINAL_MIXER}."}


class Qwen4(Qwen35):
    """Converts the dense Qwen 4."""

    architecture = "qwen4"
    config_defaults: ClassVar[dict[str, Any]] = (
        Qwen35.config_defaults | _STREAM_DEFAULTS | _INDEXER_DEFAULTS | {"indexer_n_heads": 16}
    )
    layer_norms: ClassVar[dict[str, str]] = {}

    def __init__(self, config: JsonConfig) -> None:
        # Checkpoints call an indexed layer by either name.
        if layer_types := config.get("layer_types", list, None):
            renamed = ["full_attention" if name == "indexed_attention" else name for name in layer_types]
            config = config.with_overrides({"layer_types": renamed})
        super().__init__(config)
        self.n_streams = self.config.positive_int("hc_count")
        self.low_rank = self.config.positive_int("hc_lowrank")
        self.n_index_heads = self.config.positive_int("indexer_n_heads")
        self.index_head_dim = self.config.positive_int("indexer_head_dim")
        self.ignored_sources += f"|{ngram.CONSTANT_SOURCES}"

    def normalize_name(self, name: str) -> str:
        short_name = name.removeprefix("model.")
        for qwen_name, layer_name in _MTP_NAMES.items():
            prefix = f"mtp.{qwen_name}"
            if short_name.startswith(prefix):
                return f"model.layers.{self.n_layers}.{layer_name}{short_name.removeprefix(prefix)}"
        if name.startswith(_FINAL_MIXER):
            return f"model.{name}"
        return super().normalize_name(name)

    def hyperparameters(self) -> dict[str, Any]:
        config = self.config
        if self.n_streams < 2:
            raise config.error(f"hc_count is {self.n_streams}, and must be at least 2")
        output_gate = config.get("output_gate_type", str, "silu")
        if output_gate not in _OUTPUT_GATES:
            raise config.error(f"output_gate_type is {output_gate}, and must be {' or '.join(_OUTPUT_GATES)}")
        keys = super().hyperparameters()
        return keys | {
            **self._indexer_keys(keys["attention.recurrent_layers"]),
            **ngram.hyperparameters(self, self._is_recurrent),
            "hyper_connection.count": self.n_streams,
            "hyper_connection.low_rank": self.low_rank,
            "ssm.output_gate": output_gate,
        }

    def _indexer_keys(self, is_recurrent: list[bool]) -> dict[str, Any]:
        config = self.config
        budget = config.positive_int("indexer_budget")
        block_size = config.positive_int("indexer_compress_ratio")
        if budget % block_size:
            raise config.error(f"indexer_budget is {budget}, and must be a whole number of blocks of {block_size}")
        if config.positive_int("indexer_kv_heads", 1) != 1:
            raise config.error("indexer_kv_heads must be 1")
        return {
            "attention.indexer.head_count": self.n_index_heads,
            "attention.indexer.key_length": self.index_head_dim,
            "attention.indexer.top_k": budget,
            "attention.compress_ratios": [0 if recurrent else block_size for recurrent in is_recurrent],
        }

    def all_layers(self) -> Iterator[TensorRule]:
        yield from super().all_layers()
        yield from ngram.tensors(self, self.n_streams)

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        for name, source in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
            yield from self._hyper_connection(name, source)
            inject_shape = (self.n_streams, self.n_streams * self.hidden_size)
            yield copy_rule(f"{name}_inject.weight", f"{source}.block_inject_weight.weight", inject_shape)
        yield from super().layer_tensors(layer)

    def final_norm(self) -> Iterator[TensorRule]:
        return self._hyper_connection("output_hc", f"model.{_FINAL_MIXER}")

    def _hyper_connection(self, name: str, source: str) -> Iterator[TensorRule]:
        width = self.n_streams * self.hidden_size
        yield self.norm(f"{name}_norm", f"{source}.hc_norm", width)
        yield copy_rule(f"{name}_down.weight", f"{source}.input_mix_weight_down.weight", (self.low_rank, width))
        yield copy_rule(f"{name}_up.weight", f"{source}.input_mix_weight_up.weight", (width, self.low_rank))

    def attention(self, layer: int) -> Iterator[TensorRule]:
        yield from super().attention(layer)
        if layer < self.n_layers and self._is_recurrent[layer]:
            return
        # One matrix of the checkpoint gives the indexer's queries, and then its key.
        head_dim = self.index_head_dim
        q_size = self.n_index_heads * head_dim
        fused = {"self_attn.indexer.index_qk_proj.weight": (q_size + head_dim, self.hidden_size)}
        yield TensorRule("indexer.q_proj.weight", (q_size, self.hidden_size), fused, lambda qk: qk[:q_size])
        yield TensorRule("indexer.k_proj.weight", (head_dim, self.hidden_size), fused, lambda qk: qk[q_size:])
        yield self.norm("indexer.q_norm", "self_attn.indexer.q_layernorm", head_dim)
        yield self.norm("indexer.k_norm", "self_attn.indexer.k_layernorm", head_dim)

    def _mtp_tensors(self, layer: int) -> Iterator[TensorRule]:
        width = self.hidden_size
        halves = dict.fromkeys(("fc_embedding.weight", "eh_proj.weight"), (width, width))
        yield TensorRule("nextn.eh_proj.weight", (width, 2 * width), halves, lambda *both: np.hstack(both))
        yield self.norm("nextn.enorm", "enorm")
        yield self.norm("nextn.hnorm", "hnorm", self.n_streams * width)
        yield from self._hyper_connection("nextn.hc_head", _FINAL_MIXER)


class Qwen4Moe(Qwen4, Qwen35Moe):
    """Every layer of this model has routed experts, and one shared expert with a gate of its own."""

    architecture = "qwen4moe"
    config_defaults: ClassVar[dict[str, Any]] = (
        Qwen35Moe.config_defaults | _STREAM_DEFAULTS | _INDEXER_DEFAULTS | {"indexer_n_heads": 4}
    )

    def hyperparameters(self) -> dict[str, Any]:
        check_qwen_moe(self, default_norm_topk_prob=True)
        return super().hyperparameters()


class Qwen4Exp(Qwen4Moe):
    """The experimental release computes the same. Its indexer's sizes have no defaults."""

    architecture = "qwen4exp"
    config_defaults: ClassVar[dict[str, Any]] = Qwen35Moe.config_defaults | _STREAM_DEFAULTS
