"""Text in and text out: the `Engine` that Python programs, the commands and the server all use, and `LLM` on top."""

from syclama.llm.llm import LLM
from syclama.llm.reply import Logprob, Reply, ToolCall, Usage

__all__ = ["LLM", "Logprob", "Reply", "ToolCall", "Usage"]
