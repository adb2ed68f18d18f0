"""Translates llama.cpp's GBNF grammars to llguidance's Lark notation, so that they accept just the same texts.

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
_MAX_GROUP_DEPTH = 64
_MAX_TERMINAL_DEPTH = 200
_MAX_GROUPS = 4000
_MAX_REPEATS = 100_000

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SPACE = re.compile(r"([ \t]|#[^\r\n]*)*")
_SPACE_AND_LINE_ENDS = re.compile(r"([ \t\r\n]|#[^\r\n]*)*")
_CHARACTER = re.compile(r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])|[^\\]""")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,9})\]>|<[^>]*>)")
_REPETITION = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{0,9})\s*)?\}")
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_LETTER_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


class _Parser:
    """Reads GBNF into Lark expressions, in which `@n` stands for the n-th rule or group."""

    def __init__(self, text: str, token_of: Callable[[str], int]) -> None:
        self._text = text
        self._token_of = token_of
        self._position = 0
        self.rule_ids: dict[str, int] = {}
        self.bodies: dict[int, str] = {}
        self.has_token_references = False

    def parse(self) -> None:
        self._accept(_SPACE_AND_LINE_ENDS)
        while self._position < len(self._text):
            rule_id = self._rule_id(self._expect(_NAME, "a rule's name")[0])
            self._accept(_SPACE)
            self._expect(re.compile("::="), "::=")
            self._accept(_SPACE_AND_LINE_ENDS)
            self.bodies[rule_id] = self._alternatives(depth=0)
            self._expect(re.compile(r"[\r\n]|\Z"), "the end of the line")
            self._accept(_SPACE_AND_LINE_ENDS)
        self._rule_id("root")
        for name, rule_id in self.rule_ids.items():
            if rule_id not in self.bodies:
                raise ValueError(f"there is no rule {name!r}")

    def _rule_id(self, name: str) -> int:
        return self.rule_ids.setdefault(name, len(self.rule_ids))

    def _group(self, body: str) -> str:
        """Give an expression a rule of its own, and return the reference to it."""
        if len(self.rule_ids) >= _MAX_GROUPS:
            raise ValueError(f"it has more than {_MAX_GROUPS} groups")
        rule_id = self._rule_id(f"group {len(self.rule_ids)}")
        self.bodies[rule_id] = body
        return f"@{rule_id}"

    def _accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past a match of `pattern`, if there is one here, and return it."""
        if found := pattern.match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self._accept(pattern):
            return found
        line = self._text.count("\n", 0, self._position) + 1
        raise ValueError(f"line {line} needs {what} at {self._text[self._position : self._position + 20]!r}")

    def _accept_text(self, text: str) -> bool:
        is_there = self._text.startswith(text, self._position)
        if is_there:
            self._position += len(text)
        return is_there

    def _alternatives(self, depth: int) -> str:
        options = [self._sequence(depth)]
        while self._accept_text("|"):
            self._accept(_SPACE_AND_LINE_ENDS)
            options.append(self._sequence(depth))
        return " | ".join(options)

    def _sequence(self, depth: int) -> str:
        # Outside parentheses, the end of a line ends the rule.
        space = _SPACE_AND_LINE_ENDS if depth else _SPACE
        items = []
        while item := self._item(depth):
            self._accept(space)
            while repetition := self._accept(_REPETITION):
                item = repeated(self._group(item), *_counts(repetition))
                self._accept(space)
            items.append(item)
        return " ".join(items) or '""'

    def _character(self) -> int:
        """Read one character or escape, and return its code point."""
        text = self._expect(_CHARACTER, "a character")[0]
        if len(text) == 1:
            return ord(text)
        if len(text) == 2:
            return ord(_LETTER_ESCAPES.get(text[1], text[1]))
        return min(int(text[2:], 16), sys.maxunicode)

    def _item(self, depth: int) -> str | None:
        if self._accept_text('"'):
            characters = []
            while not self._accept_text('"'):
                characters.append(literal(chr(self._character())))
            return " ".join(characters) or '""'
        if self._accept_text("["):
            return self._character_class()
        if self._accept_text("."):
            return "/(?s:.)/"
        if self._accept_text("("):
            if depth >= _MAX_GROUP_DEPTH:
                raise ValueError(f"it has more than {_MAX_GROUP_DEPTH} levels of parentheses")
            self._accept(_SPACE_AND_LINE_ENDS)
            body = self._alternatives(depth + 1)
            self._expect(re.compile(r"\)"), "a closing parenthesis")
            return self._group(body)
        if token := self._accept(_TOKEN):
            self.has_token_references = True
            is_negated, token_name, listed_id = token.groups()
            token_id = listed_id or self._token_of(token_name)
            return f"<[^{token_id}]>" if is_negated else f"<[{token_id}]>"
        if name := self._accept(_NAME):
            return f"@{self._rule_id(name[0])}"
        return None

    def _character_class(self) -> str:
        is_negated = self._accept_text("^")
        ranges = []
        while not self._accept_text("]"):
            first = self._character()
            last = first
            if not self._text.startswith("-]", self._position) and self._accept_text("-"):
                last = self._character()
            if first <= last:
                ranges.append((first, last))
        return f"/{character_class(complement(ranges) if is_negated else ranges)}/"


def _counts(repetition: re.Match[str]) -> tuple[int, int | None]:
    """Return the least and the most repeats that a quantifier allows. None means no limit."""
    if repetition[0] in _QUANTIFIERS:
        return _QUANTIFIERS[repetition[0]]
    min_count = int(repetition[1])
    max_count: int | None
    if not repetition[2]:  # {n}
        max_count = min_count
    elif repetition[3]:  # {n,m}
        max_count = int(repetition[3])
    else:  # {n,}
        max_count = None
    if max(min_count, max_count or 0) > _MAX_REPEATS or (max_count is not None and max_count < min_count):
        raise ValueError(f"the counts of {repetition[0]} must be in order, and at most {_MAX_REPEATS}")
    return min_count, max_count


def _is_regular(bodies: dict[int, str]) -> bool:
    """Return whether no rule leads back to itself, and they nest little enough to form one terminal."""
    uses = {rule_id: set(map(int, re.findall(r"@([0-9]+)", body))) for rule_id, body in bodies.items()}
    depths: dict[int, int] = {}
    try:
        for rule_id in TopologicalSorter(uses).static_order():
            depths[rule_id] = 1 + max((depths[used] for used in uses[rule_id]), default=0)
    except CycleError:
        return False
    return max(depths.values()) <= _MAX_TERMINAL_DEPTH


def gbnf_grammar(text: str, token_of: Callable[[str], int]) -> Grammar:
    """Translate a grammar, or raise ValueError. `token_of` finds the token that a name such as `<think>` stands for."""
    if len(text) > LONGEST_GRAMMAR or text.count("::=") > MOST_RULES:
        raise ValueError(f"it has more than {LONGEST_GRAMMAR} characters or {MOST_RULES} rules")
    parser = _Parser(text, token_of)
    parser.parse()
    is_by_character = parser.has_token_references or not _is_regular(parser.bodies)
    # In Lark, a name in lower case is a rule, and one in upper case is a terminal.
    prefix = "g" if is_by_character else "G"
    definitions = "\n".join(f"@{rule_id}: {body}" for rule_id, body in parser.bodies.items())
    return Grammar(f"{prefix}{parser.rule_ids['root']}", definitions.replace("@", prefix), is_by_character)
