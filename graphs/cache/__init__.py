"""The paged KV cache: bookkeeping in `pages` and `twinned`, which layers may share, and a layer's memory in `pool`."""

from graphs.cache.batch import BatchIndex, BiasSpan, Segment
from graphs.cache.ends import Ends
from graphs.cache.pages import PageTable
from graphs.cache.pool import PagePool
from graphs.cache.shape import CacheShape, HeadLayout
from graphs.cache.store import store
from graphs.cache.twinned import TwinnedTable
from graphs.cache.twins import prepare_pages, seal

__all__ = [
    "BatchIndex",
    "BiasSpan",
    "CacheShape",
    "Ends",
    "HeadLayout",
    "PagePool",
    "PageTable",
    "Segment",
    "TwinnedTable",
    "prepare_pages",
    "seal",
    "store",
]
