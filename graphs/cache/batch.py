"""Tells kernels which sequence each row of a batch belongs to, and where that sequence's pages are."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from graphs.cache.exact_ends_table import ExactEndsTable
from graphs.cache.pages import PagePair, PageTable, PageUpdates
from graphs.cache.shape import CENTRED_PAGE_SIZE
from sycl_backend import Buffer, Device, Pointer


class BiasSpan(NamedTuple):
    """Where a sequence's bias lies in a shared buffer of floats."""

    origin: int = 0  # the index that head 0, query 0 and absolute position 0 would have
    row_stride: int = 0
    head_stride: int = 0


class Side(IntEnum):
    """Of a query's edge, which is where its last exact keys begin."""

    BOTH = 0
    BEFORE = 1
    FROM = 2


class Segment(NamedTuple):
    """One sequence's rows, which are its newest positions. attention/call.cl has the same fields."""

    first_row: int
    n_rows: int
    length: int  # no row sees a key from here on
    pages_offset: int  # the index that its page 0 would have in the batch's page list
    first_key: int  # nor one before this
    position: int  # of its first row, counted from that of key 0
    period: int  # between the positions of its keys
    bias_origin: int = 0
    bias_row_stride: int = 0
    bias_head_stride: int = 0
    side: int = Side.BOTH  # on which its keys lie
    phase: int = 0  # key 0's position
    n_exact: int = 0
    edge_step: int = 1

    def keys_up_to(self, position: int) -> int:
        return max(0, position + self.period) // self.period


_SEGMENT_BYTES = 4 * len(Segment._fields)


def max_filled_pages(n_rows: int, n_sequences: int) -> int:
    """That a batch can complete."""
    return n_rows // CENTRED_PAGE_SIZE + n_sequences


class BatchIndex:
    """A buffer of [segments][a slot for each row][page lists], rewritten before each replay."""

    def __init__(
        self,
        max_sequences: int,
        max_rows: int,
        max_pages: int,
        phase: int = 0,
        period: int = 1,
        n_fp16_pages: int = 0,
    ) -> None:
        """The pool holds every `period`-th position from `phase` on, in pages that much shorter than the table's."""
        self._phase, self._period = phase, period
        self.buffer = Buffer(max_sequences * _SEGMENT_BYTES + 4 * (max_rows + max_pages))
        self.buffers = [self.buffer]
        self.segments: list[Segment] = []
        # For the twins: a segment for each sequence's last keys, and then one for each one's first.
        self.fp16_index: BatchIndex | None = None
        if n_fp16_pages:
            n_listed = min(max_sequences * n_fp16_pages, max_pages) + max_sequences
            self.fp16_index = BatchIndex(2 * max_sequences, max_rows, n_listed, phase, period)
            self.jobs = Buffer(4 * len(PagePair._fields) * max(n_fp16_pages, max_filled_pages(max_rows, max_sequences)))
            self.buffers += [self.fp16_index.buffer, self.jobs]

    def slots(self, n_sequences: int) -> Pointer:
        return self.buffer.at(n_sequences * _SEGMENT_BYTES)

    def fp16_slots(self, n_sequences: int) -> Pointer | None:
        return self.fp16_index.slots(2 * n_sequences) if self.fp16_index else None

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
        appended: PageUpdates | None = None,
        biases: Sequence[BiasSpan] = (),
        fillers: Sequence[int] = (),
    ) -> None:
        """Each of `fillers` is the rows of a further sequence, which has no keys and stores none."""
        segments, pages, row = list[Segment](), array("i"), 0
        for index, (seq, n_rows) in enumerate(counts.items()):
            sequence = table[seq]
            start, bias = sequence.length - n_rows, biases[index] if biases else BiasSpan()
            keys = self._held(sequence.length), len(pages) - sequence.first_page, self._held(table.first_visible(start))
            segments.append(Segment(row, n_rows, *keys, start - self._phase, self._period, *bias))
            pages += sequence.pages
            row += n_rows
        slots, fp16_slots = (appended.slots, appended.fp16_slots) if appended else ([0] * row, [0] * row)
        spare = [-1] * sum(fillers)
        for n_rows in fillers:
            segments.append(Segment(row, n_rows, 0, 0, 0, -n_rows - self._period, self._period))
            row += n_rows
        if isinstance(table, ExactEndsTable):
            assert self.fp16_index
            lasts, firsts, twins = segments[:], segments[:], array("i")
            for index, seq in enumerate(counts):
                segments[index], lasts[index], firsts[index] = self._divide(segments[index], table, seq, twins)
            self.fp16_index._send(device, lasts + firsts, fp16_slots, spare, twins)
            if appended and appended.quantize_after:
                self.write_jobs(device, appended.quantize_after)
        self._send(device, segments, slots, spare, pages)

    def _divide(
        self, whole: Segment, table: ExactEndsTable, seq: Hashable, twins: "array[int]"
    ) -> tuple[Segment, Segment, Segment]:
        """Into its quantized keys, its last and its first. The twins that these two read join `twins`."""
        sequence, ends = table[seq], table.ends
        start, n_first = sequence.length - whole.n_rows, self._held(ends.n_first)
        sees_first = table.first_visible(start) < ends.n_first
        first = whole._replace(length=min(n_first, whole.length) * sees_first, pages_offset=len(twins))
        twins.append(table.fp16_pages[sequence.pages[0]] if sees_first else 0)
        edged = whole._replace(phase=self._phase, n_exact=ends.n_last, edge_step=ends.step)
        oldest = max(ends.edge(start), table.first_visible(start))
        number, first_key = oldest // table.page_size, max(n_first, self._held(oldest))
        last = edged._replace(side=Side.FROM, first_key=first_key, pages_offset=len(twins) - number)
        twins.extend(table.fp16_pages[page] for page in sequence.pages[number - sequence.first_page :])
        end = self._held(ends.edge(sequence.length - 1))
        return edged._replace(side=Side.BEFORE, first_key=max(whole.first_key, n_first), length=end), last, first

    def _send(
        self, device: Device, segments: list[Segment], slots: list[int], spare: list[int], pages: "array[int]"
    ) -> None:
        self.segments, words = segments, array("i", [word for segment in segments for word in segment])
        if self._period > 1:
            slots = [slot // self._period if slot % self._period == self._phase else -1 for slot in slots]
        words += array("i", slots + spare) + pages
        assert 4 * len(words) <= self.buffer.nbytes
        device.write(self.buffer, np.frombuffer(words, np.int32))

    def write_jobs(self, device: Device, jobs: Sequence[PagePair]) -> None:
        words = np.zeros((self.jobs.nbytes // 4 // len(PagePair._fields), len(PagePair._fields)), np.int32)
        words[: len(jobs)] = [job._replace(n_rows=self._held(job.n_rows)) for job in jobs]
        device.write(self.jobs, words)
