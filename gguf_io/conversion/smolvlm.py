"""Converts SmolVLM and Idefics 3: a Llama, and a projector of the kind `idefics3`."""

from collections.abc import Iterator
from typing import Any, ClassVar

from gguf_io.conversion.converter import TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.llama import Llama
from gguf_io.conversion.projector import ProjectorConverter, SiglipConverter


class SmolVLM(Llama):
    """The class in `transformers` takes any language model, and the published checkpoints all have a Llama."""

    def __init__(self, config: JsonConfig) -> None:
        model_type = config.section("text_config").get("model_type", str, "llama")
        if model_type != "llama":
            raise config.error(f"the language model is {model_type}, and only llama converts")
        super().__init__(config)


class SmolVLMProjector(SiglipConverter):
    """A pixel shuffle joins each square of `scale_factor` patches a side into one row, which one matrix projects."""

    projector_type = "idefics3"
    encoder_source = "vision_model"
    config_defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
    }
    processor_defaults: ClassVar[dict[str, Any]] = ProjectorConverter.processor_defaults | {
        "size": {"longest_edge": 4 * 364},
        "max_image_size": {"longest_edge": 364},
    }

    @property
    def _scale_factor(self) -> int:
        return self.model_config.positive_int("scale_factor", 2)

    def hyperparameters(self) -> dict[str, Any]:
        tile_size = self.processor.section("max_image_size").positive_int("longest_edge")
        if tile_size != self.image_size:
            raise self.processor.error(f"tiles are {tile_size} pixels wide, and the encoder takes {self.image_size}")
        longest_edge = self.processor.section("size").positive_int("longest_edge")
        # An image that is no larger than a tile is not split.
        if not self.processor.get("do_image_splitting", bool, True):
            longest_edge = tile_size
        keys = {"projector.scale_factor": self._scale_factor, "preproc_image_size": longest_edge}
        return super().hyperparameters() | keys

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        shape = (self.text_hidden_size, self.hidden_size * self._scale_factor**2)
        yield from self.linear("mm.model.fc", "connector.modality_projection.proj", shape)
