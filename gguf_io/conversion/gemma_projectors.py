"""Converts the image encoders of Gemma 3 and 4 to projectors of the kinds `gemma3`, `gemma4v` and `gemma4uv`."""

from collections.abc import Iterator
from math import isqrt
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import Shape, TensorRule, copy_rule, plus_one
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.projector import N_CHANNELS, ProjectorConverter, SiglipConverter

_GEMMA4_ROPE_BASE = 100.0  # llama.cpp has no key for it.
_FLOAT32_MAX = np.finfo(np.float32).max


class Gemma3Projector(SiglipConverter):
    """SigLIP's patches are pooled, normalized and projected."""

    projector_type = "gemma3"
    encoder_source = "vision_tower"
    config_defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
    }
    # Gemma does not use SigLIP's pooling head.
    ignored_sources = r"vision_tower\.head\..*"

    def normalize_name(self, name: str) -> str:
        # Older versions of `transformers` nest the encoder one level deeper.
        return name.replace("vision_tower.vision_model.", "vision_tower.")

    def hyperparameters(self) -> dict[str, Any]:
        patches_per_side = self.image_size // self.patch_size
        n_tokens = self.model_config.positive_int("mm_tokens_per_image", 256)
        tokens_per_side = isqrt(n_tokens)
        if tokens_per_side**2 != n_tokens or patches_per_side % tokens_per_side:
            raise self.config.error(f"{patches_per_side} x {patches_per_side} patches do not pool to {n_tokens} tokens")
        return super().hyperparameters() | {"projector.scale_factor": patches_per_side // tokens_per_side}

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        norm_source = "multi_modal_projector.mm_soft_emb_norm.weight"
        yield copy_rule("mm.soft_emb_norm.weight", norm_source, (self.hidden_size,), plus_one)
        # This matrix is [inputs, outputs]. llama.cpp transposes it as it runs, which it cannot do to quantized blocks.
        matrix_source = "multi_modal_projector.mm_input_projection_weight"
        shape = (self.hidden_size, self.text_hidden_size)
        yield copy_rule("mm.input_projection.weight", matrix_source, shape, type="f32")


class _Gemma4Projector(ProjectorConverter):
    """Holds what both of Gemma 4's kinds share. Any audio encoder is left out."""

    projector_type_key = "clip.vision.projector_type"
    processor_defaults: ClassVar[dict[str, Any]] = {"image_mean": [0.0] * N_CHANNELS, "image_std": [1.0] * N_CHANNELS}
    default_bidirectional_attention: str | None = None
    """This is the default of `use_bidirectional_attention` in the language model's class."""

    def __init__(self, model_config: JsonConfig, text_hidden_size: int) -> None:
        super().__init__(model_config, text_hidden_size)
        self.patch_size = self.config.positive_int("patch_size", 16)
        self.pool_size = self.config.positive_int("pooling_kernel_size", 3)
        if not self.processor.get("do_normalize", bool, False):
            self.processor = self.processor.with_overrides(self.processor_defaults)

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"clip.use_gelu": True}

    def hyperparameters(self) -> dict[str, Any]:
        text_config = self.model_config.section("text_config").values
        bidirectional = text_config.get("use_bidirectional_attention", self.default_bidirectional_attention)
        return super().hyperparameters() | {
            "image_size": 224,  # llama.cpp requires this key, though images of these kinds have no fixed size.
            "patch_size": self.patch_size,
            "projector.scale_factor": self.pool_size,
            "attention.layer_norm_epsilon": self.config.positive_number("rms_norm_eps", 1e-6),
            # llama.cpp has no such key. It knows the causal models by their widths.
            "two_way_attention": bidirectional == "vision",
        }

    def output_projection(self, width: int) -> Iterator[TensorRule]:
        return self.linear("mm.input_projection", "embed_vision.embedding_projection", (self.text_hidden_size, width))


