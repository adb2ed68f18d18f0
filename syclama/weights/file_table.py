"""A lookup table that is too large to load, and so stays in the model's file whichever device uses it."""

from math import prod

import numpy as np

from dequant import Format
from gguf_io import TensorInfo
from sycl_backend import Device, Place
from syclama.files import file_errors

_CHUNK_BYTES = 1 << 20  # Rows go to the device in pieces of this size, so a batch of any size needs no more.


class FileTable:
    """A tensor of shape [rows, row_length]. It takes only the system's page cache, for the rows that were read."""

    def __init__(self, tensor: TensorInfo, format: Format, scale: float) -> None:
        self.tensor = tensor
        self.format = format
        self.scale = scale  # Every value is multiplied by it.
        self.n_rows = prod(tensor.shape[:-1])
        self.row_length = tensor.shape[-1]

    def fetch(self, indices: np.ndarray, device: Device, target: Place) -> None:
        """Copy these rows to `target`, one after another and still quantized."""
        row_bytes = self.format.row_bytes(self.row_length)
        rows_per_chunk = max(1, _CHUNK_BYTES // row_bytes)
        # A card that computes wrong indices must fail the first-run check, and not raise here.
        indices = indices.astype(np.int64).clip(0, self.n_rows - 1)
        with file_errors(), self.tensor.file_in_use():
            # Page faults would wait for the disk once for each row.
            self.tensor.request_ranges(indices * row_bytes, row_bytes)
            rows = self.tensor.data.reshape(self.n_rows, row_bytes)
            for first in range(0, len(indices), rows_per_chunk):
                device.queue_write(target.at(first * row_bytes), rows[indices[first : first + rows_per_chunk]])
