"""The cache and the attention operation on their own, for people who bring their own model."""

from syclama.kv.cache import KVCache
from syclama.kv.operation import attention, plan_attention

__all__ = ["KVCache", "attention", "plan_attention"]
