"""The metadata that tells kernels which sequence each row of a batch belongs to, and where its pages are.

It is what vLLM calls the slot mapping and the block tables. It lies in device buffers that are rewritten before each
batch, so that one recorded command graph serves many batches.

Two features complicate it:

- With context parallelism, `period` devices take a sequence's positions in turn. The device with a given `phase` holds
  positions `phase`, `phase + period` and so on, and numbers those keys 0, 1, ... On one device, the period is 1.
- With exact ends, a query sees its sequence's first few keys, and all from its *edge* on, in FP16 pages. Each sequence
  then has three segments: its quantized keys, its last keys and its first keys.
"""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from graphs.cache.exact_ends_table import ExactEndsTable
from graphs.cache.pages import PagePair, PageTable, PageUpdates
from graphs.cache.shape import CENTRED_PAGE_SIZE
from sycl_backend import Buffer, Device, Pointer

_INT_BYTES = 4
_NO_SLOT = -1  # The store kernel skips a row with this slot.


class BiasSpan(NamedTuple):
    """Where a sequence's attention bias lies in the batch's buffer of floats."""

    origin: int = 0  # This is the index that head 0, query 0 and position 0 would have.
    row_stride: int = 0
    head_stride: int = 0


class Side(IntEnum):
    """Which keys of a segment a query sees: all, those before its edge, or those from its edge on."""

    BOTH = 0
    BEFORE = 1
    FROM = 2


class Segment(NamedTuple):
    """One sequence's rows in a batch, which are its newest positions, and the keys that they may see.

    The attention kernels' struct of the same name has the same fields.

    Attributes:
        length: No row sees a key from this number on.
        pages_offset: The index that the sequence's page 0 would have in the batch's page list.
        first_key: No row sees a key before this number.
        position: The position of the first row, counted from that of key 0.
        period: The distance between the positions of neighbouring keys.
        phase: The position of key 0. This and the next two matter only to find the edge.
        n_exact: A query sees at least this many of the latest positions in FP16, its own included.
        edge_step: Edges are multiples of this.
        first_two_way: The rows from this one to `last_two_way`, such as an image's, all see up to the last one's
            position. Both count from `first_row`, and may be negative. A window still hides earlier keys.
    """

    first_row: int
    n_rows: int
    length: int
    pages_offset: int
    first_key: int
    position: int
    period: int
    bias_origin: int = 0
    bias_row_stride: int = 0
    bias_head_stride: int = 0
    side: int = Side.BOTH
    phase: int = 0
    n_exact: int = 0
    edge_step: int = 1
    first_two_way: int = 0
    last_two_way: int = -1

    def keys_up_to(self, position: int) -> int:
        """Return the number of keys at or before `position`, which is counted from that of key 0."""
        return max(0, position + self.period) // self.period

    def causal_end(self, query: int) -> int:
        """Return the first key that a causal mask hides from the sequence's row `query`."""
        last_seen = query if query < self.first_two_way else max(query, self.last_two_way)
        return self.keys_up_to(self.position + last_seen)


_SEGMENT_BYTES = _INT_BYTES * len(Segment._fields)
_PAIR_BYTES = _INT_BYTES * len(PagePair._fields)


def max_filled_pages(n_rows: int, n_sequences: int) -> int:
    """Return the most pages of a centred type that one batch can fill up, and so must quantize."""
    return n_rows // CENTRED_PAGE_SIZE + n_sequences


