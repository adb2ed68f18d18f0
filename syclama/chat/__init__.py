"""From messages to a prompt by the model's own template, and from its reply to content, reasoning and tool calls."""

from syclama.chat.calls import Part
from syclama.chat.learning import Message
from syclama.chat.reply import ReplyParser
from syclama.chat.template import ChatTemplate
from syclama.chat.tools import Tool

__all__ = ["ChatTemplate", "Message", "Part", "ReplyParser", "Tool"]
