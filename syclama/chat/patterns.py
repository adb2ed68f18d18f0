"""Patterns, which describe the fixed text around a model's reasoning and tool calls.

A pattern is a plain string, such as `<tool_call>\\n{"name": "`. It is compared as a series of lexemes, so the white
space between them does not matter. A lexeme is one of:

- a marker, such as `<tool_call>` or `[TOOL_CALLS]`;
- a word;
- any other single character, which may be a slot: `NAME`, `WORD` or `NUMBER`.
"""

import re
from functools import lru_cache

from syclama.grammar.lark import escaped

# A slot is a private-use character that stands for text which differs from call to call.
NAME = "\ue000"  # This is the tool's name.
WORD = "\ue001"  # This is any word, such as a call's id.
NUMBER = "\ue002"  # This is a call's index.

_MARKER = r"<[^<>\s\ue000-\ue002]+>|\[/?[A-Z_]+\]"
_LEXEME = re.compile(rf"{_MARKER}|\w+|\S")
# This is optional white space in a grammar. If any amount were allowed, a small model could fill its context with it.
SPACE = r"[ \t\n]{0,24}"


@lru_cache(maxsize=1024)
def lexemes(pattern: str) -> tuple[str, ...]:
    return tuple(_LEXEME.findall(pattern))


def is_blank(pattern: str) -> bool:
    return not lexemes(pattern)


def is_marker(lexeme: str) -> bool:
    return re.fullmatch(_MARKER, lexeme) is not None


def split_after(pattern: str, n_lexemes: int) -> tuple[str, str]:
    """Split a pattern right after its first `n_lexemes`. The white space that follows them goes to the second half."""
    ends = [0, *(match.end() for match in _LEXEME.finditer(pattern))]
    end = ends[: n_lexemes + 1][-1]
    return pattern[:end], pattern[end:]


def common_prefix_length(first: str, second: str) -> int:
    """Return the number of lexemes that two patterns share at their start."""
    return _count_equal(lexemes(first), lexemes(second))


def common_suffix_length(first: str, second: str) -> int:
    """Return the number of lexemes that two patterns share at their end."""
    return _count_equal(lexemes(first)[::-1], lexemes(second)[::-1])


def _count_equal(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    count = 0
    while count < min(len(first), len(second)) and first[count] == second[count]:
        count += 1
    return count


def ends_with(text: str, pattern: str) -> bool:
    """Return whether a text ends with a pattern, ignoring white space. A blank pattern never matches."""
    if is_blank(pattern):
        return False
    # The text may be a whole prompt, so only its end is searched.
    ending = text[-4 * len(pattern) - 64 :]
    return "".join(ending.split()).endswith("".join(lexemes(pattern)))


def inner_suffixes(pattern: str) -> list[str]:
    """Return each suffix of a pattern that starts at a later marker or "<". Models often leave out the outer ones."""
    return [
        split_after(pattern, index)[1]
        for index, lexeme in enumerate(lexemes(pattern))
        if index > 0 and (is_marker(lexeme) or lexeme == "<")
    ]


def fill_slots(pattern: str, name: str = "", number: int = 0) -> str:
    """Return the text of a pattern for one call. A `WORD` slot gets an id that is made from the call's number."""
    return pattern.replace(NAME, name).replace(WORD, f"call{number:05}").replace(NUMBER, str(number))


def to_regex(pattern: str, name: str = "") -> str:
    """Return a grammar's regular expression for a pattern. It allows white space only where the pattern has some."""
    slots = {NAME: escaped(name), WORD: "[A-Za-z0-9_]{1,40}", NUMBER: "[0-9]{1,3}"}
    expressions = []
    for piece in re.findall(r"\s+|\S", pattern):
        if piece.isspace():
            expressions.append(SPACE)
        elif piece in slots:
            expressions.append(slots[piece])
        else:
            expressions.append(escaped(piece))
    return "".join(expressions)
