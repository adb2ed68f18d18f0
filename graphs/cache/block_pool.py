"""The device memory of one layer's indexer, and the kernel that writes its keys and prepares its queries.

The indexer has one key for each block of positions. Its pages have the numbers of the KV cache's, so one page table
serves both. `open_blocks.py` says how the block that is still unfinished is kept.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from graphs.cache.block_key import BlockKeyLayout
from graphs.norm import Norm
from graphs.rope import RopeTable
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, Device, Kernel, Place, Pointer, ceil_div, constants, read_cl

_FLOAT_BYTES = 4
_MIN_HEADS_PER_CORE = 64


class BlockPool:
    """One layer's pages of block keys, and its slots for unfinished blocks. The caller allocates `buffers`."""

    def __init__(
        self, layout: BlockKeyLayout, block_size: int, rope_dims: int, page_size: int, n_pages: int, n_slots: int
    ) -> None:
        self.layout = layout
        self.block_size = block_size
        self.blocks_per_page = page_size // block_size
        self.page_bytes = self.blocks_per_page * layout.key_bytes
        self.slot_bytes = _FLOAT_BYTES * (layout.head_dim + 2 * rope_dims)
        self.keys = Buffer(n_pages * self.page_bytes)
        self.open_blocks = Buffer(n_slots * self.slot_bytes)
        self.buffers = [self.keys, self.open_blocks]

    def page(self, page: int) -> Pointer:
        return self.keys.at(page * self.page_bytes)

    def slot(self, slot: int) -> Pointer:
        return self.open_blocks.at(slot * self.slot_bytes)

    def copy_pages(self, device: Device, copies: Iterable[tuple[int, int]]) -> None:
        """Copy each (target, source)."""
        for target, source in copies:
            device.copy(self.page(target), self.page(source), self.page_bytes)

    def read_keys(self, device: Device, pages: Sequence[int], n_blocks: int) -> np.ndarray:
        """Return the bytes of the first `n_blocks` keys in `pages`, as [block][bytes]."""
        n_pages = ceil_div(n_blocks, self.blocks_per_page)
        contents = [device.read(self.page(page), self.page_bytes, np.uint8) for page in pages[:n_pages]]
        return np.concatenate(contents).reshape(-1, self.layout.key_bytes)[:n_blocks]

    def write_keys(self, device: Device, pages: Sequence[int], keys: np.ndarray) -> None:
        """Write as much of what `read_keys` returned as `pages` hold."""
        for page, first in zip(pages, range(0, len(keys), self.blocks_per_page), strict=False):
            device.write(self.page(page), keys[first : first + self.blocks_per_page])


@cache
def _kernel(layout: BlockKeyLayout, block_size: int, rope_dims: int, interleaved: bool) -> Kernel:
    defines = constants(BLOCK_SIZE=block_size, ROPE_DIMS=rope_dims, INTERLEAVED=interleaved)
    return Kernel("store_block_keys", defines, layout.code(), read_cl(__file__, "block_pool"))


def store_block_keys(
    graph: CommandGraph,
    pool: BlockPool,
    *,
    k: Rows,
    k_norm: Norm,
    q: Rows | None,
    q_norm: Norm,
    table: RopeTable,
    block_rows: Place,
    slots: Place,
) -> Rows | None:
    """Store the keys of the blocks that a batch finishes. Return `q` after its norm and RoPE, if it is given.

    Args:
        k: The raw keys, as [token][head size].
        q: The raw queries, as [token][head][head size].
        table: RoPE's cosines and sines for these tokens.
        block_rows: What `OpenBlocks.append` returned for them.
        slots: An int for each token, its slot in the KV cache.
    """
    n_heads = q.width // pool.layout.head_dim if q else 0
    queries = Rows.scratch(q.count, q.width, kind="indexer's queries") if q else None
    graph.launch(
        _kernel(pool.layout, pool.block_size, table.rope.dims, table.rope.interleaved),
        k.count * (n_heads + 1) * graph.facts.hardware.threads_per_row,
        grain=_MIN_HEADS_PER_CORE,
        block_rows=block_rows,
        slots=slots,
        n_heads=n_heads,
        q=q.place if q else None,
        q_stride=q.stride if q else 0,
        q_weight=q_norm.weight,
        q_epsilon=q_norm.epsilon,
        k=k.place,
        k_stride=k.stride,
        k_weight=k_norm.weight,
        k_epsilon=k_norm.epsilon,
        rope=table.rows.place,
        rope_stride=table.rows.stride,
        queries=queries.place if queries else None,
        queries_stride=queries.stride if queries else 0,
        keys=pool.keys,
        open_blocks=pool.open_blocks,
    )
    return queries
