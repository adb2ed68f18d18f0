"""What the tests need to know to build a small model that takes images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class VisionFamily(NamedTuple):
    """One entry of `VISION_FAMILIES`."""

    make: Callable[[dict[str, int]], Any]
    """Takes the id of each of `special_tokens`, and returns a `transformers` model. Its weights are then randomized."""
    image_inputs: Callable[[Any, Any, list[np.ndarray]], dict[str, Any]]
    """Takes the model, its `input_ids` and uint8 tiles, and returns its other keywords, such as `pixel_values`."""
    tokenizer: str
    """This is one of the kinds in `vocabularies.py`."""
    special_tokens: Sequence[str]
    chat_template: str
    image_processor: dict[str, Any]
    """This becomes preprocessor_config.json."""
    adjust: Callable[[Any], None] = lambda model: None
    """Corrects the random weights in place, where some need other values."""


def normalized(tile, image_processor):
    """Turn uint8 [height, width, 3] into the float32 tensor [3, height, width] that `transformers` takes."""
    import torch

    values = (tile / 255 - image_processor["image_mean"]) / image_processor["image_std"]
    return torch.tensor(values.transpose(2, 0, 1), dtype=torch.float32)
