"""Run GGUF language models on SYCL devices, with fast attention over a quantized KV cache.

What this module and `syclama.transformers` export is the public API; everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sycl_backend.errors import Error

if TYPE_CHECKING:
    from graphs.attention import Plan
    from syclama.context import Context
    from syclama.kv import KVCache, attention, plan_attention
    from syclama.llm import LLM, Reply, ToolCall, Usage
    from syclama.model import Model, load

__all__ = ["LLM", "Context", "Error", "KVCache", "Model", "Plan", "Reply", "ToolCall", "Usage"]
__all__ += ["attention", "load", "plan_attention"]

# Each loads on first use, so that importing this package is quick.
_HOMES = {"Plan": "graphs.attention", "Context": "syclama.context", "Model": "syclama.model", "load": "syclama.model"}
_HOMES |= dict.fromkeys(("KVCache", "attention", "plan_attention"), "syclama.kv")
_HOMES |= dict.fromkeys(("LLM", "Reply", "ToolCall", "Usage"), "syclama.llm")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'syclama' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
