"""Converts Qwen3-VL's language models, and the image encoder that it shares with Qwen 3.5 and later."""

from collections.abc import Iterator
from math import isqrt
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import MAX_LAYERS, TensorRule, copy_rule
from gguf_io.conversion.experts import Experts
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.projector import N_CHANNELS, ProjectorConverter
from gguf_io.conversion.qwen import Qwen3, check_qwen_moe
from gguf_io.conversion.rope import read_mrope_sections

_DEEPSTACK_LAYERS = [8, 16, 24]
_MERGE_SIZE = 2
_N_FRAMES = 2  # A patch spans this many frames of a video. An image is repeated to fill them.
_ROPE_BASE = 1e4


class Qwen3VL(Qwen3):
    """This is Qwen 3 with multimodal RoPE, whose first layers add features from the middle of the image encoder."""

    architecture = "qwen3vl"
    config_defaults: ClassVar[dict[str, Any]] = {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 128000}

    def hyperparameters(self) -> dict[str, Any]:
        deepstack_layers = self.config.section("vision_config").get("deepstack_visual_indexes", list, _DEEPSTACK_LAYERS)
        if len(deepstack_layers) >= self.n_layers:
            raise self.config.error(f"deepstack_visual_indexes needs fewer entries than the {self.n_layers} layers")
        return super().hyperparameters() | {
            "rope.dimension_sections": read_mrope_sections(self.config, default=[24, 20, 20]),
            "n_deepstack_layers": len(deepstack_layers),
        }


class Qwen3VLMoe(Qwen3VL):
    """This has experts in every layer. Its `head_dim` has no default of 128."""

    architecture = "qwen3vlmoe"
    config_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 5e5, "max_position_embeddings": 128000}

    def hyperparameters(self) -> dict[str, Any]:
        check_qwen_moe(self, default_norm_topk_prob=True)
        return super().hyperparameters() | Experts(self).size_keys()

    def feed_forward(self, layer: int) -> Iterator[TensorRule]:
        experts = Experts(self)
        yield from experts.router(layer, "mlp.gate")
        rules = list(experts.tensors(layer, "mlp.experts"))
        # The published checkpoints have [experts, inputs, outputs], and `transformers` 5 saves the usual order.
        is_transposed = any(
            self.source_shapes.get(f"model.layers.{layer}.{source}", shape) != shape and len(shape) == 3
            for rule in rules
            for source, shape in rule.sources.items()
        )
        yield from map(_from_transposed, rules) if is_transposed else rules


def _from_transposed(rule: TensorRule) -> TensorRule:
    """Adapt a rule to a source in which each expert's matrix is transposed."""
    sources = {name: (n_experts, columns, rows) for name, (n_experts, rows, columns) in rule.sources.items()}
    return rule._replace(sources=sources, build=lambda stacked: rule.build(stacked.swapaxes(1, 2)))


