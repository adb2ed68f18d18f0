"""A lookup table that is too large to load, and so stays in the model's file whichever device uses it."""

from functools import cached_property
from math import prod

import numpy as np

from dequant import FORMATS
from sycl_backend import Device, Place
from syclama.files import file_errors
from syclama.weights.weights import Weights

_CHUNK_BYTES = 1 << 20  # Rows go to the device in pieces of this size, so a batch of any size needs no more.


class FileTable:
    """A tensor of shape [rows, row_length]. It takes only the system's page cache, for the rows that were read."""

    def __init__(self, weights: Weights, name: str, row_length: int) -> None:
        """Declare `<name>.weight`, of any height, and its `.scale` if it has one. No row is read."""
        self.n_rows = prod(weights.tensor(f"{name}.weight").shape[:-1])
        self.row_length = row_length
        self.tensor = weights.tensor(f"{name}.weight", (self.n_rows, row_length))
        if self.tensor.type not in FORMATS:
            raise weights.error(
                f"the tensor {name}.weight has type {self.tensor.type}; supported are {', '.join(FORMATS)}"
            )
        self.format = FORMATS[self.tensor.type]
        # Every value is multiplied by this.
        self.scale = float(weights.read_now(f"{name}.scale", 1)[0]) if f"{name}.scale" in weights else 1.0

    @cached_property
    def _rows(self) -> np.ndarray:
        """The table's bytes in the mapped file, [rows, bytes per row]."""
        self.tensor.advise_random_reads()
        return self.tensor.data.reshape(self.n_rows, -1)

    def fetch(self, indices: np.ndarray, device: Device, target: Place) -> None:
        """Copy these rows to `target`, one after another and still quantized."""
        row_bytes = self.format.row_bytes(self.row_length)
        rows_per_chunk = max(1, _CHUNK_BYTES // row_bytes)
        # A card that computes wrong indices must fail the first-run check, and not raise here.
        indices = indices.astype(np.int64).clip(0, self.n_rows - 1)
        with file_errors(), self.tensor.file_in_use():
            # Page faults would wait for the disk once for each row.
            self.tensor.request_ranges(indices * row_bytes, row_bytes)
            for first in range(0, len(indices), rows_per_chunk):
                rows = self._rows[indices[first : first + rows_per_chunk]]
                device.queue_write(target.at(first * row_bytes), rows)
