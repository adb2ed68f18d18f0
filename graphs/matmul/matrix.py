"""Weight matrices on the device: still quantized, with their rows interleaved as dequant/lanes.cl describes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, groupby

import numpy as np

from dequant import Format
from graphs.rows import ROW_STEP
from sycl_backend import (
    Buffer,
    CommandGraph,
    Device,
    DeviceFacts,
    ExecutableGraph,
    Kernel,
    Place,
    ceil_div,
    read_cl,
    round_up,
)

STAGING_BYTES = 8 << 20


@dataclass(frozen=True)
class Slab:
    """Neighbouring rows of one format in one allocation."""

    format: Format
    first_row: int
    n_rows: int
    buffer: Buffer


@cache
def repack_kernel() -> Kernel:
    return Kernel("repack", read_cl(__file__, "repack"))


class Matrix:
    """One or more tensors that multiply the same input, such as Q, K and V, stacked so that one matmul serves all."""

    def __init__(
        self, facts: DeviceFacts, columns: int, tensors: Sequence[tuple[Format, int]], affine: bool = False
    ) -> None:
        """`tensors` gives each one's format and number of rows. With `affine`, each row has a factor and an offset."""
        self.columns, self.tensors = columns, tensors
        self.padded_columns = round_up(columns, ROW_STEP)
        *self.first_rows, self.padded_rows = accumulate((round_up(rows, ROW_STEP) for _, rows in tensors), initial=0)
        self.slabs = list(self._cut_slabs(facts.hardware.max_allocation_bytes))
        self.affine = Buffer(2 * 4 * self.padded_rows) if affine else None

    def _cut_slabs(self, limit: int) -> Iterator[Slab]:
        first = 0
        for format, neighbours in groupby(self.tensors, lambda tensor: tensor[0]):
            end = first + sum(round_up(rows, ROW_STEP) for _, rows in neighbours)
            row_bytes = format.row_bytes(self.padded_columns)
            most = max(1, limit // round_up(row_bytes * ROW_STEP, 256)) * ROW_STEP
            for start in range(first, end, most):
                n_rows = min(most, end - start)
                yield Slab(format, start, n_rows, Buffer(n_rows * row_bytes))
            first = end

    @property
    def buffers(self) -> list[Buffer]:
        return [slab.buffer for slab in self.slabs] + ([self.affine] if self.affine else [])

    def write_affine(self, device: Device, index: int, factors: np.ndarray, offsets: np.ndarray) -> None:
        """What each row of tensor `index` is multiplied by, and what is then added."""
        assert self.affine
        for first, values in ((0, factors), (self.padded_rows, offsets)):
            padded = np.pad(values.astype(np.float32), (0, -len(values) % ROW_STEP))
            device.write(self.affine.at(4 * (first + self.first_rows[index])), padded)

    def rows_within(self, index: int, staging: Buffer) -> int:
        return staging.nbytes // (self.tensors[index][0].row_bytes(self.columns) * ROW_STEP) * ROW_STEP

    def upload(self, device: Device, index: int, rows: np.ndarray, staging: Buffer, first: int = 0) -> None:
        """Fill tensor `index` from row `first` on with `rows` in GGUF's layout, a piece at a time through `staging`."""
        format, origin, most = self.tensors[index][0], self.first_rows[index] + first, self.rows_within(index, staging)
        for slab in self.slabs:
            end = min(origin + len(rows), slab.first_row + slab.n_rows)
            for start in range(max(origin, slab.first_row), end, most):
                piece = rows[start - origin : min(start + most, end) - origin]
                target = slab.buffer.at((start - slab.first_row) * format.row_bytes(self.padded_columns))
                self._repack(device, format, device.stage(piece, staging), len(piece), target)

    def staging_bytes(self) -> int:
        """The least that `upload` can work with."""
        return max(format.row_bytes(self.columns) for format, _ in self.tensors) * ROW_STEP

    def _repack(self, device: Device, format: Format, source: Buffer, n_rows: int, target: Place) -> None:
        graph = CommandGraph(device.facts)
        padded_blocks, span = self.padded_columns // format.block_size, ceil_div(ROW_STEP, format.block_size)
        graph.launch(
            repack_kernel(),
            round_up(n_rows, ROW_STEP) // device.hardware.lanes * padded_blocks // span,
            grain=256,
            source=source,
            n_rows=n_rows,
            n_blocks=self.columns // format.block_size,
            target=target,
            padded_blocks=padded_blocks,
            block_bytes=format.block_bytes,
            extra_at=format.extra_at,
            span=span,
        )
        ExecutableGraph(device, graph).run()
