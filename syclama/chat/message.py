"""The messages that go into a chat template, and the parts that come out of the reply's parser."""

from typing import Any, Literal, NamedTuple

# A message has OpenAI's shape: "role" and "content", and maybe "reasoning_content", "tool_calls" or "tool_call_id".
Message = dict[str, Any]


def text_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Part(NamedTuple):
    """A piece of a streamed reply.

    A tool call streams as one "begin" part and then "arguments" parts. Once it is complete, it comes again whole, as
    a "call" part. If it breaks off instead, its raw text comes as a "content" part that carries the tool's name.
    """

    kind: Literal["content", "reasoning", "call", "begin", "arguments"]
    text: str
    """For "arguments" and "call", this is JSON."""
    name: str = ""
    """The tool's name."""
