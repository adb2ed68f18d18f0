"""A matrix's tensor in the file, and the rows and columns of it that this device takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dequant import Format
from gguf_io import TensorInfo
from sycl_backend import ceil_div
from syclama.runtime.part import Cut, length

VECTOR_TYPES = {"f32": np.float32, "f16": np.float16}


def values_of(tensor: TensorInfo) -> np.ndarray:
    return tensor.data.view(VECTOR_TYPES[tensor.type]).astype(np.float32)


def indices(cut: Cut) -> np.ndarray:
    return np.concatenate([np.arange(stretch.start, stretch.stop) for stretch in cut])


class Source(NamedTuple):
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
        """Each `n_rows` of its rows in GGUF's layout, after the number of the first. Only those bytes are read."""
        stored, numbers = (
            self.weight.data.reshape(-1, self.format.row_bytes(self.weight.shape[-1])),
            self._row_numbers(),
        )
        spans = [slice(*map(self.format.row_bytes, (stretch.start, stretch.stop))) for stretch in self.columns]
        for index in range(ceil_div(len(numbers), n_rows)):
            wanted = numbers[index * n_rows :][:n_rows]
            picked = slice(wanted[0], wanted[-1] + 1) if wanted[-1] - wanted[0] + 1 == len(wanted) else wanted
            parts = [stored[picked, span] for span in spans]
            yield index * n_rows, np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            self.weight.release()  # so that the file does not stay resident beside the device's copy

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factor and offset."""
        factors = values_of(self.scale).repeat(length(self.rows)) if self.scale else np.ones(self.n_rows)
        return factors, values_of(self.bias)[self._row_numbers()] if self.bias else np.zeros(self.n_rows)
