"""syclama.KVCache"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from dequant import cache_format
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, PageTable, store
from graphs.cache.pages import pages_for
from sycl_backend import Arena, Device, Error, Recording, Replay, footprint, open_device, round_up
from syclama.checks import whole_number
from syclama.kv.arrays import checked_heads, row_counts, sequence_name, upload_rows

Sequences = Hashable | Mapping[Any, int]
_MANY_PAGES = 64


def _default_page_size(capacity: int) -> int:
    """Each sequence wastes part of a page, so a small cache gets small pages."""
    return next(size for size in (64, 32, 16) if capacity >= _MANY_PAGES * size or size == 16)


class KVCache:
    """The keys and values of one layer, for any number of sequences, in pages of GGUF blocks on a device.

    `capacity` counts the tokens of all sequences, each rounded up to whole pages. With a `window`, old pages are
    evicted, and a sequence needs only the window plus its longest append.
    """

    def __init__(
        self,
        n_kv_heads: int,
        head_dim: int,
        capacity: int,
        type_k: str = "f16",
        type_v: str = "f16",
        head_dim_v: int | None = None,
        window: int | None = None,
        page_size: int | None = None,
        rotate: bool = False,
        device: str | Device | None = None,
    ) -> None:
        head_dim, capacity = whole_number("head_dim", head_dim, 1), whole_number("capacity", capacity, 1)
        head_dim_v = head_dim if head_dim_v is None else whole_number("head_dim_v", head_dim_v, 1)
        window = None if window is None else whole_number("window", window, 1)
        page_size = _default_page_size(capacity) if page_size is None else whole_number("page_size", page_size, 1)
        layout = HeadLayout(head_dim, head_dim_v, cache_format(type_k), cache_format(type_v), bool(rotate))
        shape = CacheShape(whole_number("n_kv_heads", n_kv_heads, 1, 1 << 16), layout, window, page_size)
        self._device = open_device(device)
        n_pages, purpose = pages_for(capacity, page_size, window), f"a cache of {capacity} tokens"
        self._device.require_memory(n_pages * shape.page_bytes, purpose)
        self._pool = PagePool(self._device.facts, shape, n_pages)
        self._device.allocate(self._pool.buffers, purpose)
        self._pool.link(self._device)
        self._table = PageTable(capacity, page_size, window)
        self._arena, self._index = Arena(), BatchIndex(0, 0, 0)

    @property
    def nbytes(self) -> int:
        """The device memory that its pages take."""
        return footprint(self._pool.buffers)

    def length(self, seq: Hashable = 0) -> int:
        """The positions that `seq` has had, evicted ones included; 0 if there is no such sequence."""
        return self._table[seq].length if sequence_name(seq) in self._table.sequences else 0

    def append(self, k: np.ndarray, v: np.ndarray, seq: Sequences = 0) -> None:
        """Add [tokens, kv_heads, head_dim] to `seq`, which starts here if it is new. A full cache stays as it was."""
        shape = self._pool.shape
        k = checked_heads("k", k, shape.n_kv_heads, shape.layout.head_dim)
        v = checked_heads("v", v, shape.n_kv_heads, shape.layout.head_dim_v)
        if len(k) != len(v):
            raise Error(f"k has {len(k)} tokens and v has {len(v)}")
        counts = row_counts(seq, len(k))
        self._table.check_room(counts)
        recording, index = Recording(self._device.facts), self._index_for(counts)
        rows = upload_rows(recording, "k", k), upload_rows(recording, "v", v)
        store(recording, self._pool, kv=rows, slots=index.slots(0))
        replay = self._prepare(recording)
        appended = self._table.append(counts)
        self._pool.copy_pages(self._device, appended.copies)
        index.write(self._device, self._table, {}, appended.slots)
        replay.run()

    def truncate(self, n: int, seq: Hashable = 0) -> None:
        """Keep the first `n` positions. A windowed cache can always go back to before its latest append, or to 0."""
        self._table.truncate(sequence_name(seq), whole_number("the number of positions to keep", n, 0))

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start the new sequence `target` as a copy of `source`. They share pages until one of them writes."""
        self._table.fork(sequence_name(source), sequence_name(target))

    def free(self, seq: Hashable) -> None:
        self._table.free(sequence_name(seq))

    def _index_for(self, counts: Mapping[Hashable, int]) -> BatchIndex:
        held = sum(len(self._table[seq].pages) for seq in counts if seq in self._table.sequences)
        # Room for pages comes in steps, so that a growing sequence seldom needs a new buffer.
        needed = BatchIndex(len(counts), sum(counts.values()), round_up(held + 1, 256))
        if needed.buffer.nbytes > self._index.buffer.nbytes:
            self._device.allocate([needed.buffer])
            self._index = needed
        return self._index

    def _prepare(self, recording: Recording) -> Replay:
        self._arena.grow(self._device, recording.demand())
        return Replay(self._device, recording, self._arena)
