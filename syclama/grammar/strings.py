"""Builds the terminals for the inside of a string, in which a character may stand as itself or as an escape.

A terminal is an expression in llguidance's Lark notation: regular expressions between slashes, which `&` intersects and
`~` complements. A schema's pattern describes the characters, and not how they are escaped. So it is parsed with
Python's own parser, and each of its characters is replaced by all the ways to write it.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from re import _constants as codes  # type: ignore[attr-defined]
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from syclama.grammar.lark import NO_TEXT, Definitions, either, escaped, repeated
from syclama.grammar.numbers import digit_range
from syclama.grammar.patterns import code_points

Ranges = Sequence[tuple[int, int]]  # Each range of code points includes both of its ends.
_Items = Sequence[tuple[Any, Any]]  # Python's parser gives a regular expression as (opcode, argument) pairs.

_SURROGATES = [(0xD800, 0xDFFF)]
_EVERYTHING = [(0, sys.maxunicode)]
_LAST_IN_ONE_UNIT = 0xFFFF  # A higher code point takes two UTF-16 units, and so two \u escapes.
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", '"': '"', "\\": "\\", "/": "/"}
# No JSON encoder writes these as \u escapes. Some do so with quotes, `<`, `>` and `&`, for the sake of HTML.
_PLAIN = [(code, code) for code in range(0x20, 0x7F) if chr(code) not in "\"'<>&"]
_MAX_REPEATS = 1 << 20
_MAX_GROUP_DEPTH = 40


@dataclass(frozen=True)
class Strings:
    """A set of strings. Patterns are in Python's syntax, and may match anywhere."""

    choices: tuple[str, ...] | None = None
    patterns: tuple[str, ...] = ()
    min_length: int = 0
    max_length: int | None = None
    excluded: tuple[str, ...] = ()
    excluded_patterns: tuple[str, ...] = ()


def _points(characters: str) -> Ranges:
    return [(ord(char), ord(char)) for char in characters]


def _without(ranges: Ranges, removed: Ranges) -> Ranges:
    kept = list(ranges)
    for start, end in removed:
        below = [(first, min(last, start - 1)) for first, last in kept if first < start]
        above = [(max(first, end + 1), last) for first, last in kept if last > end]
        kept = below + above
    return kept


def _within(ranges: Ranges, low: int, high: int) -> Ranges:
    return [(max(first, low), min(last, high)) for first, last in ranges if first <= high and last >= low]


def complement(ranges: Ranges) -> Ranges:
    """Return all other code points."""
    gaps = []
    start = 0
    for first, last in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return gaps


def character_class(ranges: Ranges) -> str:
    """Return a regular expression for one character, written as itself."""
    members = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in _without(ranges, _SURROGATES))
    return f"[{members}]" if members else NO_TEXT.strip("/")


def _numbered(letter: str, first: int, last: int, width: int) -> str:
    r"""Match the escapes, such as `\u00e9`, of a range of code points."""
    return rf"\\{letter}{digit_range(first, last, width, base=16)}"


def _surrogate_pairs(first: int, last: int) -> list[str]:
    """JSON writes a character past U+FFFF as two escapes, with ten of its bits in each."""
    first_high, first_low = divmod(first - 0x10000, 1024)
    last_high, last_low = divmod(last - 0x10000, 1024)
    if first_high == last_high:
        blocks = [(first_high, first_high, first_low, last_low)]
    else:
        blocks = [(first_high, first_high, first_low, 1023), (last_high, last_high, 0, last_low)]
        if first_high + 1 < last_high:
            blocks.append((first_high + 1, last_high - 1, 0, 1023))
    return [
        _numbered("u", 0xD800 + high_start, 0xD800 + high_end, 4)
        + _numbered("u", 0xDC00 + low_start, 0xDC00 + low_end, 4)
        for high_start, high_end, low_start, low_end in blocks
    ]


