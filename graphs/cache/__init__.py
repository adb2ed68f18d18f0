"""The paged KV cache.

A page table says which pages hold which positions of which sequence, and involves no device. Layers that keep the same
positions share one table, and each layer has its own `PagePool` of device memory. A batch takes these steps:

1. `PageTable.append` gives the new tokens their slots, and returns `PageUpdates`.
2. `prepare_pages` carries those updates out on the device, such as the copies of shared pages.
3. `BatchIndex.write` uploads the slots and the sequences' page lists.
4. In each layer, `store` writes K and V. For a centred type, `quantize_pages` follows. Attention then reads the pool.

Two things are our own. *Exact ends* are a sequence's first and last positions, which a quantized cache also keeps in
FP16 pages: see `exact_ends`. The *centred* types kv4, kv3 and kv2 subtract each page's mean before they quantize.
"""

from graphs.cache.batch import BatchIndex, BiasSpan, Segment, max_filled_pages
from graphs.cache.exact_ends import ExactEnds, IsExact
from graphs.cache.exact_ends_table import ExactEndsTable
from graphs.cache.fp16_pages import prepare_pages, quantize_pages
from graphs.cache.pages import PageTable, PageUpdates, pages_for
from graphs.cache.pool import PagePool
from graphs.cache.shape import CacheShape, HeadLayout
from graphs.cache.store import store

__all__ = [
    "BatchIndex",
    "BiasSpan",
    "CacheShape",
    "ExactEnds",
    "ExactEndsTable",
    "HeadLayout",
    "IsExact",
    "PagePool",
    "PageTable",
    "PageUpdates",
    "Segment",
    "max_filled_pages",
    "pages_for",
    "prepare_pages",
    "quantize_pages",
    "store",
]
