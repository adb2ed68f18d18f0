"""Tensors that the file does not hold in the form that we need, and that are computed from it during loading."""

from collections.abc import Callable
from math import prod

import numpy as np

from gguf_io import TensorInfo
from graphs.tuning import blocks
from syclama.weights.source import FLOAT_TYPES


def dequantize(tensor: TensorInfo) -> np.ndarray:
    """Return a whole tensor of any type as f32, computed on the host."""
    if tensor.type in FLOAT_TYPES:
        return tensor.read().view(FLOAT_TYPES[tensor.type]).astype(np.float32).reshape(tensor.shape)
    rows = tensor.read().reshape(prod(tensor.shape[:-1]), -1)
    return blocks.dequantize(rows, tensor.type).reshape(tensor.shape)


class DerivedTensor(TensorInfo):
    """Stands in for a tensor of the file, and gets its values from `compute` when it is first read.

    It takes the name of `origin`, the tensor that it is computed from. It is f32 if that is, and otherwise f16.
    """

    def __init__(self, origin: TensorInfo, shape: tuple[int, ...], compute: Callable[[], np.ndarray]) -> None:
        self.name = origin.name
        self.path = origin.path
        self.shape = shape
        self.type = "f32" if origin.type == "f32" else "f16"
        self.nbytes = prod(shape) * np.dtype(FLOAT_TYPES[self.type]).itemsize
        self._compute = compute
        self._bytes: np.ndarray | None = None

    def read(self, first: int = 0, nbytes: int | None = None) -> np.ndarray:
        """Return a copy of `nbytes` bytes from the offset `first` on, or of all that remain."""
        if self._bytes is None:
            # An overflow is reported later, when the uploaded matrix is checked.
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.ascontiguousarray(self._compute(), FLOAT_TYPES[self.type])
            self._bytes = values.reshape(-1).view(np.uint8)
        return self._bytes[first:][:nbytes].copy()

    def release(self) -> None:
        """Free the computed values once they are on the device."""
        self._bytes = None
