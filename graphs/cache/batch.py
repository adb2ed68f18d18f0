"""Tells kernels which sequence each row of a batch belongs to, and where that sequence's pages are."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphs.cache.pages import PageTable
from sycl_backend import Buffer, Device, Pointer


class BiasSpan(NamedTuple):
    """Where a sequence's bias lies in a shared buffer of floats."""

    origin: int = 0  # the index that head 0, query 0 and absolute position 0 would have
    row_stride: int = 0
    head_stride: int = 0


class Segment(NamedTuple):
    """One sequence's rows, which are its newest positions. attention/call.cl has the same fields."""

    first_row: int
    n_rows: int
    length: int
    pages_at: int  # the index that its page 0 would have in the batch's page list
    first_key: int  # the first that any of its rows sees
    position: int  # of its first row, counted from that of key 0
    period: int  # between the positions of its keys
    bias_origin: int
    bias_row_stride: int
    bias_head_stride: int

    def keys_up_to(self, position: int) -> int:
        return max(0, position + self.period) // self.period


_SEGMENT_BYTES = 4 * len(Segment._fields)


class BatchIndex:
    """A buffer of [segments][a slot for each row][page lists], rewritten before each replay."""

    def __init__(self, max_sequences: int, max_rows: int, max_pages: int, phase: int = 0, period: int = 1) -> None:
        """The pool holds every `period`-th position from `phase` on, in pages that much shorter than the table's."""
        self._phase, self._period = phase, period
        self.buffer = Buffer(max_sequences * _SEGMENT_BYTES + 4 * (max_rows + max_pages))
        self.segments: list[Segment] = []

    def slots(self, n_sequences: int) -> Pointer:
        return self.buffer.at(n_sequences * _SEGMENT_BYTES)

    def pages(self, n_sequences: int, n_rows: int) -> Pointer:
        return self.slots(n_sequences).at(4 * n_rows)

    def _held(self, length: int) -> int:
        """How many of the first `length` positions are in this pool."""
        return (length - self._phase + self._period - 1) // self._period

    def write(
        self,
        device: Device,
        table: PageTable,
        counts: Mapping[Hashable, int],
        slots: Sequence[int] = (),
        biases: Sequence[BiasSpan] = (),
        fillers: Sequence[int] = (),
    ) -> None:
        """Each of `fillers` is the rows of a further sequence, which has no keys and stores none."""
        self.segments, pages, row = [], array("i"), 0
        for index, (seq, n_rows) in enumerate(counts.items()):
            sequence = table[seq]
            start, bias = sequence.length - n_rows, biases[index] if biases else BiasSpan()
            keys = self._held(sequence.length), len(pages) - sequence.first_page, self._held(table.first_visible(start))
            self.segments.append(Segment(row, n_rows, *keys, start - self._phase, self._period, *bias))
            pages += sequence.pages
            row += n_rows
        slots = [*(slots or [0] * row)]
        for n_rows in fillers:
            self.segments.append(Segment(row, n_rows, 0, 0, 0, -n_rows - self._period, self._period, *BiasSpan()))
            row += n_rows
        words = array("i", [word for segment in self.segments for word in segment])
        if self._period > 1:
            slots = [slot // self._period if slot % self._period == self._phase else -1 for slot in slots]
        words += array("i", [*slots, *[-1] * sum(fillers)])
        words += pages
        assert 4 * len(words) <= self.buffer.nbytes
        device.write(self.buffer, np.frombuffer(words, np.int32))
