"""The card's buffers for streamed weights, and the steps that fill them while a graph runs.

The buffers hold one layer. Its largest weight takes the first buffer, its second largest the next, and so on. Once a
weight's last kernel is queued, so is the copy of the weight that follows it in its buffer, which is a layer ahead of
its use. `CopyQueue` keeps the copies and the kernels apart.

A weight whose layout differs on the host lands a little way into its buffer, and is rearranged piece by piece towards
the start. So that takes the memory of one piece, and not of a second weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from graphs.matmul import Matrix
from graphs.matmul.host_rows import HostRows, host_rows
from graphs.matmul.matrix import Slab
from graphs.rows import ROW_STEP
from sycl_backend import Argument, Buffer, CommandGraph, Device, Hardware, HostStep, Pointer, round_up
from sycl_backend.command_graph import Launch, Step
from sycl_backend.copy_queue import Copy
from syclama.weights.streamed import StreamedWeight, StreamedWeights

# A piece of this size takes a card about twenty times as long as its launch does.
_PIECE_BYTES = 16 << 20
_PLACES = (Buffer, Pointer)


class _Rearrangement(NamedTuple):
    """Moves `rows` between two offsets of a streaming buffer, with one launch for each `piece_rows` of them."""

    rows: HostRows
    landed_at: int
    target_at: int
    piece_rows: int
    row_bytes: int  # A row takes this much in the card's layout.

    def record(self, graph: CommandGraph, buffer: Buffer) -> None:
        landed_at = self.landed_at
        for first in range(0, self.rows.n_rows, self.piece_rows):
            piece = self.rows.part(first, min(self.piece_rows, self.rows.n_rows - first))
            piece.rearrange(graph, buffer.at(landed_at), buffer.at(self.target_at + first * self.row_bytes))
            landed_at += piece.nbytes


class _Part(NamedTuple):
    """Some bytes of host memory, and the offset in a streaming buffer at which they land."""

    source: Pointer
    nbytes: int
    landed_at: int


@dataclass(eq=False)
class _Weight:
    """One of the card's buffers that has no memory of its own: a vector, or a slab of a matrix."""

    declared: Buffer
    layer: int
    parts: list[_Part]
    rearrangements: list[_Rearrangement]

    @classmethod
    def plain(cls, on_card: Buffer, on_host: Buffer, layer: int) -> "_Weight":
        return cls(on_card, layer, [_Part(on_host.at(0), on_host.nbytes, 0)], [])

    @property
    def nbytes(self) -> int:
        """The size of the streaming buffer that it needs."""
        return max(self.declared.nbytes, *(part.landed_at + part.nbytes for part in self.parts))


