"""Describes how a model marks its reasoning and its tool calls. `analysis.py` infers this from its chat template.

Each string here is a pattern: fixed text in which white space does not matter, and which may have a slot for the
tool's name or the call's id (see `patterns.py`).
"""

import json
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from syclama.chat.patterns import NAME, fill_slots


@dataclass(frozen=True)
class BracketedSyntax:
    """Arguments in brackets, such as `{"city": "Paris"}` or `(city="Paris")`. The defaults describe JSON."""

    opening: str = "{"
    assign: str = ":"
    closing: str = "}"
    quotes_keys: bool = True
    raw_quote: str = ""
    """A marker at both ends of a string, such as Gemma's <|"|>. Nothing is escaped inside it."""


@dataclass(frozen=True)
class TaggedSyntax:
    """Arguments between tags, such as `<parameter=city>Paris</parameter>`. A string has no quotes and no escapes.

    The layout is `before_first` KEY `assign` VALUE `after_value`, then `before_next` KEY and so on, and then `end`.
    """

    before_first: str
    assign: str
    after_value: str
    before_next: str
    end: str
    padding: tuple[str, str]
    """The white space before and after a value that is not part of it."""
    string_assign: str
    """If `assign` states the value's type, as in `string="true">`, this is its text for a string. If not, it is ""."""
    has_cdata: bool
    """Whether a string may be wrapped in XML's CDATA."""


class ObjectDelimiters(NamedTuple):
    """The text around calls that are whole JSON objects, such as `{"name": "weather", "arguments": {...}}`."""

    opening: str
    between: str | None
    closing: str


@dataclass(frozen=True)
class CallSyntax:
    """The layout is `opening` NAME `head` ARGUMENTS, then `between` NAME `head` ARGUMENTS and so on, and `closing`."""

    opening: str
    head: str
    arguments: BracketedSyntax | TaggedSyntax
    between: str | None
    """This is None if the template renders only one call in a message."""
    closing: str
    around_objects: ObjectDelimiters | None = None
    """This is set if each call is a JSON object. It is then parsed as JSON, so its fields may come in any order."""

    def render(self, calls: list[tuple[str, Any]]) -> str:
        """Write calls, given as (name, arguments), in this syntax. Its arguments must be JSON."""
        text = ""
        for index, (name, arguments) in enumerate(calls):
            before_name = self.between if index > 0 and self.between else self.opening
            text += fill_slots(before_name + NAME + self.head, name, index)
            text += json.dumps(arguments, ensure_ascii=False)
        return text + self.closing


@dataclass(frozen=True)
class ReplySyntax:
    """The syntax of a whole reply: reasoning, then content, then tool calls."""

    calls: CallSyntax
    thinking: tuple[str, str] = ("<think>", "</think>")
    """The patterns before and after the reasoning."""
    around_content: tuple[str, str] = ("", "")
    """The patterns before and after the content."""
    is_generic: bool = False
    """Whether the template has no syntax for calls, so that we teach the model `GENERIC_CALLS` in the prompt."""
    has_headers: bool = False
    """Whether a reply is several messages, each with a header that says what it is, as in gpt-oss's Harmony."""

    @cached_property
    def text(self) -> str:
        """All patterns joined together, in which to look for the special tokens that the parser must see."""
        text = _join_strings(astuple(self))
        if self.has_headers:
            text += " <|start|> <|channel|> <|constrain|> <|message|> <|end|>"
        return text

    def with_generic_calls(self) -> "ReplySyntax":
        return replace(self, calls=GENERIC_CALLS, is_generic=True)


def _join_strings(value: Any) -> str:
    """Join all strings in nested tuples with spaces."""
    if isinstance(value, tuple):
        return " ".join(map(_join_strings, value))
    return value if isinstance(value, str) else ""


GENERIC_CALLS = CallSyntax(
    opening='<tool_call>[{"name": "',
    head='", "arguments": ',
    arguments=BracketedSyntax(),
    between='}, {"name": "',
    closing="}]</tool_call>",
    around_objects=ObjectDelimiters("<tool_call>", "", "</tool_call>"),
)

# gpt-oss writes the fields of a header in another order than its template does, so its syntax cannot be inferred.
HARMONY = ReplySyntax(
    calls=CallSyntax(
        opening="<|channel|>commentary to=functions.",
        head=" <|constrain|>json<|message|>",
        arguments=BracketedSyntax(),
        between=None,
        closing="",
    ),
    thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    around_content=("<|channel|>final<|message|>", ""),
    has_headers=True,
)
