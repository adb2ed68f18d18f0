"""Text in and text out. Python programs, the commands and the server all go through `LLM`."""

from syclama.llm.llm import LLM
from syclama.llm.reply import Reply, ToolCall, Usage

__all__ = ["LLM", "Reply", "ToolCall", "Usage"]
