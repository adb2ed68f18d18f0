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
    from syclama.llm import LLM, Logprob, Reply, ToolCall, Usage
    from syclama.llm.async_llm import AsyncLLM
    from syclama.model import Model, load
    from syclama.runtime.int8_report import Int8Use

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "Context",
    "Error",
    "Int8Use",
    "KVCache",
    "Logprob",
    "Model",
    "Plan",
    "Reply",
    "ToolCall",
    "Usage",
    "attention",
    "load",
    "plan_attention",
]

# Each name's module is imported at its first use, so that importing this package is quick.
_MODULES = {
    "AsyncLLM": "syclama.llm.async_llm",
    "Context": "syclama.context",
    "Int8Use": "syclama.runtime.int8_report",
    "KVCache": "syclama.kv",
    "LLM": "syclama.llm",
    "Logprob": "syclama.llm",
    "Model": "syclama.model",
    "Plan": "graphs.attention",
    "Reply": "syclama.llm",
    "ToolCall": "syclama.llm",
    "Usage": "syclama.llm",
    "attention": "syclama.kv",
    "load": "syclama.model",
    "plan_attention": "syclama.kv",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'syclama' has no attribute {name!r}")
        value = getattr(import_module(_MODULES[name]), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
