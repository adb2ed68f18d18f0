"""The base class of the converters that write a model's image encoder as a projector file, `mmproj-*.gguf`.

As in `converter.py`, a "source" is a tensor of the Hugging Face checkpoint, and shapes are in NumPy's order. Here a
source's name has no leading `model.`, and the language model's tensors are not among the sources.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import Shape, TensorRule, Transform, copy_rule
from gguf_io.conversion.json_config import JsonConfig

N_CHANNELS = 3


class ProjectorConverter:
    """Lists the metadata and the tensors of one kind of projector, in llama.cpp's names and layout.

    A subclass sets `projector_type`, extends `hyperparameters`, and yields its `tensors`.
    """

    projector_type: str
    """This is llama.cpp's name for the kind."""
    projector_type_key = "clip.projector_type"
    """llama.cpp writes `clip.vision.projector_type` for a model that may have an audio encoder too."""
    config_defaults: ClassVar[dict[str, Any]] = {}
    """These are the defaults of the encoder's class in `transformers`, which `vision_config` may leave out."""
    processor_defaults: ClassVar[dict[str, Any]] = {"image_mean": [0.5] * N_CHANNELS, "image_std": [0.5] * N_CHANNELS}
    """These are the defaults of the model's image processor in `transformers`."""
    ignored_sources = r"(audio_\w+|embed_audio)\..*"
    """Sources that match this pattern may be left out. Any other source that no rule uses stops the conversion."""

    def __init__(self, model_config: JsonConfig, text_hidden_size: int) -> None:
        """`model_config` is the whole of config.json, and `text_hidden_size` is the language model's width."""
        self.model_config = model_config
        self.config = JsonConfig(model_config.path, self.config_defaults | model_config.section("vision_config").values)
        processor = _read_image_processor(model_config.path.parent)
        self.processor = JsonConfig(processor.path, self.processor_defaults | processor.values)
        self.text_hidden_size = text_hidden_size
        # The driver sets this to the names of the encoder's tensors, once the weights have been downloaded.
        self.source_names: Collection[str] = ()

    def normalize_name(self, name: str) -> str:
        """Return the name by which the rules know a checkpoint's tensor."""
        return name

    def metadata(self) -> dict[str, Any]:
        """Return the projector's GGUF keys in full. Extend this for a key outside `clip.vision.`."""
        keys = {f"clip.vision.{key}": value for key, value in self.hyperparameters().items()}
        return {"clip.has_vision_encoder": True, self.projector_type_key: self.projector_type, **keys}

    def hyperparameters(self) -> dict[str, Any]:
        """Return the GGUF keys without their prefix `clip.vision.`, such as `patch_size`."""
        return {
            "projection_dim": self.text_hidden_size,
            "image_mean": self._per_channel("image_mean"),
            "image_std": self._per_channel("image_std"),
        }

    def tensors(self) -> Iterator[TensorRule]:
        """Yield a rule for every tensor of the projector, in the file's order."""
        raise NotImplementedError

    def linear(
        self, name: str, source: str, shape: Shape, transform: Transform = np.asarray, type: str | None = None
    ) -> Iterator[TensorRule]:
        """Yield a layer's weight, and its bias if the checkpoint has one. `transform` applies to both."""
        yield copy_rule(f"{name}.weight", f"{source}.weight", shape, transform, type)
        if f"{source}.bias" in self.source_names:
            yield copy_rule(f"{name}.bias", f"{source}.bias", shape[:1], transform)

    def norm(self, name: str, source: str, size: int) -> Iterator[TensorRule]:
        """Yield a norm's weight, and its bias if the checkpoint has one."""
        return self.linear(name, source, (size,))

    def _per_channel(self, key: str) -> np.ndarray:
        value = self.processor.values.get(key)
        values = value if isinstance(value, list) else [value] * N_CHANNELS
        if len(values) != N_CHANNELS:
            raise self.processor.error(f"{key} should have a number for each of {N_CHANNELS} channels")
        return np.array([self.processor.with_overrides({key: each}).float32(key) for each in values])


class SiglipConverter(ProjectorConverter):
    """Converts a SigLIP encoder. A subclass adds what merges its patches and projects them to the language model."""

    encoder_source: str
    """This is the prefix of the encoder's tensors in the checkpoint."""

    def __init__(self, model_config: JsonConfig, text_hidden_size: int) -> None:
        super().__init__(model_config, text_hidden_size)
        self.hidden_size = self.config.positive_int("hidden_size")
        self.ffn_size = self.config.positive_int("intermediate_size")
        self.n_layers = self.config.positive_int("num_hidden_layers")
        self.image_size = self.config.positive_int("image_size")
        self.patch_size = self.config.positive_int("patch_size")

    def metadata(self) -> dict[str, Any]:
        activation = self.config.get("hidden_act", str, "gelu_pytorch_tanh")
        if activation != "gelu_pytorch_tanh":
            raise self.config.error(f"the image encoder's hidden_act is {activation}, and must be gelu_pytorch_tanh")
        return super().metadata() | {"clip.use_gelu": True}

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {
            "image_size": self.image_size,
            "patch_size": self.patch_size,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.ffn_size,
            "block_count": self.n_layers,
            "attention.head_count": self.config.positive_int("num_attention_heads"),
            "attention.layer_norm_epsilon": self.config.positive_number("layer_norm_eps", 1e-6),
        }

    def tensors(self) -> Iterator[TensorRule]:
        embeddings = f"{self.encoder_source}.embeddings"
        patch_shape = (self.hidden_size, N_CHANNELS, self.patch_size, self.patch_size)
        positions_shape = ((self.image_size // self.patch_size) ** 2, self.hidden_size)
        # llama.cpp convolves with the first table and adds the second, and can do neither in a quantized type.
        yield from self.linear("v.patch_embd", f"{embeddings}.patch_embedding", patch_shape, type="f32")
        yield from self.linear("v.position_embd", f"{embeddings}.position_embedding", positions_shape, type="f32")
        for layer in range(self.n_layers):
            yield from self._layer(f"v.blk.{layer}", f"{self.encoder_source}.encoder.layers.{layer}")
        yield from self.norm("v.post_ln", f"{self.encoder_source}.post_layernorm", self.hidden_size)

    def _layer(self, name: str, source: str) -> Iterator[TensorRule]:
        width = self.hidden_size
        yield from self.norm(f"{name}.ln1", f"{source}.layer_norm1", width)
        for projection in ("q", "k", "v", "out"):
            yield from self.linear(f"{name}.attn_{projection}", f"{source}.self_attn.{projection}_proj", (width, width))
        yield from self.norm(f"{name}.ln2", f"{source}.layer_norm2", width)
        yield from self.linear(f"{name}.ffn_up", f"{source}.mlp.fc1", (self.ffn_size, width))
        yield from self.linear(f"{name}.ffn_down", f"{source}.mlp.fc2", (width, self.ffn_size))


def _read_image_processor(folder: Path) -> JsonConfig:
    """Return the image processor's settings. `transformers` 5 nests them in the processor's file, and prefers those."""
    nested = JsonConfig.load(folder / "processor_config.json", optional=True).section("image_processor")
    return nested if nested.values else JsonConfig.load(folder / "preprocessor_config.json", optional=True)
