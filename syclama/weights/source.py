"""Reads tensors from the model's file: a small one as floats, and a matrix in chunks that stay quantized."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dequant import Format
from gguf_io import TensorInfo
from sycl_backend import Error
from syclama.weights.selection import Selection

# A tensor that is not a matrix, such as a norm's weight or a bias, must have one of these types.
FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": np.uint16}


def not_finite_error(path: Path, tensor_name: str) -> Error:
    return Error(f"{path}: the tensor {tensor_name} holds NaN or infinity; the model file may be damaged")


def read_floats(tensor: TensorInfo) -> np.ndarray:
    """Return the values of such a tensor as a flat f32 array, after checking that they are finite."""
    values = tensor.read().view(FLOAT_TYPES[tensor.type])
    if tensor.type == "bf16":  # Its bits are the upper half of an f32.
        values = (values.astype(np.uint32) << 16).view(np.float32)
    values = values.astype(np.float32)
    is_valid = np.isfinite(values)
    if "attn_sinks" in tensor.name:
        is_valid |= values == -np.inf  # This turns a sink off.
    if not is_valid.all():
        raise not_finite_error(tensor.path, tensor.name)
    return values


class MatrixSource(NamedTuple):
    """A weight tensor in the file, [n_experts, rows, columns], and the rows and columns that this device loads."""

    weight: TensorInfo
    format: Format
    n_experts: int
    """This is 1 for a plain matrix."""
    rows: Selection
    """The same rows are taken from each expert."""
    columns: Selection
    scale: TensorInfo | None = None
    """This holds one factor for each expert."""
    bias: TensorInfo | None = None

    @property
    def n_rows(self) -> int:
        """The number of rows that this device loads, over all experts."""
        return self.n_experts * self.rows.n_selected

    def _row_indices(self) -> np.ndarray:
        """Return the selected rows' indices in the file's tensor, seen as [n_experts * rows, columns]."""
        expert_starts = np.arange(self.n_experts)[:, None] * self.rows.total
        selected = np.concatenate([np.arange(span.start, span.stop) for span in self.rows.ranges])
        return (expert_starts + selected).ravel()

    def read_chunks(self, rows_per_chunk: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each chunk's first row, and its bytes in GGUF's layout, [rows, bytes per row].

        Rows that this device does not hold are never read.
        """
        to_bytes = self.format.row_bytes
        row_bytes = to_bytes(self.weight.shape[-1])
        byte_spans = [slice(to_bytes(span.start), to_bytes(span.stop)) for span in self.columns.ranges]
        all_rows = self._row_indices()
        for first in range(0, len(all_rows), rows_per_chunk):
            rows = all_rows[first : first + rows_per_chunk]
            # Consecutive rows take one read.
            groups = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
            reads = [self.weight.read(int(group[0]) * row_bytes, len(group) * row_bytes) for group in groups]
            whole_rows = _concatenate(reads, axis=0).reshape(-1, row_bytes)
            yield first, _concatenate([whole_rows[:, span] for span in byte_spans], axis=1)

    def read_scales_and_biases(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor and the bias on the output of each loaded row."""
        scales = read_floats(self.scale).repeat(self.rows.n_selected) if self.scale else np.ones(self.n_rows)
        biases = read_floats(self.bias)[self._row_indices()] if self.bias else np.zeros(self.n_rows)
        return scales, biases


def _concatenate(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    """Concatenate arrays, without copying if there is only one."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)
