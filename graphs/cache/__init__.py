"""The paged KV cache: bookkeeping in `pages` and `twinned`, which layers may share, and a layer's memory in `pool`."""

from graphs.cache.batch import BatchIndex, BiasSpan, Segment
from graphs.cache.exact_ends import ExactEnds
from graphs.cache.exact_ends_table import ExactEndsTable
from graphs.cache.fp16_pages import prepare_pages, quantize_pages
from graphs.cache.pages import PageTable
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
    "PagePool",
    "PageTable",
    "Segment",
    "prepare_pages",
    "quantize_pages",
    "store",
]