def _slab_weight(matrix: StreamedWeight[Matrix], slab: Slab, card: Hardware) -> _Weight:
    weight = _Weight(slab.buffer, matrix.layer, [], [])
    row_bytes = slab.buffer.nbytes // slab.n_rows
    piece_rows = min(max(_PIECE_BYTES // row_bytes // ROW_STEP, 1) * ROW_STEP, slab.n_rows)
    for first_row, rows in host_rows(matrix.on_host, range(slab.first_row, slab.first_row + slab.n_rows)):
        target_at = (first_row - slab.first_row) * row_bytes
        if rows.has_layout_of(card):
            weight.parts.append(_Part(rows.place, rows.nbytes, target_at))
            continue
        # The rows land so that they end one piece past their target. No piece then overwrites what is still to move.
        landed_at = target_at + (round_up(rows.n_rows, ROW_STEP) + piece_rows) * row_bytes - rows.nbytes
        weight.parts.append(_Part(rows.place, rows.nbytes, landed_at))
        weight.rearrangements.append(_Rearrangement(rows, landed_at, target_at, piece_rows, row_bytes))
    return weight


def _weights_of(streamed: StreamedWeights, card: Hardware) -> Iterator[_Weight]:
    for matrix in streamed.matrices:
        for slab in matrix.on_card.slabs:
            yield _slab_weight(matrix, slab, card)
        if matrix.on_card.affine and matrix.on_host.affine:
            yield _Weight.plain(matrix.on_card.affine, matrix.on_host.affine, matrix.layer)
    for vector in streamed.vectors:
        yield _Weight.plain(vector.on_card, vector.on_host, vector.layer)


@dataclass(frozen=True)
class StartCopies:
    """The action of a step that sends weights on their way."""

    copies: Sequence[Copy]

    def __call__(self, device: Device, places: Any) -> None:
        device.copy_queue.start(self.copies)


@dataclass(frozen=True)
class AcquireCopies:
    """The action of a step after which kernels may read these streaming buffers."""

    buffers: Sequence[Buffer]

    def __call__(self, device: Device, places: Any) -> None:
        device.copy_queue.acquire(self.buffers)


class StreamingBuffers:
    """Plans the buffers of one context on one card. The caller allocates `buffers`."""

    def __init__(self, streamed: StreamedWeights, card: Hardware) -> None:
        self.matrices = frozenset(matrix.on_card for matrix in streamed.matrices)
        self.layers = frozenset(matrix.layer for matrix in streamed.matrices)
        self._weights = {weight.declared: weight for weight in _weights_of(streamed, card)}
        by_layer = defaultdict[int, list[_Weight]](list)
        for weight in self._weights.values():
            by_layer[weight.layer].append(weight)
        by_rank = defaultdict[int, list[_Weight]](list)
        for weights in by_layer.values():
            for rank, weight in enumerate(sorted(weights, key=lambda each: -each.nbytes)):
                by_rank[rank].append(weight)
        self.buffers: list[Buffer] = []
        self._buffer_of: dict[_Weight, Buffer] = {}
        for weights in by_rank.values():
            self.buffers.append(Buffer(max(weight.nbytes for weight in weights)))
            self._buffer_of |= dict.fromkeys(weights, self.buffers[-1])

    @property
    def link_bytes(self) -> int:
        """The bytes that cross the link in a batch that uses every weight."""
        return sum(part.nbytes for weight in self._weights.values() for part in weight.parts)

    def stream(self, graph: CommandGraph) -> None:
        """Change a graph that names streamed weights into one that brings each to the card once, ahead of its use."""
        steps = graph.steps
        first_uses: dict[_Weight, int] = {}
        last_uses: dict[_Weight, int] = {}
        weights_by_step = [self._weights_in(step) for step in steps]
        for index, weights in enumerate(weights_by_step):
            for weight in weights:
                first_uses.setdefault(weight, index)
                last_uses[weight] = index

        # These map a step's index to the weights whose copies start before it, and to those that it uses first.
        starts = defaultdict[int, list[_Weight]](list)
        arrivals = defaultdict[int, list[_Weight]](list)
        free_from: dict[Buffer, int] = {}
        start = 0
        for weight, first_use in first_uses.items():
            buffer = self._buffer_of[weight]
            # The link takes copies in order, so none may start before one that is needed earlier.
            start = max(start, free_from.get(buffer, 0))
            assert start <= first_use, "two layers use a streaming buffer at once"
            starts[start].append(weight)
            arrivals[first_use].append(weight)
            free_from[buffer] = last_uses[weight] + 1

        graph.steps = []
        for index, step in enumerate(steps):
            if index in starts:
                self._start(graph, starts[index])
            if index in arrivals:
                self._receive(graph, arrivals[index])
            graph.steps.append(self._bound(step) if weights_by_step[index] else step)

    def _weights_in(self, step: Step) -> list[_Weight]:
        buffers = [each.at(0).buffer for each in step.arguments.values() if isinstance(each, _PLACES)]
        return [self._weights[buffer] for buffer in buffers if buffer in self._weights]

    def _start(self, graph: CommandGraph, weights: list[_Weight]) -> None:
        copies = [
            Copy(self._buffer_of[weight].at(part.landed_at), part.source, part.nbytes)
            for weight in weights
            for part in weight.parts
        ]
        graph.steps.append(HostStep("start copies", StartCopies(copies), {}, only_queues=True))

    def _receive(self, graph: CommandGraph, weights: list[_Weight]) -> None:
        buffers = [self._buffer_of[weight] for weight in weights]
        graph.steps.append(HostStep("acquire copies", AcquireCopies(buffers), {}, only_queues=True))
        for weight, buffer in zip(weights, buffers, strict=True):
            for rearrangement in weight.rearrangements:
                rearrangement.record(graph, buffer)

    def _bound(self, step: Step) -> Step:
        """Point a step's arguments at the streaming buffers."""
        arguments = {name: self._bound_argument(argument) for name, argument in step.arguments.items()}
        if isinstance(step, Launch):  # The launch before it may now be one that rearranges its weights.
            return replace(step, arguments=arguments, independent=False)
        return replace(step, arguments=arguments)

    def _bound_argument(self, argument: Argument) -> Argument:
        if not isinstance(argument, _PLACES):
            return argument
        buffer, offset = argument.at(0)
        return self._buffer_of[self._weights[buffer]].at(offset) if buffer in self._weights else argument
