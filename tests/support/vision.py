"""Small random `transformers` models that take images, one or more for each kind of projector.

A family's module defines a `VisionFamily`, and `VISION_FAMILIES` names it.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import gguf_io
from tests.support import vision_gemma, vision_qwen3vl, vision_smolvlm
from tests.support.families import randomize
from tests.support.vision_family import VisionFamily
from tests.support.vocabularies import save_tokenizer

VISION_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": vision_smolvlm.IDEFICS3,
    "qwen3vl": vision_qwen3vl.QWEN3VL,
    "qwen3vlmoe": vision_qwen3vl.QWEN3VLMOE,
    "qwen35": vision_qwen3vl.QWEN35,
    "qwen35moe": vision_qwen3vl.QWEN35MOE,
    "qwen4": vision_qwen3vl.QWEN4,
    "qwen4moe": vision_qwen3vl.QWEN4MOE,
    "qwen4exp": vision_qwen3vl.QWEN4EXP,
    "gemma3": vision_gemma.GEMMA3,
    "gemma4v-causal": vision_gemma.GEMMA4_CAUSAL,
    "gemma4v": vision_gemma.GEMMA4_TWO_WAY,
    "gemma4uv": vision_gemma.GEMMA4_UNIFIED,
}


class VisionModel(NamedTuple):
    """A `transformers` model, its checkpoint, and the two GGUF files that were converted from it."""

    family: VisionFamily
    reference: Any
    folder: Path
    model: Path
    projector: Path

    def reference_logits(self, tokens, tiles):
        """Return `transformers`' logits, [tokens, vocabulary]. `tiles` are uint8 [height, width, 3], in order."""
        import torch

        ids = torch.tensor([[int(token) for token in tokens]])
        inputs = self.family.image_inputs(self.reference, ids, tiles) if tiles else {}
        inputs.setdefault("attention_mask", torch.ones_like(ids))
        with torch.no_grad():
            return self.reference(input_ids=ids, **inputs).logits[0].numpy()


def save_vision_family(folder, name):
    """Save the named model as a checkpoint with a tokenizer and an image processor's settings, and return it."""
    family = VISION_FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = save_tokenizer(folder, family.tokenizer)
    tokenizer.add_special_tokens(list(family.special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.chat_template, encoding="utf-8")
    (folder / "preprocessor_config.json").write_text(json.dumps(family.image_processor))
    reference = randomize(family.make({text: tokenizer.token_to_id(text) for text in family.special_tokens}))
    for weight in reference.parameters():
        # `randomize` takes the last dimension for the number of inputs, and a convolution has several.
        if weight.ndim > 3:
            weight *= (weight.shape[-1] / weight[0].numel()) ** 0.5
    family.adjust(reference)
    reference.save_pretrained(folder)
    return reference


def make_vision_model(folder, name, outtype="f32"):
    """Build the named model in `folder`, and convert it. Tests share these through the `vision_model` fixture."""
    checkpoint = folder / "checkpoint"
    reference = save_vision_family(checkpoint, name)
    model, projector = gguf_io.convert(checkpoint, folder / f"{name}.gguf", outtype)
    return VisionModel(VISION_FAMILIES[name], reference, checkpoint, model, projector)


def random_image(width, height, seed=0):
    """Return an image with smooth colours and some noise, so that it stays varied when it is resized."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 200, (6, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + generator.integers(0, 56, smooth.shape, np.uint8))
