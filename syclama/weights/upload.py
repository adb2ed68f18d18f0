"""Copies weight matrices from the file to a device, and checks there that they are finite."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphs.finite import check_weights
from graphs.matmul import Matrix
from graphs.matmul.matrix import STAGING_BYTES
from sycl_backend import Buffer, CommandGraph, Device, ExecutableGraph
from syclama.weights.derived import DerivedTensor
from syclama.weights.source import MatrixSource, not_finite_error

# This maps each matrix on the device to the file's tensors that fill it, such as Q, K and V.
Matrices = Mapping[Matrix, Sequence[MatrixSource]]


def allocate_staging(device: Device, matrices: Matrices) -> Buffer:
    """Allocate the buffer through which rows pass while the device repacks them from GGUF's layout into its own."""
    needed = max((matrix.staging_bytes() for matrix in matrices), default=0)
    preferred = min(STAGING_BYTES, device.hardware.max_allocation_bytes)
    return device.buffer(max(needed, preferred))


def upload_matrices(device: Device, matrices: Matrices, staging: Buffer) -> None:
    """Fill the matrices, which must be allocated already. The host holds one chunk of rows at a time."""
    for matrix, sources in matrices.items():
        for index, source in enumerate(sources):
            if not matrix.is_mapped:
                for first_row, rows in source.read_chunks(matrix.rows_within(index, staging)):
                    matrix.upload(device, index, rows, staging, first_row)
            if isinstance(source.weight, DerivedTensor):
                source.weight.release()
            # An affine matrix also has a factor and a bias for each row's output.
            if matrix.affine:
                matrix.write_affine(device, index, *source.read_scales_and_biases())


def check_finite(device: Device, matrices: Matrices, scratch: Buffer) -> None:
    """Raise an error if a matrix holds NaN or infinity. `scratch` needs room for an int32 for each matrix.

    The logits would not show such damage, because quantizing and clamping the activations hides a NaN. Mapped
    matrices are left out, since that would read them. The CPU's kernels check what they read of those.
    """
    is_damaged = np.zeros(len(matrices), np.int32)
    device.write(scratch, is_damaged)
    graph = CommandGraph(device.facts)
    for index, matrix in enumerate(matrices):
        # A slab is one device allocation. A large matrix, or one of mixed formats, has several.
        for slab in () if matrix.is_mapped else matrix.slabs:
            check_weights(graph, slab, scratch.at(index * is_damaged.itemsize))
    ExecutableGraph(device, graph).run()
    device.read_into(is_damaged, scratch)
    for sources, damaged in zip(matrices.values(), is_damaged, strict=True):
        if damaged:
            names = " or ".join(source.weight.name for source in sources)
            raise not_finite_error(sources[0].weight.path, names)
