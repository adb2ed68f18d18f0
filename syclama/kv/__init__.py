"""The KV cache and the attention operation on their own, for people who bring their own model.

`cache` and `operation` hold the public API. Both work on a `storage.CacheStorage`, which owns the device memory.
"""

from syclama.kv.cache import KVCache
from syclama.kv.operation import attention, plan_attention

__all__ = ["KVCache", "attention", "plan_attention"]
