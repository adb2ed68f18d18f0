"""A weight matrix on the device. It stays quantized, and is repacked as it is uploaded.

Repacking interleaves as many rows as the device has vector lanes, so that each lane can multiply its own row (see
repack.py). Rows and columns are padded with zeros to multiples of ROW_STEP, so that the kernels have no edge cases.

On a CPU, a matrix may instead be mapped. It then stays in the model's file, and the kernels repack what they read.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from dequant import Format
from graphs.matmul.repack import repack
from graphs.rows import ROW_STEP
from sycl_backend import (
    Buffer,
    CommandGraph,
    Device,
    DeviceFacts,
    ExecutableGraph,
    MappedBuffer,
    Pointer,
    round_up,
)

STAGING_BYTES = 8 << 20  # A model's weights go to the device through a buffer of this size.


@dataclass(frozen=True)
class Slab:
    """One allocation of a matrix. It holds neighbouring rows of one format."""

    format: Format
    first_row: int
    n_rows: int
    buffer: Buffer


class _BufferPart(Buffer):
    """Some bytes of another buffer, into which all its pointers lead."""

    def __init__(self, start: Pointer, nbytes: int) -> None:
        super().__init__(nbytes)
        self._start = start

    def at(self, offset: int) -> Pointer:
        return self._start.at(offset)


class Matrix:
    """One or more tensors that multiply the same input, such as Q, K and V, stacked so that one matmul serves all.

    Making one only plans its memory. The caller allocates its `buffers`, and then calls `upload` for each tensor.
    """

    def __init__(
        self, facts: DeviceFacts, columns: int, tensors: Sequence[tuple[Format, int]], affine: bool = False
    ) -> None:
        """`tensors` has each one's format and number of rows. With `affine`, results get a factor and a bias."""
        self.columns = columns
        self.lanes = facts.hardware.lanes  # This many rows are interleaved.
        self.padded_columns = round_up(columns, ROW_STEP)
        self.tensors = tensors
        self.first_rows: list[int] = []  # Each tensor starts at this row of the stack.
        self.padded_rows = 0
        for _, n_rows in tensors:
            self.first_rows.append(self.padded_rows)
            self.padded_rows += round_up(n_rows, ROW_STEP)
        self.slabs = list(self._cut_slabs(facts.hardware.max_allocation_bytes))
        # This is float32 [2, padded_rows]: the factors, and then the biases.
        self.affine = Buffer(2 * 4 * self.padded_rows) if affine else None
        # Only a mapped matrix has this uint64. A kernel that meets NaN or infinity in it writes their address there.
        self.damage: Buffer | None = None

    def _cut_slabs(self, max_allocation_bytes: int) -> Iterator[Slab]:
        """Start a new slab wherever the format changes, or the device's largest allocation is full."""
        first_row = 0
        for format, neighbours in groupby(self.tensors, lambda tensor: tensor[0]):
            end_row = first_row + sum(round_up(n_rows, ROW_STEP) for _, n_rows in neighbours)
            row_bytes = format.row_bytes(self.padded_columns)
            # A slab has a multiple of ROW_STEP rows, and its size is rounded up to 256 bytes when it is allocated.
            max_rows = max(1, max_allocation_bytes // round_up(row_bytes * ROW_STEP, 256)) * ROW_STEP
            for start in range(first_row, end_row, max_rows):
                n_rows = min(max_rows, end_row - start)
                yield Slab(format, start, n_rows, Buffer(n_rows * row_bytes))
            first_row = end_row

    @property
    def is_mapped(self) -> bool:
        return self.damage is not None

    def keep_in_file(self, damage: Buffer) -> None:
        """Give each tensor a slab in GGUF's layout, whose buffer the caller attaches to the file.

        The file has no padding. So the columns must be a multiple of ROW_STEP, and for a matmul the rows too.
        """
        assert self.columns == self.padded_columns
        self.damage = damage
        self.slabs = [
            Slab(format, first_row, n_rows, MappedBuffer(n_rows * format.row_bytes(self.columns)))
            for first_row, (format, n_rows) in zip(self.first_rows, self.tensors, strict=True)
        ]

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that must be allocated."""
        buffers = [] if self.is_mapped else [slab.buffer for slab in self.slabs]
        if self.affine:
            buffers.append(self.affine)
        return buffers

    def only_rows(self, ranges: Sequence[range]) -> "Matrix":
        """Return a view whose matmul computes only these rows, and leaves the results of all others as they are.

        Each range starts at a multiple of ROW_STEP, and ends at one or with a tensor.
        """
        view = copy.copy(self)
        view.slabs = []
        for slab in self.slabs:
            row_bytes = slab.format.row_bytes(self.padded_columns)
            for rows in ranges:
                assert rows.start % ROW_STEP == 0
                first_row = max(rows.start, slab.first_row)
                n_rows = min(round_up(rows.stop, ROW_STEP), slab.first_row + slab.n_rows) - first_row
                if n_rows > 0:
                    part = _BufferPart(slab.buffer.at((first_row - slab.first_row) * row_bytes), n_rows * row_bytes)
                    view.slabs.append(Slab(slab.format, first_row, n_rows, part))
        return view

    def write_affine(self, device: Device, index: int, factors: np.ndarray, offsets: np.ndarray) -> None:
        """Make row i of tensor `index` give `product * factors[i] + offsets[i]`."""
        assert self.affine
        for start, values in ((0, factors), (self.padded_rows, offsets)):
            padded = np.pad(values.astype(np.float32), (0, -len(values) % ROW_STEP))
            device.write(self.affine.at(4 * (start + self.first_rows[index])), padded)

    def staging_bytes(self) -> int:
        """Return the size of the smallest staging buffer that `upload` can work with."""
        return max(format.row_bytes(self.columns) for format, _ in self.tensors) * ROW_STEP

    def rows_within(self, index: int, staging: Buffer) -> int:
        """Return how many rows of tensor `index` go through `staging` at a time."""
        format, _ = self.tensors[index]
        return staging.nbytes // (format.row_bytes(self.columns) * ROW_STEP) * ROW_STEP

    def upload(self, device: Device, index: int, rows: np.ndarray, staging: Buffer, first: int = 0) -> None:
        """Fill tensor `index` from row `first` on with `rows`, which are uint8 [rows, row bytes] in GGUF's layout."""
        format, _ = self.tensors[index]
        first_row = self.first_rows[index] + first
        rows_at_a_time = self.rows_within(index, staging)
        for slab in self.slabs:
            end_row = min(first_row + len(rows), slab.first_row + slab.n_rows)
            for start in range(max(first_row, slab.first_row), end_row, rows_at_a_time):
                stop = min(start + rows_at_a_time, end_row)
                chunk = rows[start - first_row : stop - first_row]
                target = slab.buffer.at((start - slab.first_row) * format.row_bytes(self.padded_columns))
                graph = CommandGraph(device.facts)
                repack(graph, format, device.stage(chunk, staging), len(chunk), self.columns, target)
                ExecutableGraph(device, graph).run()
