"""What a reply's parser expects next, for a constraint to enforce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from syclama.grammar.lark import Grammar
from syclama.grammar.schema import Schema


@dataclass(frozen=True)
class ToolInput:
    """A string inside a call, whose own text must keep to a Lark grammar."""

    grammar: str
    closing: str
    is_escaped: bool = False
    padding: str = ""  # It may stand before `closing`, and is no part of the text.


@dataclass(frozen=True)
class Expectation:
    """The text from `start` on must keep to one of `grammars`. If there are none, any text will do."""

    start: int = 0
    grammars: Sequence[Grammar] = ()
    # These allow more, but only a model that is sure of a token may turn to them. They are built when it does.
    permissive: Callable[[], Sequence[Grammar]] = tuple
    # If this is set, it adds to the expectation before it, and does not replace that.
    tool_input: ToolInput | None = None


@dataclass(frozen=True)
class AnswerFormat:
    """What the content of an answer must keep to."""

    grammar: Grammar
    permissive: Callable[[], Sequence[Grammar]] = tuple
    schema: Schema | None = None
    may_reason: bool = False  # The model may open its reasoning first, which the grammar does not cover.


Expect = Callable[[Expectation], None]