class BatchIndex:
    """A device buffer of ints: [a segment for each sequence][a slot for each row][the sequences' page lists].

    Attributes:
        segments: The host's copy of the segments that were written last.
        fp16_index: The same index for the FP16 pages, if there are any. It has a segment for each sequence's last keys,
            and then one for each sequence's first keys.
        page_pairs: With FP16 pages, the list of `PagePair` that the kernels in `fp16_pages` work on.
        buffers: Everything that the caller must allocate.
    """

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
        self._phase = phase
        self._period = period
        self.buffer = Buffer(max_sequences * _SEGMENT_BYTES + _INT_BYTES * (max_rows + max_pages))
        self.buffers = [self.buffer]
        self.segments: list[Segment] = []
        self.fp16_index: BatchIndex | None = None
        if n_fp16_pages:
            # Sequences may share FP16 pages, so each may list them all. Each also lists the page of its first keys.
            max_listed = min(max_sequences * n_fp16_pages, max_pages) + max_sequences
            self.fp16_index = BatchIndex(2 * max_sequences, max_rows, max_listed, phase, period)
            self.page_pairs = Buffer(_PAIR_BYTES * max(n_fp16_pages, max_filled_pages(max_rows, max_sequences)))
            self.buffers += [self.fp16_index.buffer, self.page_pairs]

    def segments_from(self, number: int) -> Pointer:
        """Return where the segment with this number lies."""
        return self.buffer.at(number * _SEGMENT_BYTES)

    def slots(self, n_sequences: int) -> Pointer:
        """Return where the slots start in a batch of `n_sequences`."""
        return self.segments_from(n_sequences)

    def fp16_slots(self, n_sequences: int) -> Pointer | None:
        """Return where the rows' slots in the FP16 pages start, if there are such pages."""
        return self.fp16_index.slots(2 * n_sequences) if self.fp16_index else None

    def pages(self, n_sequences: int, n_rows: int) -> Pointer:
        """Return where the page lists start in a batch of that size."""
        return self.slots(n_sequences).at(_INT_BYTES * n_rows)

    def write(
        self,
        device: Device,
        table: PageTable,
        counts: Mapping[Hashable, int],
        updates: PageUpdates | None = None,
        biases: Sequence[BiasSpan] = (),
        fillers: Sequence[int] = (),
        two_way: Mapping[Hashable, range] | None = None,
    ) -> None:
        """Upload the index of a batch.

        Args:
            counts: Each sequence's number of rows, in the batch's order. `table` counts those rows already.
            updates: What `table.append` returned, if the batch stores K and V.
            biases: A span for each sequence, or none.
            fillers: The numbers of rows of further sequences that only pad the batch. They see and store nothing.
            two_way: For some of the sequences, a range of positions that all see each other despite a causal mask.
        """
        segments: list[Segment] = []
        pages = array("i")
        n_real_rows = 0
        for index, (seq, n_rows) in enumerate(counts.items()):
            bias = biases[index] if biases else BiasSpan()
            segment = self._segment(table, seq, n_real_rows, n_rows, len(pages), bias)
            if two_way and seq in two_way:
                start = table[seq].length - n_rows
                segment = segment._replace(
                    first_two_way=two_way[seq].start - start, last_two_way=two_way[seq].stop - 1 - start
                )
            segments.append(segment)
            pages += table[seq].pages
            n_real_rows += n_rows
        segments += self._padding_segments(n_real_rows, fillers)
        padding_slots = [_NO_SLOT] * sum(fillers)

        if isinstance(table, ExactEndsTable):
            assert self.fp16_index
            last_segments = list(segments)
            first_segments = list(segments)
            fp16_pages = array("i")
            for index, seq in enumerate(counts):
                whole = segments[index]
                first_segments[index] = self._first_keys(whole, table, seq, fp16_pages)
                last_segments[index] = self._last_keys(whole, table, seq, fp16_pages)
                segments[index] = self._quantized_keys(whole, table, seq)
            fp16_slots = self._local_slots(updates.fp16_slots if updates else [0] * n_real_rows)
            self.fp16_index.upload(device, last_segments + first_segments, fp16_slots + padding_slots, fp16_pages)
            if updates and updates.quantize_after:
                self.write_page_pairs(device, updates.quantize_after)

        slots = self._local_slots(updates.slots if updates else [0] * n_real_rows)
        self.upload(device, segments, slots + padding_slots, pages)

    def upload(self, device: Device, segments: list[Segment], slots: list[int], pages: "array[int]") -> None:
        """Write the buffer's three parts as they are."""
        self.segments = segments
        words = array("i", [word for segment in segments for word in segment])
        words += array("i", slots)
        words += pages
        assert _INT_BYTES * len(words) <= self.buffer.nbytes
        device.queue_write(self.buffer, np.frombuffer(words, np.int32))

    def write_page_pairs(self, device: Device, pairs: Sequence[PagePair]) -> None:
        """Upload the pages to quantize or dequantize. The rest of the list gets pairs with no rows."""
        words = np.zeros((self.page_pairs.nbytes // _PAIR_BYTES, len(PagePair._fields)), np.int32)
        words[: len(pairs)] = [pair._replace(n_rows=self._n_local_keys(pair.n_rows)) for pair in pairs]
        device.queue_write(self.page_pairs, words)

    def _n_local_keys(self, length: int) -> int:
        """Return how many of the first `length` positions this device holds."""
        return (length - self._phase + self._period - 1) // self._period

    def _local_slots(self, slots: list[int]) -> list[int]:
        """Turn the table's slots into those of this device's pool."""
        if self._period == 1:
            return slots
        return [slot // self._period if slot % self._period == self._phase else _NO_SLOT for slot in slots]

    def _segment(
        self, table: PageTable, seq: Hashable, first_row: int, n_rows: int, n_pages_before: int, bias: BiasSpan
    ) -> Segment:
        """Return the segment of all keys that the newest `n_rows` positions of `seq` see."""
        sequence = table[seq]
        start = sequence.length - n_rows
        return Segment(
            first_row=first_row,
            n_rows=n_rows,
            length=self._n_local_keys(sequence.length),
            pages_offset=n_pages_before - sequence.first_page,
            first_key=self._n_local_keys(table.first_visible(start)),
            position=start - self._phase,
            period=self._period,
            bias_origin=bias.origin,
            bias_row_stride=bias.row_stride,
            bias_head_stride=bias.head_stride,
        )

    def _padding_segments(self, first_row: int, row_counts: Sequence[int]) -> list[Segment]:
        segments = []
        for n_rows in row_counts:
            # All of its rows lie before key 0, so a causal mask hides every key too.
            position = -n_rows - self._period
            segments.append(
                Segment(
                    first_row, n_rows, length=0, pages_offset=0, first_key=0, position=position, period=self._period
                )
            )
            first_row += n_rows
        return segments

    def _first_keys(self, whole: Segment, table: ExactEndsTable, seq: Hashable, fp16_pages: "array[int]") -> Segment:
        """Return the part of `whole` that is the first exact keys, and add their FP16 page to `fp16_pages`."""
        sequence = table[seq]
        start = sequence.length - whole.n_rows
        pages_offset = len(fp16_pages)
        if table.first_visible(start) < table.ends.n_first:
            length = min(self._n_local_keys(table.ends.n_first), whole.length)
            fp16_pages.append(table.fp16_pages[sequence.pages[0]])
        else:
            length = 0
            fp16_pages.append(0)
        return whole._replace(length=length, pages_offset=pages_offset)

    def _last_keys(self, whole: Segment, table: ExactEndsTable, seq: Hashable, fp16_pages: "array[int]") -> Segment:
        """Return the part of `whole` from each query's edge on, and add its FP16 pages to `fp16_pages`."""
        sequence = table[seq]
        ends = table.ends
        start = sequence.length - whole.n_rows
        oldest = max(ends.edge(start), table.first_visible(start))
        oldest_page = oldest // table.page_size
        pages_offset = len(fp16_pages) - oldest_page
        fp16_pages.extend(table.fp16_pages[page] for page in sequence.pages[oldest_page - sequence.first_page :])
        return whole._replace(
            first_key=self._n_local_keys(max(ends.n_first, oldest)),
            pages_offset=pages_offset,
            side=Side.FROM,
            phase=self._phase,
            n_exact=ends.n_last,
            edge_step=ends.step,
        )

    def _quantized_keys(self, whole: Segment, table: ExactEndsTable, seq: Hashable) -> Segment:
        """Return the part of `whole` between the first exact keys and each query's edge."""
        ends = table.ends
        return whole._replace(
            length=self._n_local_keys(ends.edge(table[seq].length - 1)),
            first_key=max(whole.first_key, self._n_local_keys(ends.n_first)),
            side=Side.BEFORE,
            phase=self._phase,
            n_exact=ends.n_last,
            edge_step=ends.step,
        )
