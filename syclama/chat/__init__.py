"""Turns messages into a prompt with the model's chat template, and its reply into content, reasoning and tool calls.

No code here is written for one model, except for gpt-oss's Harmony format. The rest is inferred from the template.

From messages to a prompt:

- `template` is the entry point. `jinja` compiles the template.
- `analysis` renders the made-up messages of `probes`, and infers the model's `syntax` for reasoning and tool calls.
- `capabilities` finds what the template can render, and `polyfills` rewrites the messages to make up for the rest.
- `images` keeps the place of each image in the text.

From a reply to its parts, while it streams:

- `reply` is the entry point. It calls `calls` for a tool call, that calls `arguments`, and that calls `values`.
- All four are generators that pause when the text runs out. `cursor` explains how, and is the place to start reading.
- On its way, the parser states each `expectation` of what may come next, which constrained decoding enforces. `tools`
  builds the grammars for that.
"""

from syclama.chat.message import Message, Part
from syclama.chat.reply import ReplyParser
from syclama.chat.template import ChatTemplate
from syclama.chat.tools import Tool

__all__ = ["ChatTemplate", "Message", "Part", "ReplyParser", "Tool"]
