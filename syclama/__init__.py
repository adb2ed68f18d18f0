"""Run GGUF language models on SYCL devices, with fast attention over a quantized KV cache.

What this module exports is the public API; everything else may change.
"""

from graphs.attention import Plan
from sycl_backend import Error
from syclama.context import Context
from syclama.model import Model, load

__all__ = ["Context", "Error", "Model", "Plan", "load"]