class RawSpelling:
    """Builds terminals for strings that are written as they are, as between XML tags."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._spellings: dict[str, str] = {}
        # It is cleared when a part of a pattern is replaced by one that allows more.
        self._is_exact = True

    def _character(self, ranges: Ranges) -> str:
        """Return a regular expression for every way to write one of these characters."""
        return character_class(ranges)

    def _one_of(self, ranges: Ranges) -> str:
        return self._definitions.terminal(f"/{self._character(ranges)}/")

    def _any_text(self) -> str:
        return f"{self._one_of(_EVERYTHING)}*"

    def _choices(self, texts: Iterable[str]) -> str:
        ordered = sorted(set(texts))
        return f"/{self._trie(ordered, depth=0)}/" if ordered else NO_TEXT

    def _trie(self, texts: list[str], depth: int) -> str:
        """Write the common start of sorted texts once. Otherwise each mask would try thousands of them one by one."""
        shared = os.path.commonprefix(texts)  # noqa: RUF071 - These are no paths.
        rests = [text[len(shared) :] for text in texts]
        if len(rests) == 1 or depth >= _MAX_GROUP_DEPTH:
            options = [self._spelled(rest) for rest in rests]
        else:
            options = [self._trie(list(group), depth + 1) for _, group in groupby(rests, key=lambda rest: rest[:1])]
        if shared and options == [""]:
            return self._spelled(shared)
        return self._spelled(shared) + either(options)

    def _spelled(self, text: str) -> str:
        for char in set(text) - self._spellings.keys():
            spelling = self._character(_points(char))
            self._spellings[char] = escaped(char) if spelling == character_class(_points(char)) else spelling
        return "".join(self._spellings[char] for char in text)

    def terminal(self, strings: Strings) -> str:
        """Return a terminal for all of `strings`. For a pattern that no automaton can follow, it allows more."""
        if strings.choices is not None:
            return self._definitions.terminal(self._choices(strings.choices))
        max_count = strings.max_length if (strings.max_length or 0) <= _MAX_REPEATS else None
        min_count = min(strings.min_length, _MAX_REPEATS)
        conditions = []
        if min_count or max_count is not None or not strings.patterns:
            conditions.append(repeated(self._one_of(_EVERYTHING), min_count, max_count))
        conditions += [self._matching(pattern) for pattern in strings.patterns]
        if strings.excluded:
            conditions.append("~" + self._choices(strings.excluded))
        for pattern in strings.excluded_patterns:
            self._is_exact = True
            matching = self._matching(pattern)
            if self._is_exact:  # The complement of a set that is too large would rule out valid texts.
                conditions.append("~" + matching)
        return self._definitions.terminal(" & ".join(conditions))

    def _matching(self, pattern: str) -> str:
        """Return a terminal for the strings in which `pattern` is found."""
        parsed = _parser.parse(pattern)
        self._dot = _EVERYTHING if parsed.state.flags & re.DOTALL else complement(_points("\n"))
        if parsed.state.flags & (re.IGNORECASE | re.MULTILINE):
            return self._definitions.terminal(self._overapproximate())
        return self._definitions.terminal(self._anywhere(list(parsed), 0))

    def _overapproximate(self) -> str:
        """Match any text, in place of a part of a pattern that cannot be translated."""
        self._is_exact = False
        return self._any_text()

    def _anywhere(self, items: _Items, depth: int) -> str:
        """Match the texts in which `items` are found, at the start if they say so."""
        if items and items[0][0] is codes.AT and items[0][1] in (codes.AT_BEGINNING, codes.AT_BEGINNING_STRING):
            return self._to_the_end(items[1:], depth)
        branches = _branches(items[0]) if items and depth < _MAX_GROUP_DEPTH else []
        if len(items) == 1 and branches:
            return self._definitions.terminal(either(self._anywhere(branch, depth + 1) for branch in branches))
        if len(branches) == 1:
            return self._anywhere([*branches[0], *items[1:]], depth + 1)
        return f"{self._any_text()} {self._to_the_end(items, depth)}"

    def _to_the_end(self, items: _Items, depth: int) -> str:
        """Match the rest of a text, if it starts with `items`. Only here can `$` and a lookahead be followed."""
        if depth > _MAX_GROUP_DEPTH:
            return self._overapproximate()
        steps: list[str] = []
        for index, (code, argument) in enumerate(items):
            is_last = index == len(items) - 1
            if is_last and code is codes.AT and argument is codes.AT_END_STRING:
                return " ".join(steps) or '""'
            if is_last and (branches := _branches((code, argument))):
                ending = either(self._to_the_end(branch, depth + 1) for branch in branches)
                return " ".join([*steps, self._definitions.terminal(ending)])
            is_lookahead = code in (codes.ASSERT, codes.ASSERT_NOT) and argument[0] > 0  # A lookbehind has -1.
            if is_lookahead:
                ending = self._after_lookahead(code is codes.ASSERT, list(argument[1]), items[index + 1 :], depth + 1)
                return " ".join([*steps, self._definitions.terminal(ending)])
            steps.append(self._item(code, argument, depth))
        return " ".join([*steps, self._any_text()])

    def _after_lookahead(self, is_positive: bool, sought: _Items, rest: _Items, depth: int) -> str:
        following = self._definitions.terminal(self._to_the_end(rest, depth))
        was_exact = self._is_exact
        self._is_exact = True
        ahead = self._definitions.terminal(self._to_the_end(sought, depth))
        # The complement of a set that is too large would rule out valid texts.
        can_negate = self._is_exact
        self._is_exact = was_exact and can_negate
        if is_positive:
            return f"{following} & {ahead}"
        return f"{following} & ~{ahead}" if can_negate else following

    def _sequence(self, items: _Items, depth: int) -> str:
        steps = [self._item(code, argument, depth) for code, argument in items]
        return self._definitions.terminal(" ".join(steps) or '""')

    def _item(self, code: Any, argument: Any, depth: int) -> str:
        """Return the terminal for one node of a parsed pattern, whose opcode is `code`."""
        if code is codes.LITERAL:
            return self._one_of([(argument, argument)])
        if code is codes.NOT_LITERAL:
            return self._one_of(complement([(argument, argument)]))
        if code is codes.ANY:
            return self._one_of(self._dot)
        if code is codes.IN:
            return self._one_of(_members(argument))
        if depth > _MAX_GROUP_DEPTH:
            return self._overapproximate()
        if code in (codes.MAX_REPEAT, codes.MIN_REPEAT) and argument[0] <= _MAX_REPEATS:
            min_count, max_count, items = argument
            return repeated(
                self._sequence(items, depth + 1), min_count, max_count if max_count <= _MAX_REPEATS else None
            )
        if branches := _branches((code, argument)):
            return self._definitions.terminal(either(self._sequence(branch, depth + 1) for branch in branches))
        # An anchor or a lookaround cannot be followed here. Leaving it out allows more.
        if code in (codes.AT, codes.ASSERT, codes.ASSERT_NOT):
            self._is_exact = False
            return '""'
        return self._overapproximate()


class EscapedSpelling(RawSpelling):
    """Builds terminals for strings between quotes, with JSON's escapes and perhaps Python's too."""

    def __init__(self, definitions: Definitions, quote: str, is_python: bool, escapes_anything: bool) -> None:
        """Unless it `escapes_anything`, a constrained string has its ASCII letters and signs as themselves."""
        super().__init__(definitions)
        self._never_raw = [(0, 0x1F), *_points(quote + "\\")]
        if is_python and escapes_anything:
            # The reader of calls forgives a line end or a tab that the model forgot to escape.
            self._never_raw = list(_without(self._never_raw, _points("\n\t")))
        self._short_escapes = _SHORT_ESCAPES | ({"'": "'"} if is_python else {})
        self._is_python = is_python
        self._escapes_anything = escapes_anything

    def _character(self, ranges: Ranges) -> str:
        is_constrained = ranges is not _EVERYTHING
        ranges = _without(ranges, _SURROGATES)
        options = []
        if raw := _without(ranges, self._never_raw):
            options.append(character_class(raw))
        for char, letter in self._short_escapes.items():
            if _within(ranges, ord(char), ord(char)):
                options.append(escaped("\\" + letter))
        if is_constrained and not self._escapes_anything:
            ranges = [*_without(_within(ranges, 0, 0x7F), _PLAIN), *_within(ranges, 0x80, sys.maxunicode)]
        for first, last in _within(ranges, 0, _LAST_IN_ONE_UNIT):
            options.append(_numbered("u", first, last, 4))
        for first, last in _within(ranges, _LAST_IN_ONE_UNIT + 1, sys.maxunicode):
            options += _surrogate_pairs(first, last)
        if self._is_python:
            options += [_numbered("x", first, last, 2) for first, last in _within(ranges, 0, 0xFF)]
            options += [_numbered("U", first, last, 8) for first, last in ranges]
        if len(options) == 1:
            return options[0]
        return either(options) if options else character_class([])


def _branches(item: tuple[Any, Any]) -> list[_Items]:
    """Return the alternatives of a group, or none if `item` is no group or has flags of its own."""
    code, argument = item
    if code is codes.BRANCH:
        return [list(branch) for branch in argument[1]]
    # A group's argument is (number, flags added, flags removed, items).
    if code is codes.SUBPATTERN and not argument[1] and not argument[2]:
        return [list(argument[3])]
    return []


def _members(items: _Items) -> Ranges:
    """Return the characters of a class in brackets. `python_pattern` has spelled out every category but space."""
    ranges: list[tuple[int, int]] = []
    for code, argument in items:
        if code is codes.LITERAL:
            ranges.append((argument, argument))
        elif code is codes.RANGE:
            ranges.append(argument)
        elif code is codes.CATEGORY:
            ranges += code_points(r"\s" if argument is codes.CATEGORY_SPACE else r"\S")
    is_negated = items[0][0] is codes.NEGATE
    return complement(ranges) if is_negated else ranges
