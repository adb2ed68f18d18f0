"""Helps to write grammars in llguidance's Lark notation.

A terminal has an upper-case name and is one regular expression, which may use `&` and `~`. The lexer is greedy and
never goes back, so terminals that can start at the same place must also end at the same place, or differ early.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

PARAMETER_BITS = 64  # A rule may have one parameter of this width.
ANY_TEXT = "/(?s:.*)/"
NO_TEXT = r"/[^\x{0}-\x{10ffff}]/"  # This matches nothing, not even the empty text.


def escaped(text: str) -> str:
    """Return a regular expression that matches just `text`."""
    return "".join(char if char.isalnum() or char == "_" else rf"\x{{{ord(char):x}}}" for char in text)


def literal(text: str) -> str:
    """Return a terminal that matches just `text`."""
    return f"/{escaped(text)}/" if text else '""'


def either(options: Iterable[str]) -> str:
    """Join alternatives, of a regular expression or of a rule."""
    return f"({'|'.join(dict.fromkeys(options))})"


def repeated(item: str, min_count: int, max_count: int | None) -> str:
    """Repeat a name or a group, with no upper limit if `max_count` is None."""
    if max_count == 0:
        return '""'
    return f"{item}{{{min_count},{'' if max_count is None else max_count}}}"


@dataclass(frozen=True)
class Grammar:
    """The expression that a whole text must match, and the definitions of the names in it."""

    root: str
    definitions: str = ""
    is_by_character: bool = False  # Each character is a terminal, so the parser has far more work for a token.

    @classmethod
    def of_prefix(cls, regex: str) -> "Grammar":
        """Accept any text that starts with a match of `regex`."""
        return cls(f"/({regex})(?s:.*)/")

    def as_prefix(self) -> "Grammar":
        """Let any text follow."""
        return replace(self, root=f"({self.root}) {ANY_TEXT}")

    def after_space(self) -> "Grammar":
        """Let a little white space come first."""
        return replace(self, root=rf"/[ \t\n]{{1,24}}/? ({self.root})")

    def __str__(self) -> str:
        return f"start: {self.root}\n{self.definitions}"


class Definitions:
    """The rules and terminals of a grammar that is being built."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._n_rules = 0

    def terminal(self, expression: str) -> str:
        """Return the name of a terminal for `expression`. Equal expressions share one."""
        if expression not in self._terminals:
            name = f"T{len(self._terminals)}"
            self._terminals[expression] = name
            self._lines.append(f"{name}: {expression}")
        return self._terminals[expression]

    def new_rule(self) -> str:
        """Reserve a name, so that a rule can be used before `define` gives its alternatives."""
        self._n_rules += 1
        return f"r{self._n_rules}"

    def define(self, name: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{name}: " + ("\n  | ".join(dict.fromkeys(alternatives)) or NO_TEXT))

    def rule(self, alternatives: Iterable[str]) -> str:
        name = self.new_rule()
        self.define(name, alternatives)
        return name

    def grammar(self, root: str) -> Grammar:
        return Grammar(root, "\n".join(self._lines))
