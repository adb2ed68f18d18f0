"""The paged cache of attention layers that have an indexer, which keeps one more key for each block of positions.

Those keys lie in pages with the numbers of the KV cache's, and are shared, copied and saved with them. A sequence can
go back to the end of any block, and to those lengths inside one that `OpenBlocks` keeps.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from dequant import F32
from graphs.cache.block_key import BlockKeyLayout
from graphs.cache.block_pool import BlockPool
from graphs.cache.open_blocks import ROW_FIELDS, OpenBlocks
from graphs.cache.pages import PageUpdates
from graphs.rows import Rows
from graphs.selection import SelectionSpec, select_blocks
from sycl_backend import Buffer, CommandGraph, DeviceFacts, Scratch, footprint
from syclama.layers.network import AttentionState, IndexerShape
from syclama.runtime.batch import BatchShape
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.paged import PAGE_SIZE, PagedState
from syclama.runtime.states.recurrent import max_cached_states, new_checkpoints
from syclama.runtime.states.state import SavedTensor
from syclama.weights import Shard

_KEYS = "indexer_keys"
_OPEN_BLOCK = "indexer_open"
_INT_BYTES = 4


def block_key_layout(indexer: IndexerShape, settings: ContextSettings) -> BlockKeyLayout:
    return BlockKeyLayout(indexer.head_dim, quantized=settings.type_k != F32)


class IndexedState(PagedState):
    """Adds a pool of block keys to each layer that has an indexer. All have blocks of one size."""

    def __init__(
        self, declared: Mapping[int, AttentionState], facts: DeviceFacts, settings: ContextSettings, shard: Shard
    ) -> None:
        super().__init__(declared, facts, settings, shard)
        self._indexers = {layer: state.indexer for layer, state in declared.items() if state.indexer}
        (self._block_size,) = {indexer.block_size for indexer in self._indexers.values()}
        self.can_rewind = False
        self.max_cached_prefixes = max_cached_states(settings)
        n_recent = max(settings.n_draft, settings.n_guesses) + 1
        self.open_blocks = OpenBlocks(self._block_size, new_checkpoints(settings), settings.n_sequences, n_recent)
        self.block_pools = {
            layer: BlockPool(
                block_key_layout(indexer, settings),
                indexer.block_size,
                indexer.rope_dims,
                PAGE_SIZE,
                self._n_pages,
                self.open_blocks.n_slots,
            )
            for layer, indexer in self._indexers.items()
        }
        self._block_buffers = [buffer for pool in self.block_pools.values() for buffer in pool.buffers]
        self.buffers += self._block_buffers
        self.block_rows = Buffer(_INT_BYTES * ROW_FIELDS * settings.n_ubatch)
        self.index_buffers.append(self.block_rows)

    def select(
        self, graph: CommandGraph, layer: int, queries: Rows, n_sequences: int, n_keys: int, n_blocks: int
    ) -> Rows:
        """Record the scan of up to `n_keys` positions. Return int32 rows: the best `n_blocks`, and the open block."""
        pool = self.block_pools[layer]
        n_heads = self._indexers[layer].n_heads
        n_rows = queries.count
        spec = SelectionSpec(pool.layout, n_heads, pool.block_size, n_blocks, PAGE_SIZE, n_keys, n_rows, n_sequences)
        width = n_blocks + 1
        table = Scratch("chosen blocks", _INT_BYTES * n_rows * width).at(0)
        select_blocks(graph, spec, queries, pool.keys, pool.page_bytes, self.index, table)
        return Rows(table, n_rows, width, width)

    def _apply(self, updates: PageUpdates) -> None:
        super()._apply(updates)
        for pool in self.block_pools.values():
            pool.copy_pages(self._device, updates.copies)

    def append(self, batch: BatchShape) -> None:
        super().append(batch)
        rows = self.open_blocks.append(batch.rows.counts, batch.rows.sizes.n_rows, batch.is_undoable)
        self._device.queue_write(self.block_rows, rows)

    def resumable_length(self, seq_id: Hashable, length: int) -> int:
        return self.open_blocks.resumable_length(seq_id, super().resumable_length(seq_id, length))

    def truncate(self, seq_id: Hashable, length: int) -> bool:
        self.open_blocks.truncate(seq_id, length)
        return super().truncate(seq_id, length)

    def fork(self, source: Hashable, target: Hashable) -> None:
        super().fork(source, target)
        self.open_blocks.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        super().free(seq_id)
        self.open_blocks.free(seq_id)

    def saved_tensors(self, length: int, n_exact: int) -> Iterator[SavedTensor]:
        yield from super().saved_tensors(length, n_exact)
        n_finished, n_open = divmod(length, self._block_size)
        for layer, pool in self.block_pools.items():
            if n_finished:
                yield SavedTensor(layer, _KEYS, (n_finished, pool.layout.key_bytes))
            if n_open:
                yield SavedTensor(layer, _OPEN_BLOCK, (pool.slot_bytes,))

    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        if tensor.name == _KEYS:
            return self.block_pools[tensor.layer].read_keys(self._device, self.table[seq_id].pages, tensor.shape[0])
        if tensor.name == _OPEN_BLOCK:
            slot = self.open_blocks.current_slot(seq_id)
            assert slot is not None
            return self._device.read(self.block_pools[tensor.layer].slot(slot), tensor.shape, np.uint8)
        return super().read_tensor(seq_id, tensor)

    def can_restore(self, saved_length: int, length: int) -> bool:
        return length == saved_length or length % self._block_size == 0

    def start_at(self, seq_id: Hashable, length: int) -> None:
        super().start_at(seq_id, length)
        self.open_blocks.start_at(seq_id, length)

    def write_tensor(self, seq_id: Hashable, tensor: SavedTensor, data: np.ndarray) -> None:
        if tensor.name == _KEYS:
            self.block_pools[tensor.layer].write_keys(
                self._device, self.table[seq_id].pages, data.reshape(tensor.shape)
            )
        elif tensor.name != _OPEN_BLOCK:
            super().write_tensor(seq_id, tensor, data)
        elif (slot := self.open_blocks.current_slot(seq_id)) is not None:  # A shorter prefix ends with a block.
            self._device.write(self.block_pools[tensor.layer].slot(slot), data)

    def unpaged_tensors(self, length: int) -> list[SavedTensor]:
        return [tensor for tensor in self.saved_tensors(length, n_exact=0) if tensor.name == _OPEN_BLOCK]

    def page_tensors(self, n_rows: int, is_exact: bool) -> list[SavedTensor]:
        tensors = super().page_tensors(n_rows, is_exact)
        n_blocks = n_rows // self._block_size
        if n_blocks and not is_exact:
            for layer, pool in self.block_pools.items():
                tensors.append(SavedTensor(layer, _KEYS, (n_blocks, pool.layout.key_bytes)))
        return tensors

    def read_page(self, seq_id: Hashable, number: int, tensor: SavedTensor) -> np.ndarray:
        if tensor.name != _KEYS:
            return super().read_page(seq_id, number, tensor)
        return self.block_pools[tensor.layer].read_keys(self._device, [self._page(seq_id, number)], tensor.shape[0])

    def write_page(self, seq_id: Hashable, number: int, tensor: SavedTensor, data: np.ndarray) -> None:
        if tensor.name == _KEYS:
            self.block_pools[tensor.layer].write_keys(self._device, [self._page(seq_id, number)], data)
        else:
            super().write_page(seq_id, number, tensor, data)

    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        pages = self.table[seq_id].pages
        n_before = len(pages)
        super().repeat_end(seq_id, count, copies)
        pairs = [(pages[new], pages[max(new - count // PAGE_SIZE, 0)]) for new in range(n_before, len(pages))]
        for pool in self.block_pools.values():
            pool.copy_pages(self._device, pairs)
        self.open_blocks.lengthen(seq_id, copies * count // self._block_size)

    def traffic(self, first: int, count: int) -> int:
        lengths = np.arange(first + 1, first + count + 1)
        nbytes = 0
        for layer, pool in self.pools.items():
            n_keys = lengths
            if indexer := self._indexers.get(layer):
                is_sparse = lengths > indexer.max_dense_length
                n_scanned = (lengths // indexer.block_size)[is_sparse].sum()
                nbytes += int(n_scanned) * self.block_pools[layer].layout.key_bytes
                n_keys = np.where(is_sparse, indexer.n_positions + lengths % indexer.block_size, lengths)
            nbytes += int(n_keys.sum()) * pool.shape.page_bytes // PAGE_SIZE
        return nbytes

    def figures(self) -> Counter[str]:
        n_positions = max(indexer.n_positions for indexer in self._indexers.values())
        own = Counter(
            indexed_layers=len(self._indexers),
            indexed_positions=n_positions,
            indexer_bytes=footprint(self._block_buffers),
        )
        return super().figures() + own
