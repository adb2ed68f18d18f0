"""llama.cpp's GBNF grammars, translated so that they accept just what they accept there.

llama.cpp matches character by character, and llguidance has a greedy lexer. So a grammar with no recursion becomes one
terminal, and in any other each character is a terminal of its own.
"""

import re
import sys
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter

from syclama.grammar.lark import Grammar, literal, repeated
from syclama.grammar.strings import character_class, complement

LONGEST_GRAMMAR = 1 << 16  # It is counted in characters.
MOST_RULES = 500
# These limits keep llguidance's recursion within its stack.
_DEEPEST_GROUP = 64
_DEEPEST_TERMINAL = 200
_MOST_GROUPS = 4000
_MOST_REPEATS = 100_000

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SPACE = re.compile(r"([ \t]|#[^\r\n]*)*")
_SPACE_AND_LINE_ENDS = re.compile(r"([ \t\r\n]|#[^\r\n]*)*")
_CHARACTER = re.compile(r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])|[^\\]""")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,9})\]>|<[^>]*>)")
_REPETITION = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{0,9})\s*)?\}")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LETTER_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


class _Parser:
    """Reads GBNF into Lark expressions, in which `@n` stands for the n-th rule or group."""

    def __init__(self, text: str, token_of: Callable[[str], int]) -> None:
        self._text = text
        self._token_of = token_of
        self._at = 0
        self.numbers: dict[str, int] = {}
        self.bodies: dict[int, str] = {}
        self.names_tokens = False

    def parse(self) -> None:
        self._take(_SPACE_AND_LINE_ENDS)
        while self._at < len(self._text):
            number = self._number(self._need(_NAME, "a rule's name")[0])
            self._take(_SPACE)
            self._need(re.compile("::="), "::=")
            self._take(_SPACE_AND_LINE_ENDS)
            self.bodies[number] = self._alternatives(depth=0)
            self._need(re.compile(r"[\r\n]|\Z"), "the end of the line")
            self._take(_SPACE_AND_LINE_ENDS)
        self._number("root")
        for name, number in self.numbers.items():
            if number not in self.bodies:
                raise ValueError(f"there is no rule {name!r}")

    def _number(self, name: str) -> int:
        return self.numbers.setdefault(name, len(self.numbers))

    def _group(self, body: str) -> str:
        if len(self.numbers) >= _MOST_GROUPS:
            raise ValueError(f"it has more than {_MOST_GROUPS} groups")
        number = self._number(f"group {len(self.numbers)}")
        self.bodies[number] = body
        return f"@{number}"

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"line {line} needs {what} at {self._text[self._at : self._at + 20]!r}")

    def _skip(self, sign: str) -> bool:
        is_there = self._text.startswith(sign, self._at)
        if is_there:
            self._at += len(sign)
        return is_there

    def _alternatives(self, depth: int) -> str:
        options = [self._sequence(depth)]
        while self._skip("|"):
            self._take(_SPACE_AND_LINE_ENDS)
            options.append(self._sequence(depth))
        return " | ".join(options)

    def _sequence(self, depth: int) -> str:
        # Outside parentheses, the end of a line ends the rule.
        space = _SPACE_AND_LINE_ENDS if depth else _SPACE
        items = []
        while item := self._item(depth):
            self._take(space)
            while repetition := self._take(_REPETITION):
                item = repeated(self._group(item), *_counts(repetition))
                self._take(space)
            items.append(item)
        return " ".join(items) or '""'

    def _character(self) -> int:
        text = self._need(_CHARACTER, "a character")[0]
        if len(text) <= 2:
            return ord(_LETTER_ESCAPES.get(text[1], text[1]) if len(text) == 2 else text)
        return min(int(text[2:], 16), sys.maxunicode)

    def _item(self, depth: int) -> str | None:
        if self._skip('"'):
            characters = []
            while not self._skip('"'):
                characters.append(literal(chr(self._character())))
            return " ".join(characters) or '""'
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return "/(?s:.)/"
        if self._skip("("):
            if depth >= _DEEPEST_GROUP:
                raise ValueError(f"it has more than {_DEEPEST_GROUP} levels of parentheses")
            self._take(_SPACE_AND_LINE_ENDS)
            body = self._alternatives(depth + 1)
            self._need(re.compile(r"\)"), "a closing parenthesis")
            return self._group(body)
        if token := self._take(_TOKEN):
            self.names_tokens = True
            number = token[3] or self._token_of(token[2])
            return f"<[^{number}]>" if token[1] else f"<[{number}]>"
        if name := self._take(_NAME):
            return f"@{self._number(name[0])}"
        return None

    def _class(self) -> str:
        is_negated = self._skip("^")
        ranges = []
        while not self._skip("]"):
            first = last = self._character()
            if not self._text.startswith("-]", self._at) and self._skip("-"):
                last = self._character()
            if first <= last:
                ranges.append((first, last))
        return f"/{character_class(complement(ranges) if is_negated else ranges)}/"


def _counts(repetition: re.Match[str]) -> tuple[int, int | None]:
    if repetition[0] in _SIGNS:
        return _SIGNS[repetition[0]]
    least = int(repetition[1])
    most = least if not repetition[2] else int(repetition[3]) if repetition[3] else None
    if max(least, most or 0) > _MOST_REPEATS or (most is not None and most < least):
        raise ValueError(f"the counts of {repetition[0]} must be in order, and at most {_MOST_REPEATS}")
    return least, most


def _is_regular(bodies: dict[int, str]) -> bool:
    """Whether no rule leads back to itself, and they nest little enough to form one terminal."""
    uses = {number: set(map(int, re.findall(r"@([0-9]+)", body))) for number, body in bodies.items()}
    depths: dict[int, int] = {}
    try:
        for number in TopologicalSorter(uses).static_order():
            depths[number] = 1 + max((depths[used] for used in uses[number]), default=0)
    except CycleError:
        return False
    return max(depths.values()) <= _DEEPEST_TERMINAL


def gbnf_grammar(text: str, token_of: Callable[[str], int]) -> Grammar:
    """Translate a grammar, or raise ValueError. `token_of` finds the token that a name such as `<think>` stands for."""
    if len(text) > LONGEST_GRAMMAR or text.count("::=") > MOST_RULES:
        raise ValueError(f"it has more than {LONGEST_GRAMMAR} characters or {MOST_RULES} rules")
    parser = _Parser(text, token_of)
    parser.parse()
    is_by_character = parser.names_tokens or not _is_regular(parser.bodies)
    prefix = "g" if is_by_character else "G"
    definitions = "\n".join(f"@{number}: {body}" for number, body in parser.bodies.items())
    return Grammar(f"{prefix}{parser.numbers['root']}", definitions.replace("@", prefix), is_by_character)
