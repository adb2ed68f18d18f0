"""What `LLM` gives back."""

import json
from collections import abc
from dataclasses import dataclass
from typing import Any

from syclama.generation import Sequence
from syclama.llm.answer import Delta


@dataclass(frozen=True)
class ToolCall:
    """A model's call of one of the request's tools."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Usage:
    """The token counts of a reply."""

    prompt_tokens: int
    cached_tokens: int  # These tokens of the prompt came from the prefix cache.
    completion_tokens: int


@dataclass(frozen=True)
class Reply:
    """A whole reply, or in a stream what is new since the last piece."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # These are the generated tokens, without the prompt.
    finish_reason: str | None  # It is stop, length or tool_calls. In a stream it is None until the last piece.
    usage: Usage  # In a stream, it counts all pieces so far.
    index: int = 0  # This is the place of the reply's prompt in a list of prompts.


def reply_of(deltas: abc.Sequence[Delta], sequence: Sequence, n_generated: int) -> Reply:
    """Join consecutive deltas of one answer, by the end of which it had `n_generated` tokens."""
    parts = [part for delta in deltas for part in delta.parts]
    return Reply(
        text="".join(part.text for part in parts if part.kind == "content"),
        reasoning="".join(part.text for part in parts if part.kind == "reasoning"),
        tool_calls=[ToolCall(part.name, json.loads(part.text)) for part in parts if part.kind == "call"],
        tokens=[token for delta in deltas for token in delta.tokens],
        finish_reason=deltas[-1].finish,
        usage=Usage(sequence.n_prompt, sequence.n_cached or 0, n_generated),
        index=deltas[-1].choice,
    )
