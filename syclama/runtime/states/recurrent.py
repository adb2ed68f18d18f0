"""The states of the recurrent layers, such as Gated DeltaNet's and Mamba's.

A recurrent state has a fixed size and cannot be truncated. Each layer's pool therefore has spare slots with earlier
states, which a sequence can go back to. To undo a rejected draft, the inputs of a batch's first rows are also kept in a
journal, and the state is recomputed from the rows that were accepted.

The history of a layer's n-gram embeddings is one more pool, with the same slots and a journal of the same rows.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from graphs.recurrent import Checkpoints, DeltaShape, DeltaWeights, StatePool, StateUpdate, delta_rule
from graphs.recurrent.ngram import NgramPool, NgramShape, replay_ngram_journal
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, footprint
from syclama.runtime.batch import BatchShape, max_padded_sequences
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.state import LayerState, SavedTensor

_N_EARLIER_STATES = 4  # A lone sequence can go back to this many.
_N_ROLLBACK_UPDATES = 3  # A rollback skips the rows before a sequence, updates its state, and skips the rest.


def _skip(first_row: int, n_rows: int) -> StateUpdate:
    """Return an update that reads no slot and writes none."""
    return StateUpdate(first_row, n_rows, -1, -1)


def max_cached_states(settings: ContextSettings) -> int:
    """Return for how many finished sequences there are slots."""
    return settings.n_slots + 1


def _n_journaled_rows(settings: ContextSettings) -> int:
    return min(settings.n_ubatch, settings.n_sequences * (settings.n_draft + 1)) if settings.n_draft else 0


def new_checkpoints(settings: ContextSettings) -> Checkpoints:
    """Return a context's table of slots. Tables that go through the same batches keep the same lengths."""
    # A running sequence may read one slot and write another.
    n_slots = max(1 + _N_EARLIER_STATES, 2 * settings.n_slots + max_cached_states(settings))
    return Checkpoints(n_slots, _n_journaled_rows(settings))


class RecurrentState(LayerState):
    """Has a pool of slots for each layer, and one table of which slot holds which sequence at which length."""

    def __init__(
        self, declared: Mapping[int, DeltaShape], ngrams: Mapping[int, NgramShape], settings: ContextSettings
    ) -> None:
        self.layers = declared.keys()
        self.max_cached_prefixes = max_cached_states(settings)
        self._n_journaled = _n_journaled_rows(settings)
        self.checkpoints = new_checkpoints(settings)
        n_slots = self.checkpoints.n_slots
        self.pools = {layer: StatePool(shape, n_slots, self._n_journaled) for layer, shape in declared.items()}
        self.ngram_pools = {layer: NgramPool(shape, n_slots, self._n_journaled) for layer, shape in ngrams.items()}
        # This has all pools, by the layer and the name under which a slot of each is saved.
        self._all_pools: dict[tuple[int, str], StatePool | NgramPool] = {}
        self._all_pools |= {(layer, "state"): pool for layer, pool in self.pools.items()}
        self._all_pools |= {(layer, "state_ngram"): pool for layer, pool in self.ngram_pools.items()}
        # Building a forward graph leaves each layer's weights here, for `rollback_graph`.
        self.weights: dict[int, DeltaWeights] = {}
        # This holds one `StateUpdate` of int32 fields for each sequence of a batch.
        self.updates = Buffer(4 * len(StateUpdate._fields) * max_padded_sequences(settings.n_sequences))
        self.buffers = [buffer for pool in self._all_pools.values() for buffer in pool.buffers]
        self.index_buffers = [self.updates]

    def attach(self, device: Device) -> None:
        self._device = device

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        return True

    def append(self, batch: BatchShape) -> None:
        updates = list(self.checkpoints.append(batch.rows.counts, is_undoable=batch.is_undoable))
        first_row = sum(batch.rows.counts.values())
        for n_rows in batch.rows.fillers:  # These dummy sequences pad the batch to a round size.
            updates.append(_skip(first_row, n_rows))
            first_row += n_rows
        self._device.queue_write(self.updates, np.array(updates, np.int32))

    def resumable_length(self, seq_id: Hashable, length: int) -> int:
        return self.checkpoints.resumable_length(seq_id, length)

    def truncate(self, seq_id: Hashable, length: int) -> bool:
        """Go back to `length`. Return True if that lies inside the journal, so that `rollback_graph` must run."""
        update = self.checkpoints.truncate(seq_id, length)
        if not update:
            return False
        end = update.first_row + update.n_rows
        updates = [_skip(0, update.first_row), update, _skip(end, self._n_journaled - end)]
        self._device.queue_write(self.updates, np.array(updates, np.int32))
        return True

    def rollback_graph(self, facts: DeviceFacts) -> CommandGraph:
        """Build the graph that recomputes a state from the journal's rows that `truncate` has kept."""
        graph = CommandGraph(facts)
        for layer, pool in self.pools.items():
            delta_rule(graph, pool, self.updates, _N_ROLLBACK_UPDATES, self.weights[layer], *pool.journal_inputs)
        for ngram_pool in self.ngram_pools.values():
            replay_ngram_journal(graph, ngram_pool, self.updates, _N_ROLLBACK_UPDATES)
        return graph

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.checkpoints.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        self.checkpoints.free(seq_id)

    def saved_tensors(self, length: int, n_exact: int) -> Iterator[SavedTensor]:
        """List what a prompt cache stores of a sequence, which is one slot of each pool."""
        for (layer, name), pool in self._all_pools.items():
            yield SavedTensor(layer, name, (pool.shape.state_bytes,))

    def unpaged_tensors(self, length: int) -> list[SavedTensor]:
        return list(self.saved_tensors(length, n_exact=0))

    def _current_slot(self, seq_id: Hashable) -> int:
        return self.checkpoints.sequences[seq_id][-1].slot

    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        place = self._all_pools[tensor.layer, tensor.name].slot(self._current_slot(seq_id))
        return self._device.read(place, tensor.shape, np.uint8)

    def can_restore(self, saved_length: int, length: int) -> bool:
        return length == saved_length

    def start_at(self, seq_id: Hashable, length: int) -> None:
        """Give an empty sequence a slot at that length, for `write_tensor` to fill."""
        self.checkpoints.append({seq_id: length}, use_journal=False)

    def write_tensor(self, seq_id: Hashable, tensor: SavedTensor, data: np.ndarray) -> None:
        place = self._all_pools[tensor.layer, tensor.name].slot(self._current_slot(seq_id))
        self._device.write(place, data)

    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        """Lengthen a sequence for a benchmark at depth. The state stays, since its values do not affect its speed."""
        checkpoints = self.checkpoints.sequences[seq_id]
        current = checkpoints[-1]
        checkpoints[-1] = current._replace(length=current.length + copies * count)

    def traffic(self, first: int, count: int) -> int:
        """Return the bytes of state that decoding `count` tokens reads, for a benchmark's share of the bandwidth."""
        return count * sum(pool.shape.state_bytes for pool in self._all_pools.values())

    def figures(self) -> Counter[str]:
        """Return the counts of layers and bytes that `syclama plan` prints."""
        return Counter(recurrent_layers=len(self.pools), recurrent_bytes=footprint(self.buffers))
