"""Run GGUF language models on SYCL devices, with fast attention over a quantized KV cache.

What this module and `syclama.transformers` export is the public API; everything else may change.
"""

from graphs.attention import Plan
from sycl_backend import Error
from syclama.context import Context
from syclama.kv import KVCache, attention, plan_attention
from syclama.model import Model, load

__all__ = ["Context", "Error", "KVCache", "Model", "Plan", "attention", "load", "plan_attention"]
