"""How a model marks its reasoning and its tool calls. Each text here is a pattern: see patterns.py.

Calls are `opening` NAME `head` ARGUMENTS, then `between` NAME `head` ARGUMENTS for each further one, then `closing`.
"""

import json
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

from syclama.chat.patterns import NAME, fill_slots


@dataclass(frozen=True)
class Bracketed:
    """Arguments as JSON has them, or much like it."""

    opening: str = "{"
    assign: str = ":"
    closing: str = "}"
    quotes_keys: bool = True
    quote: str = ""  # a mark that stands at both ends of a string, in which nothing is then escaped


@dataclass(frozen=True)
class Tagged:
    """`first` KEY `assign` VALUE `close`, then `next` KEY and so on, and then `end`. A string is written as it is."""

    first: str
    assign: str
    close: str
    next: str
    end: str
    padding: tuple[str, str]  # white space around a value, which is no part of it
    string_assign: str  # what `assign` is exactly, if it tells a string from other values
    has_cdata: bool  # a string may stand in XML's CDATA


@dataclass(frozen=True)
class Calls:
    opening: str
    head: str
    arguments: Bracketed | Tagged
    between: str | None
    closing: str
    # If a call is one JSON object with its name in it: what comes before the first, between two, and after the last.
    around_objects: tuple[str, str | None, str] | None = None

    def written(self, calls: list[tuple[str, Any]]) -> str:
        """Of a syntax whose arguments are JSON."""
        starts = (self.between or self.opening if n else self.opening for n in range(len(calls)))
        pieces = (
            fill_slots(start + NAME + self.head, name, n) + json.dumps(arguments, ensure_ascii=False)
            for n, (start, (name, arguments)) in enumerate(zip(starts, calls, strict=True))
        )
        return "".join(pieces) + self.closing


@dataclass(frozen=True)
class ReplySyntax:
    calls: Calls
    thinking: tuple[str, str] = ("<think>", "</think>")
    around_content: tuple[str, str] = ("", "")
    is_generic: bool = False  # the template knows nothing of its calls
    has_headers: bool = False  # a reply is several messages, each of which says what it is

    @cached_property
    def text(self) -> str:
        """All of its patterns, to look for a vocabulary's tokens in."""

        def flat(value: Any) -> str:
            return " ".join(map(flat, value)) if isinstance(value, tuple) else value if isinstance(value, str) else ""

        return flat(astuple(self)) + " <|start|> <|channel|> <|constrain|> <|message|> <|end|>" * self.has_headers

    def generic(self) -> "ReplySyntax":
        return replace(self, calls=GENERIC_CALLS, is_generic=True)


GENERIC_CALLS = Calls(
    '<tool_call>[{"name": "', '", "arguments": ', Bracketed(), '}, {"name": "', "}]</tool_call>",
    ("<tool_call>", "", "</tool_call>"),
)  # fmt: skip
# gpt-oss writes its headers in another order than its template does, so they cannot be learned.
HARMONY = ReplySyntax(
    Calls("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", Bracketed(), None, ""),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ("<|channel|>final<|message|>", ""),
    has_headers=True,
)
