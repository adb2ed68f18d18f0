"""The one owner of a context's cache. Code outside this package and `states` uses `KVCacheManager` alone."""

from syclama.runtime.kv_cache.device_store import CacheObserver, DeviceKVStore
from syclama.runtime.kv_cache.disk_entries import DiskEntries
from syclama.runtime.kv_cache.manager import KVCacheManager, PageUsage
from syclama.runtime.kv_cache.request import MIN_CACHED_PREFIX, CheckpointPriority, new_seq_id

__all__ = [
    "MIN_CACHED_PREFIX",
    "CacheObserver",
    "CheckpointPriority",
    "DeviceKVStore",
    "DiskEntries",
    "KVCacheManager",
    "PageUsage",
    "new_seq_id",
]
