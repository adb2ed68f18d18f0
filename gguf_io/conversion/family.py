"""What a family's module tells the driver about a model."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np


class TensorRule(NamedTuple):
    """A GGUF tensor, the checkpoint tensor that it comes from, and the shape that both must have."""

    name: str
    source: str
    shape: tuple[int, ...]
    transform: Callable[[np.ndarray], np.ndarray] | None = None
    optional: bool = False


class Recipe(NamedTuple):
    architecture: str
    n_vocab: int
    hyperparameters: dict[str, Any]
    """GGUF keys, without the architecture's prefix."""
    tensors: Iterable[TensorRule]
    ignored_suffixes: tuple[str, ...] = ()
    """Checkpoint tensors that are safe to leave out. Any other that no rule uses stops the conversion."""
