"""A matrix's tensor in the file, and the rows and columns of it that this device takes."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dequant import Format
from gguf_io import TensorInfo
from sycl_backend import Error, ceil_div
from syclama.weights.shard import Cut, length

VECTOR_TYPES = {"f32": np.float32, "f16": np.float16}


def not_finite(path: Path, name: str) -> Error:
    return Error(f"{path}: the tensor {name} holds NaN or infinity; the model file may be damaged")


def values_of(tensor: TensorInfo) -> np.ndarray:
    values = tensor.read().view(VECTOR_TYPES[tensor.type]).astype(np.float32)
    # A sink of minus infinity is one that is turned off.
    if not (np.isfinite(values) | ((values == -np.inf) & ("attn_sinks" in tensor.name))).all():
        raise not_finite(tensor.path, tensor.name)
    return values


def indices(cut: Cut) -> np.ndarray:
    return np.concatenate([np.arange(stretch.start, stretch.stop) for stretch in cut])


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    return np.concatenate(arrays, axis) if arrays[1:] else arrays[0]


class MatrixSource(NamedTuple):
    weight: TensorInfo
    format: Format
    n_experts: int  # 1 for a plain matrix
    rows: Cut  # of each expert
    columns: Cut
    scale: TensorInfo | None = None  # one for each expert
    bias: TensorInfo | None = None

    @property
    def n_rows(self) -> int:
        return self.n_experts * length(self.rows)

    def _row_numbers(self) -> np.ndarray:
        whole = self.weight.nbytes // self.format.row_bytes(self.weight.shape[-1]) // self.n_experts
        return (np.arange(self.n_experts)[:, None] * whole + indices(self.rows)).ravel()

    def pieces(self, n_rows: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each `n_rows` of its rows in GGUF's layout, after the number of the first. Only those rows are read."""
        row_bytes, numbers = self.format.row_bytes(self.weight.shape[-1]), self._row_numbers()
        spans = [slice(*map(self.format.row_bytes, (stretch.start, stretch.stop))) for stretch in self.columns]
        for index in range(ceil_div(len(numbers), n_rows)):
            wanted = numbers[index * n_rows :][:n_rows]
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
            stored = _joined([self.weight.read(int(run[0]) * row_bytes, len(run) * row_bytes) for run in runs], 0)
            yield index * n_rows, _joined([stored.reshape(-1, row_bytes)[:, span] for span in spans], 1)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factor and offset."""
        factors = values_of(self.scale).repeat(length(self.rows)) if self.scale else np.ones(self.n_rows)
        return factors, values_of(self.bias)[self._row_numbers()] if self.bias else np.zeros(self.n_rows)
