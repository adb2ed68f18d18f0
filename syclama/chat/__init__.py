"""From messages to a prompt by the model's own template, and from its reply to content, reasoning and tool calls."""

from syclama.chat.reply import Part, ReplyParser
from syclama.chat.template import ChatTemplate, Message

__all__ = ["ChatTemplate", "Message", "Part", "ReplyParser"]
