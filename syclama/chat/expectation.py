"""The link from the reply's parser to constrained decoding.

The parser reads the reply while it is generated. When it reaches a place whose form is known, such as a tool's
arguments, it states an `Expectation`. The sampler then masks the tokens that would break it, until the next one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from syclama.grammar.lark import Grammar
from syclama.grammar.schema import Schema


@dataclass(frozen=True)
class ToolInput:
    """The one string argument of a custom tool. Its text, once unescaped, must match a Lark grammar."""

    grammar: str
    closing: str
    """The quote or tag that ends the string."""
    is_escaped: bool = False
    """Whether the model writes the string with JSON's escapes."""
    padding: str = ""
    """White space that may stand before `closing`, and is not part of the text."""


@dataclass(frozen=True)
class Expectation:
    """The reply's text from index `start` on must match one of `grammars`. If there are none, any text will do."""

    start: int = 0
    grammars: Sequence[Grammar] = ()
    permissive: Callable[[], Sequence[Grammar]] = tuple
    """Builds grammars that allow more. They are used if the model gives over 50% to a token that `grammars` forbid."""
    tool_input: ToolInput | None = None
    """If this is set, it applies on top of the previous expectation, and does not replace it."""


@dataclass(frozen=True)
class AnswerFormat:
    """The format that a request demands of the reply's content, from its JSON schema or its grammar."""

    grammar: Grammar
    permissive: Callable[[], Sequence[Grammar]] = tuple
    """This has the same meaning as in `Expectation`."""
    schema: Schema | None = None
    may_reason: bool = False
    """Whether the model may reason first. The grammar then covers only what follows the reasoning."""


# The parser calls such a function with each new expectation.
Expect = Callable[[Expectation], None]
