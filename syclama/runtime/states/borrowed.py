"""Another model's caches, as its assistant reads them."""

from collections.abc import Hashable, Mapping

from sycl_backend import Device
from syclama.layers.network import AttentionState
from syclama.runtime.batch import BatchShape
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.paged import PagedState


class BorrowedState(PagedState):
    """A query sees what the newest position of its sequence sees, and changes nothing."""

    def __init__(self, declared: Mapping[int, AttentionState], lender: PagedState, settings: ContextSettings) -> None:
        self.layers, self.window, self._lender, self._own = declared.keys(), None, lender, {}
        self.pools = {layer: lender.pools[state.kv_source_layer or 0] for layer, state in declared.items()}
        self.indexes = {True: lender.new_index(settings)}
        self.buffers, self.index_buffers = [], self.indexes[True].buffers

    def attach(self, device: Device) -> None:
        self._device, self.table = device, self._lender.table

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        return True

    def append(self, batch: BatchShape) -> None:
        for seq_id in batch.wanted.counts:
            self._lender.settle(seq_id)
        self.indexes[True].write(self._device, self.table, batch.wanted.counts, fillers=batch.wanted.fillers)

    def go_back(self, seq_id: Hashable, length: int) -> bool:
        return False

    def fork(self, source: Hashable, target: Hashable) -> None:
        pass

    def free(self, seq_id: Hashable) -> None:
        pass
