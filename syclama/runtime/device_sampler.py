"""`DeviceSampler` runs a GPU's output layer and top-k without waiting, and leaves the logits on the device.

A whole row is read only if the host asks for it. By then the next batch may have been queued, so a batch that runs
ahead puts its logits into the half of the buffer that the batch before it has not used.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphs import sampling
from graphs.rows import Rows
from sycl_backend import CommandGraph
from syclama.runtime.batch_buffers import N_TOKEN_SLOTS
from syclama.runtime.pending import PendingLogits, PendingToken
from syclama.runtime.runner import DeviceRunner


class _Chunk(NamedTuple):
    """Consecutive rows of a batch's logits, which the logits buffer holds together."""

    batch: int  # Batches are numbered as they come.
    first: int
    n_rows: int
    buffer_row: int


class Revision(NamedTuple):
    """Work that replaces the predicted tokens of each `n_rows` consecutive rows together, once they have candidates."""

    n_rows: int
    queue: Callable[[int, int], None]  # It is given a chunk's first row, and its number of rows.


class DeviceSampler:
    """Turns the output rows of a runner's latest batch into candidates and predicted tokens."""

    def __init__(self, runner: DeviceRunner) -> None:
        self._runner = runner
        self._device = runner.device
        self._builder = runner.memory_plan.graph_builder
        self._buffers = self._builder.buffers
        self._suppressed = runner.memory_plan.network.suppressed_tokens
        if self._suppressed:
            self._device.write(self._buffers.suppressed_tokens, np.array(self._suppressed, np.int32))
        self.max_rows_ahead = self._buffers.n_logit_rows // 2
        self._n_batches = 0
        self._next_slot = 0
        self._in_buffer: list[_Chunk] = []  # The latest comes last.

    def queue(
        self, picks: Sequence[sampling.Pick], k: int, is_ahead: bool, revision: Revision | None = None
    ) -> list[PendingToken]:
        """Queue the work for as many rows as there are `picks`, and return each row's token."""
        buffers = self._buffers
        n_vocab = buffers.logits.width
        k = min(k, n_vocab)
        slots = [(self._next_slot + row) % N_TOKEN_SLOTS for row in range(len(picks))]
        self._next_slot += len(picks)
        chunks = self._new_chunks(len(picks), is_ahead, revision.n_rows if revision else 1)
        transfers = []
        for chunk in chunks:
            rows = slice(chunk.first, chunk.first + chunk.n_rows)
            self._device.queue_write(buffers.picks, sampling.pack_picks(picks[rows], slots[rows]))
            self._compute_logits(chunk, keeps_previous=is_ahead)
            key = ("top-k", chunk.buffer_row, chunk.n_rows, k)
            self._runner.run_graph(key, partial(self._top_k_graph, chunk, k))
            if revision:
                revision.queue(chunk.first, chunk.n_rows)
            nbytes = chunk.n_rows * sampling.result_type(k).itemsize
            transfers.append(self._device.queue_read(buffers.candidates, nbytes))
        logits = PendingLogits(transfers, k, n_vocab, partial(self._read_row, chunks))
        return [PendingToken(slot, buffers.predicted_tokens, logits, row) for row, slot in enumerate(slots)]

    def _new_chunks(self, n_rows: int, is_ahead: bool, multiple: int) -> list[_Chunk]:
        self._n_batches += 1
        if is_ahead:
            previous = self._in_buffer[-1]
            assert max(n_rows, previous.n_rows) <= self.max_rows_ahead
            return [_Chunk(self._n_batches, 0, n_rows, self.max_rows_ahead - previous.buffer_row)]
        size = self._buffers.n_logit_rows // multiple * multiple
        return [_Chunk(self._n_batches, first, min(size, n_rows - first), 0) for first in range(0, n_rows, size)]

    def _rows_of(self, chunk: _Chunk) -> Rows:
        return self._buffers.logits.part(chunk.buffer_row, chunk.n_rows)

    def _compute_logits(self, chunk: _Chunk, keeps_previous: bool) -> None:
        self._runner.run_output_layer(chunk.first, chunk.n_rows, chunk.buffer_row)
        self._in_buffer = [self._in_buffer[-1], chunk] if keeps_previous else [chunk]

    def _top_k_graph(self, chunk: _Chunk, k: int) -> CommandGraph:
        return self._builder.top_k(self._runner.memory_plan.facts, self._rows_of(chunk), k)

    def _read_row(self, chunks: list[_Chunk], row: int) -> np.ndarray:
        chunk = chunks[row // chunks[0].n_rows]
        if chunk not in self._in_buffer:  # A later chunk of a large batch has taken its place.
            assert chunk.batch == self._n_batches, "these logits are gone"
            self._compute_logits(chunk, keeps_previous=False)
        rows = self._rows_of(chunk)
        logits = self._device.read(rows.part(row - chunk.first, 1).place, rows.width)
        logits[self._suppressed] = -np.inf
        return logits
