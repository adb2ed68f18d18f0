"""Tensors that a file does not hold as we need them, and that are computed from its own while it loads."""

from collections.abc import Callable
from math import prod

import numpy as np

from gguf_io import TensorInfo
from syclama.weights.source import VECTOR_TYPES


def dequantized(tensor: TensorInfo) -> np.ndarray:
    if tensor.type in VECTOR_TYPES:
        return tensor.read().view(VECTOR_TYPES[tensor.type]).astype(np.float32).reshape(tensor.shape)
    import gguf

    blocks = tensor.read().reshape(prod(tensor.shape[:-1]), -1)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[tensor.type.upper()]).reshape(tensor.shape)


class Derived(TensorInfo):
    """It goes by the name of its `origin`, and is f32 if that is."""

    def __init__(self, origin: TensorInfo, shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> None:
        self.name, self.path, self.shape, self._make = origin.name, origin.path, shape, make
        self.type = "f32" if origin.type == "f32" else "f16"
        self.nbytes = prod(shape) * np.dtype(VECTOR_TYPES[self.type]).itemsize
        self._bytes: np.ndarray | None = None

    def read(self, first: int = 0, nbytes: int | None = None) -> np.ndarray:
        if self._bytes is None:
            with np.errstate(over="ignore", invalid="ignore"):  # the loaded matrix is checked
                self._bytes = np.ascontiguousarray(self._make(), VECTOR_TYPES[self.type]).reshape(-1).view(np.uint8)
        return self._bytes[first:][:nbytes].copy()

    def release(self) -> None:
        self._bytes = None
