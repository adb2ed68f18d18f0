"""The states of the recurrent layers, with a few earlier ones to go back to."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from itertools import accumulate

import numpy as np

from graphs.recurrent import Checkpoints, DeltaShape, DeltaWeights, StatePool, StateUpdate, delta_rule
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, footprint
from syclama.runtime.batch import BatchShape, most_sequences
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.state import Saved, State

CHECKPOINTS = 4  # earlier states that a lone sequence can go back to


class RecurrentState(State):
    def __init__(self, declared: Mapping[int, DeltaShape], settings: ContextSettings) -> None:
        self.layers, self.most_kept = declared.keys(), settings.n_slots + 1
        n_slots = max(1 + CHECKPOINTS, 2 * settings.n_slots + self.most_kept)
        self._n_journaled = settings.n_draft and min(settings.n_ubatch, settings.n_sequences * (settings.n_draft + 1))
        self.checkpoints = Checkpoints(n_slots, self._n_journaled)
        self.pools = {layer: StatePool(shape, n_slots, self._n_journaled) for layer, shape in declared.items()}
        self.weights: dict[int, DeltaWeights] = {}  # which the first recording of a pass leaves here
        self.moves = Buffer(4 * len(StateUpdate._fields) * most_sequences(settings.n_sequences))
        self.buffers = [buffer for pool in self.pools.values() for buffer in pool.buffers]
        self.index_buffers = [self.moves]

    def attach(self, device: Device) -> None:
        self._device = device

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        return True

    def append(self, batch: BatchShape) -> None:
        counts, fillers, _ = batch.rows
        firsts = accumulate(fillers, initial=sum(counts.values()))
        idle = [StateUpdate(first, n_rows, -1, -1) for first, n_rows in zip(firsts, fillers, strict=False)]
        self._device.write(self.moves, np.array(self.checkpoints.append(counts) + idle, np.int32))

    def keepable(self, seq_id: Hashable, length: int) -> int:
        return self.checkpoints.resumable_length(seq_id, length)

    def go_back(self, seq_id: Hashable, length: int) -> bool:
        if move := self.checkpoints.truncate(seq_id, length):
            end = move.first_row + move.n_rows
            moves = StateUpdate(0, move.first_row, -1, -1), move, StateUpdate(end, self._n_journaled - end, -1, -1)
            self._device.write(self.moves, np.array(moves, np.int32))
        return bool(move)

    def record_again(self, facts: DeviceFacts) -> CommandGraph:
        graph = CommandGraph(facts)
        for layer, pool in self.pools.items():
            delta_rule(graph, pool, self.moves, 3, self.weights[layer], *pool.journal_inputs)
        return graph

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.checkpoints.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        self.checkpoints.free(seq_id)

    def saved(self, length: int, n_exact: int) -> Iterator[Saved]:
        return (Saved(layer, "state", (pool.shape.state_bytes,)) for layer, pool in self.pools.items())

    def _slot(self, seq_id: Hashable) -> int:
        return self.checkpoints.sequences[seq_id][-1].slot

    def save(self, seq_id: Hashable, tensor: Saved) -> np.ndarray:
        return self._device.read(self.pools[tensor.layer].slot(self._slot(seq_id)), tensor.shape, np.uint8)

    def can_restore(self, saved_length: int, length: int) -> bool:
        return length == saved_length

    def start_at(self, seq_id: Hashable, length: int) -> None:
        self.checkpoints.append({seq_id: length}, use_journal=False)

    def restore(self, seq_id: Hashable, tensor: Saved, data: np.ndarray) -> None:
        self._device.write(self.pools[tensor.layer].slot(self._slot(seq_id)), data)

    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        """A state's values do not change its cost."""
        points = self.checkpoints.sequences[seq_id]
        points[-1] = points[-1]._replace(length=points[-1].length + copies * count)

    def traffic(self, first: int, count: int) -> int:
        return count * sum(pool.shape.state_bytes for pool in self.pools.values())

    def figures(self) -> Counter[str]:
        return Counter(recurrent_layers=len(self.pools), recurrent_bytes=footprint(self.buffers))
