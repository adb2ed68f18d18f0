"""The paged KV cache: bookkeeping in `pages`, which layers may share, and each layer's memory in `pool`."""

from graphs.cache.batch import BatchIndex, BiasSpan, Segment
from graphs.cache.pages import PageTable
from graphs.cache.pool import PagePool
from graphs.cache.shape import CacheShape, HeadLayout
from graphs.cache.store import store

__all__ = ["BatchIndex", "BiasSpan", "CacheShape", "HeadLayout", "PagePool", "PageTable", "Segment", "store"]