class Gemma4Projector(_Gemma4Projector):
    """The encoder has Gemma's blocks. Its linear layers may have bounds for their inputs and outputs."""

    projector_type = "gemma4v"
    layer_norms: ClassVar[dict[str, str]] = {
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }

    def __init__(self, model_config: JsonConfig, text_hidden_size: int) -> None:
        super().__init__(model_config, text_hidden_size)
        config = self.config
        self.hidden_size = config.positive_int("hidden_size", 768)
        self.ffn_size = config.positive_int("intermediate_size", 3072)
        self.n_layers = config.positive_int("num_hidden_layers", 16)
        self.n_heads = config.positive_int("num_attention_heads", 12)
        self.head_dim = config.positive_int("head_dim", 64)

        if self.n_heads * self.head_dim != self.hidden_size:
            raise config.error("the image encoder's heads must together be as wide as its hidden_size")
        if config.positive_int("num_key_value_heads", 12) != self.n_heads:
            raise config.error("the image encoder must have as many key-value heads as attention heads")
        activation = config.get("hidden_activation", str, "gelu_pytorch_tanh")
        if activation != "gelu_pytorch_tanh":
            raise config.error(f"the image encoder's hidden_activation is {activation}, and must be gelu_pytorch_tanh")
        rope_base = config.section("rope_parameters").positive_number("rope_theta", _GEMMA4_ROPE_BASE)
        if rope_base != _GEMMA4_ROPE_BASE:
            raise config.error(f"the image encoder's rope_theta is {rope_base:g}, and must be {_GEMMA4_ROPE_BASE:g}")

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.ffn_size,
            "block_count": self.n_layers,
            "attention.head_count": self.n_heads,
        }

    def tensors(self) -> Iterator[TensorRule]:
        width = self.hidden_size
        embedder = "vision_tower.patch_embedder"
        kernel_shape = (width, N_CHANNELS, self.patch_size, self.patch_size)
        kernel_source = {f"{embedder}.input_proj.weight": (width, N_CHANNELS * self.patch_size**2)}
        yield TensorRule("v.patch_embd.weight", kernel_shape, kernel_source, _channels_first, "f32")
        tables_shape = (2, self.config.positive_int("position_embedding_size", 10240), width)
        yield copy_rule("v.position_embd.weight", f"{embedder}.position_embedding_table", tables_shape, type="f32")
        for layer in range(self.n_layers):
            yield from self._layer(f"v.blk.{layer}", f"vision_tower.encoder.layers.{layer}")
        if self.config.get("standardize", bool, False):
            yield copy_rule("v.std_bias", "vision_tower.std_bias", (width,))
            yield copy_rule("v.std_scale", "vision_tower.std_scale", (width,))
        yield from self.output_projection(width)

    def _layer(self, name: str, source: str) -> Iterator[TensorRule]:
        width = self.hidden_size
        for norm_name, norm_source in self.layer_norms.items():
            yield from self.norm(f"{name}.{norm_name}", f"{source}.{norm_source}", width)
        for part in ("q", "k"):
            yield from self.norm(f"{name}.attn_{part}_norm", f"{source}.self_attn.{part}_norm", self.head_dim)
        for part in ("q", "k", "v"):
            yield from self._clipped_linear(f"{name}.attn_{part}", f"{source}.self_attn.{part}_proj", (width, width))
        yield from self._clipped_linear(f"{name}.attn_out", f"{source}.self_attn.o_proj", (width, width))
        for part in ("gate", "up"):
            yield from self._clipped_linear(f"{name}.ffn_{part}", f"{source}.mlp.{part}_proj", (self.ffn_size, width))
        yield from self._clipped_linear(f"{name}.ffn_down", f"{source}.mlp.down_proj", (width, self.ffn_size))

    def _clipped_linear(self, name: str, source: str, shape: Shape) -> Iterator[TensorRule]:
        yield from self.linear(name, f"{source}.linear", shape)
        if self.config.get("use_clipped_linears", bool, False):
            for bound in ("input_min", "input_max", "output_min", "output_max"):
                yield TensorRule(f"{name}.{bound}", (1,), {f"{source}.{bound}": ()}, _finite_bound)


class Gemma4UnifiedProjector(_Gemma4Projector):
    """The unified model has no encoder's blocks. It embeds the pixels of each token with one matrix."""

    projector_type = "gemma4uv"
    default_bidirectional_attention = "vision"

    def normalize_name(self, name: str) -> str:
        # These are the names in the published checkpoints. In memory, `transformers` has all under `embed_vision`.
        name = name.replace("embed_vision.multimodal_embedder.", "embed_vision.")
        if name.startswith("embed_vision.embedding_projection."):
            return name
        return name.replace("embed_vision.", "vision_embedder.")

    @property
    def _width(self) -> int:
        return self.config.positive_int("mm_embed_dim", 3840)

    def hyperparameters(self) -> dict[str, Any]:
        no_blocks = {"feed_forward_length": 0, "block_count": 0, "attention.head_count": 0}
        return super().hyperparameters() | {"embedding_length": self._width} | no_blocks

    def tensors(self) -> Iterator[TensorRule]:
        width = self._width
        n_values = N_CHANNELS * (self.patch_size * self.pool_size) ** 2
        yield from self.linear("v.patch_norm.1", "vision_embedder.patch_ln1", (n_values,), _channels_first)
        yield copy_rule("v.patch_embd.weight", "vision_embedder.patch_dense.weight", (width, n_values), _channels_first)
        yield copy_rule("v.patch_embd.bias", "vision_embedder.patch_dense.bias", (width,))
        yield from self.norm("v.patch_norm.2", "vision_embedder.patch_ln2", width)
        n_positions = self.config.positive_int("mm_posemb_size", 1120)
        tables_source = {"vision_embedder.pos_embedding": (n_positions, 2, width)}
        yield TensorRule("v.position_embd.weight", (2, n_positions, width), tables_source, _axes_first, "f32")
        yield from self.norm("v.patch_norm.3", "vision_embedder.pos_norm", width)
        yield from self.output_projection(width)


def _channels_first(weight: np.ndarray) -> np.ndarray:
    """Reorder the last axis, which runs over a patch, from [pixel, channel] to llama.cpp's [channel, pixel]."""
    by_pixel = weight.reshape(*weight.shape[:-1], -1, N_CHANNELS)
    return by_pixel.swapaxes(-1, -2).reshape(weight.shape)


def _axes_first(tables: np.ndarray) -> np.ndarray:
    return tables.swapaxes(0, 1)


def _finite_bound(bound: np.ndarray) -> np.ndarray:
    """A side with no bound is infinite in the checkpoint. It becomes the largest float, as in llama.cpp's default."""
    return np.clip(bound.astype(np.float32).reshape(1), -_FLOAT32_MAX, _FLOAT32_MAX)
