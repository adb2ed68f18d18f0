"""The state of a draft head that has no KV cache, and attends to its target model's, as Gemma 4's assistant does."""

from collections.abc import Hashable, Mapping

from sycl_backend import Device
from syclama.layers.network import AttentionState
from syclama.runtime.batch import BatchShape
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.paged import PagedState


class BorrowedState(PagedState):
    """A read-only view of the target's cache. A query sees what the newest position of its sequence sees."""

    def __init__(self, declared: Mapping[int, AttentionState], target: PagedState, settings: ContextSettings) -> None:
        # The base class's constructor would plan pools, and this state has none of its own.
        self.layers = declared.keys()
        self.window = None
        self._target = target
        self._own_pools = {}
        self.pools = {layer: target.pools[state.kv_source_layer or 0] for layer, state in declared.items()}
        self.output_index = target.new_index(settings)
        self.buffers = []
        self.index_buffers = self.output_index.buffers

    def attach(self, device: Device) -> None:
        self._device = device
        self.table = self._target.table

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        return True

    def append(self, batch: BatchShape) -> None:
        """Tell the kernels where the sequences are. Nothing is appended."""
        assert self.output_index
        for seq_id in batch.outputs.counts:
            self._target.make_readable(seq_id)
        self.output_index.write(self._device, self.table, batch.outputs.counts, fillers=batch.outputs.fillers)

    # The target model owns the sequences, so these three do nothing.

    def truncate(self, seq_id: Hashable, length: int) -> bool:
        return False

    def fork(self, source: Hashable, target: Hashable) -> None:
        pass

    def free(self, seq_id: Hashable) -> None:
        pass