class Qwen3VLProjector(ProjectorConverter):
    """Converts a vision transformer and its mergers, each of which turns 2 x 2 patches into one token.

    One merger follows the last layer. Each of the deepstack layers has another.
    """

    projector_type = "qwen3vl_merger"
    config_defaults: ClassVar[dict[str, Any]] = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
    }
    has_deepstack = True

    def __init__(self, model_config: JsonConfig, text_hidden_size: int) -> None:
        super().__init__(model_config, text_hidden_size)
        config = self.config
        self.hidden_size = config.positive_int("hidden_size")
        self.ffn_size = config.positive_int("intermediate_size")
        self.n_layers = config.positive_int("depth")
        self.patch_size = config.positive_int("patch_size")
        self.n_positions = config.positive_int("num_position_embeddings")
        self.deepstack_layers = config.get("deepstack_visual_indexes", list, _DEEPSTACK_LAYERS)
        if not self.has_deepstack:
            self.deepstack_layers = []
        self._check_config()

    def _check_config(self) -> None:
        """Refuse any other value for the settings that a projector file does not store."""
        config = self.config
        fixed = {
            "hidden_act": "gelu_pytorch_tanh",
            "spatial_merge_size": _MERGE_SIZE,
            "temporal_patch_size": _N_FRAMES,
            "rope_theta": _ROPE_BASE,
        }
        given = config.values | config.section("rope_parameters").values
        for key, needed in fixed.items():
            if given.get(key, needed) != needed:
                raise config.error(f"the image encoder's {key} is {given[key]}, and must be {needed}")
        if self.n_layers > MAX_LAYERS:
            raise config.error(f"the image encoder's depth is {self.n_layers}, and at most {MAX_LAYERS} convert")
        if isqrt(self.n_positions) ** 2 != self.n_positions:
            raise config.error(f"num_position_embeddings is {self.n_positions}, and must be a square")
        if self.deepstack_layers != [layer for layer in range(self.n_layers) if layer in self.deepstack_layers]:
            raise config.error("deepstack_visual_indexes should name layers of the image encoder, in order")

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"clip.use_gelu": True}

    def hyperparameters(self) -> dict[str, Any]:
        keys = super().hyperparameters() | {
            "image_size": isqrt(self.n_positions) * self.patch_size,
            "patch_size": self.patch_size,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.ffn_size,
            "block_count": self.n_layers,
            "attention.head_count": self.config.positive_int("num_heads"),
            "attention.layer_norm_epsilon": 1e-6,
            "spatial_merge_size": _MERGE_SIZE,
            "is_deepstack_layers": [layer in self.deepstack_layers for layer in range(self.n_layers)],
        }
        # Despite its name, the processor's `shortest_edge` is an area.
        shortest_edge = self.processor.section("size").non_negative_int("shortest_edge")
        if min_pixels := self.processor.non_negative_int("min_pixels", shortest_edge):
            keys["image_min_pixels"] = min_pixels
        return keys

    def tensors(self) -> Iterator[TensorRule]:
        width = self.hidden_size
        yield from self._patch_embedding()
        yield from self.linear("v.position_embd", "visual.pos_embed", (self.n_positions, width), type="f32")
        for layer in range(self.n_layers):
            yield from self._layer(f"v.blk.{layer}", f"visual.blocks.{layer}")
        for index, layer in enumerate(self.deepstack_layers):
            name = f"v.deepstack.{layer}"
            source = f"visual.deepstack_merger_list.{index}"
            yield from self.norm(f"{name}.norm", f"{source}.norm", _MERGE_SIZE**2 * width)
            yield from self._merger(f"{name}.fc1", f"{name}.fc2", source)
        yield from self.norm("v.post_ln", "visual.merger.norm", width)
        yield from self._merger("mm.0", "mm.2", "visual.merger")

    def _patch_embedding(self) -> Iterator[TensorRule]:
        """Split the convolution over two frames into one for each frame."""
        source = "visual.patch_embed.proj"
        size = self.patch_size
        shape = (self.hidden_size, N_CHANNELS, size, size)
        sources = {f"{source}.weight": (self.hidden_size, N_CHANNELS, _N_FRAMES, size, size)}
        yield TensorRule("v.patch_embd.weight", shape, sources, lambda kernel: np.take(kernel, 0, axis=2), "f32")
        yield TensorRule("v.patch_embd.weight.1", shape, sources, lambda kernel: np.take(kernel, 1, axis=2), "f32")
        yield copy_rule("v.patch_embd.bias", f"{source}.bias", (self.hidden_size,))

    def _layer(self, name: str, source: str) -> Iterator[TensorRule]:
        width = self.hidden_size
        yield from self.norm(f"{name}.ln1", f"{source}.norm1", width)
        yield from self.linear(f"{name}.attn_qkv", f"{source}.attn.qkv", (3 * width, width))
        yield from self.linear(f"{name}.attn_out", f"{source}.attn.proj", (width, width))
        yield from self.norm(f"{name}.ln2", f"{source}.norm2", width)
        yield from self.linear(f"{name}.ffn_up", f"{source}.mlp.linear_fc1", (self.ffn_size, width))
        yield from self.linear(f"{name}.ffn_down", f"{source}.mlp.linear_fc2", (width, self.ffn_size))

    def _merger(self, first_name: str, second_name: str, source: str) -> Iterator[TensorRule]:
        width = _MERGE_SIZE**2 * self.hidden_size
        yield from self.linear(first_name, f"{source}.linear_fc1", (width, width))
        yield from self.linear(second_name, f"{source}.linear_fc2", (self.text_hidden_size, width))


class Qwen35Projector(Qwen3VLProjector):
    """Qwen 3.5 and later have the same encoder without deepstack, whatever their config.json says."""

    has_deepstack = False
