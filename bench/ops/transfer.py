"""Copying a test's activations and weights between NumPy and the device."""

import numpy as np

from dequant import FORMATS
from graphs.matmul import Matrix
from graphs.rows import ROW_STEP, Rows
from sycl_backend import Device, DeviceFacts, round_up


def upload_rows(device: Device, values: np.ndarray) -> Rows:
    """Upload [rows, width] values as f32. Each row is padded with NaN, so a kernel that uses the padding fails."""
    count, width = values.shape
    padded = np.full((count, round_up(width, ROW_STEP)), np.nan, np.float32)
    padded[:, :width] = values
    return Rows(device.upload(padded).at(0), count, width, padded.shape[1])


def read_rows(device: Device, rows: Rows) -> np.ndarray:
    """Return the values as [rows, width], without their padding."""
    return np.stack([device.read(rows.part(index, 1).place, rows.width) for index in range(rows.count)])


def upload_matrix(
    device: Device,
    columns: int,
    tensors: list[tuple[str, np.ndarray]],
    affine: bool = False,
    facts: DeviceFacts | None = None,
) -> Matrix:
    """Upload tensors as one stacked weight matrix. Each is a format's name and its blocks, as [rows, bytes].

    With `affine`, the matrix has room for a scale and a bias for each row. `facts` replaces the device's when the
    matrix is laid out, for example to force it into several allocations.
    """
    formats_and_rows = [(FORMATS[name], len(data)) for name, data in tensors]
    matrix = Matrix(facts or device.facts, columns, formats_and_rows, affine)
    device.allocate(matrix.buffers)
    staging = device.buffer(2 * matrix.staging_bytes())
    for index, (_, data) in enumerate(tensors):
        matrix.upload(device, index, data, staging)
    return matrix
