"""What `LLM` gives back."""

import json
from collections import abc
from dataclasses import dataclass
from typing import Any

from syclama.generation import Sequence
from syclama.llm.answer import Delta


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, that were not evaluated again
    completion_tokens: int


@dataclass(frozen=True)
class Reply:
    """A whole one, or in a stream what is new since the last piece."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[int]  # that were generated
    finish_reason: str | None  # stop, length or tool_calls; in a stream, None until the last piece
    usage: Usage  # so far
    index: int = 0  # of its prompt, in a list of them


def reply_of(deltas: abc.Sequence[Delta], sequence: Sequence, n_generated: int) -> Reply:
    parts = [part for delta in deltas for part in delta.parts]
    text, reasoning = ("".join(part.text for part in parts if part.kind == kind) for kind in ("content", "reasoning"))
    calls = [ToolCall(part.name, json.loads(part.text)) for part in parts if part.kind == "call"]
    tokens = [token for delta in deltas for token in delta.tokens]
    usage = Usage(sequence.n_prompt, sequence.n_cached or 0, n_generated)
    return Reply(text, reasoning, calls, tokens, deltas[-1].finish, usage, deltas[-1].choice)
