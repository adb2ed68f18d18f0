"""Brings rows of a matrix from host memory into a card's memory, in the card's layout.

The link only copies bytes. Where the two layouts differ, the bytes land beside their target, and a kernel on the card
then rearranges them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.matmul.repack import repack
from graphs.rows import ROW_STEP
from sycl_backend import CommandGraph, Hardware, Kernel, Place, Pointer, ceil_div, read_cl
from sycl_backend.copy_queue import Copy

_NARROW_LANES = 8
_WIDE_LANES = 16


class HostRows(Protocol):
    """Neighbouring rows of one format, which are one span of bytes in host memory."""

    @property
    def place(self) -> Pointer: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The bytes that cross the link. The rows take at least as many on the card."""

    def part(self, first: int, n_rows: int) -> "HostRows":
        """Return some of the rows. `first` is a multiple of ROW_STEP."""

    def has_layout_of(self, card: Hardware) -> bool:
        """Say whether the card's kernels can read a plain copy."""

    def rearrange(self, graph: CommandGraph, landed: Place, target: Place) -> None:
        """Record the kernel that turns a plain copy at `landed` into the card's layout. The two must not overlap."""


@cache
def interleave_kernel() -> Kernel:
    return Kernel("interleave", read_cl(__file__, "interleave"))


@dataclass(frozen=True)
class RepackedRows:
    """`HostRows` that were repacked for a CPU's kernels, which interleave `lanes` rows."""

    place: Pointer
    n_rows: int
    format: Format
    padded_columns: int
    lanes: int

    @property
    def nbytes(self) -> int:
        return self.n_rows * self.format.row_bytes(self.padded_columns)

    def part(self, first: int, n_rows: int) -> "RepackedRows":
        assert first % ROW_STEP == 0 and n_rows % ROW_STEP == 0
        return replace(self, place=self.place.at(first * self.format.row_bytes(self.padded_columns)), n_rows=n_rows)

    def has_layout_of(self, card: Hardware) -> bool:
        return card.lanes == self.lanes

    def rearrange(self, graph: CommandGraph, landed: Place, target: Place) -> None:
        assert {self.lanes, graph.facts.hardware.lanes} == {_NARROW_LANES, _WIDE_LANES}
        n_blocks = self.padded_columns // self.format.block_size
        graph.launch(
            interleave_kernel(),
            self.n_rows // _NARROW_LANES * n_blocks * ceil_div(self.format.block_bytes, 4),
            grain=4096,
            source=landed,
            target=target,
            n_blocks=n_blocks,
            block_bytes=self.format.block_bytes,
            widens=self.lanes == _NARROW_LANES,
        )


@dataclass(frozen=True)
class MappedRows:
    """`HostRows` that are mapped from the model's file, in GGUF's layout. They need no padding."""

    place: Pointer
    n_rows: int
    format: Format
    columns: int

    @property
    def nbytes(self) -> int:
        return self.n_rows * self.format.row_bytes(self.columns)

    def part(self, first: int, n_rows: int) -> "MappedRows":
        return replace(self, place=self.place.at(first * self.format.row_bytes(self.columns)), n_rows=n_rows)

    def has_layout_of(self, card: Hardware) -> bool:
        return False

    def rearrange(self, graph: CommandGraph, landed: Place, target: Place) -> None:
        repack(graph, self.format, landed, self.n_rows, self.columns, target)


def host_rows(matrix: Matrix, rows: range) -> Iterator[tuple[int, HostRows]]:
    """Yield the spans that hold `rows` of the host's `matrix`, each with its first row.

    Rows are counted as in `Matrix.first_rows`, with their padding, and the range's ends are multiples of ROW_STEP.
    """
    for slab in matrix.slabs:
        first = max(rows.start, slab.first_row)
        end = min(rows.stop, slab.first_row + slab.n_rows)
        if first < end:
            whole: HostRows
            if matrix.is_mapped:
                whole = MappedRows(slab.buffer.at(0), slab.n_rows, slab.format, matrix.columns)
            else:
                whole = RepackedRows(slab.buffer.at(0), slab.n_rows, slab.format, matrix.padded_columns, matrix.lanes)
            yield first, whole.part(first - slab.first_row, end - first)


def fetch(graph: CommandGraph, rows: HostRows, target: Place, landing: Place) -> Copy:
    """Return the copy that brings `rows` to the card, and record in `graph` what then leaves them at `target`.

    The caller starts the copy on the device's `CopyQueue`, and acquires its target's buffer before `graph` runs.
    `landing` needs `rows.nbytes`, and is used only if the layouts differ.
    """
    if rows.has_layout_of(graph.facts.hardware):
        return Copy(target.at(0), rows.place, rows.nbytes)
    rows.rearrange(graph, landing, target)
    return Copy(landing.at(0), rows.place, rows.nbytes)
