"""A cursor over text that is still arriving, on which the reply's parser is built.

The parser must pass on what it can after every token, yet a token may end in the middle of a marker. A state machine
for that would be huge. So the parser is ordinary recursive descent in which every function is a generator:

    def read_pair(cursor) -> Parsing[str]:
        yield from cursor.require("(")
        word = yield from cursor.read_while(LETTERS)
        yield from cursor.require(")")
        return word

Read `yield from` as a plain call. No values are ever yielded. When a method here cannot decide without more text, it
does a bare `yield`, which pauses the whole chain of callers with their local variables intact. The owner then appends
to `text` and resumes the chain with `next`. Once `ended` is set, nothing pauses any more.

A `pattern` is fixed text that is matched lexeme by lexeme, with any white space between them (see `patterns.py`).
"""

import re
from collections.abc import Generator
from typing import TypeVar

from syclama.chat.patterns import NAME, NUMBER, WORD, is_marker, lexemes

Result = TypeVar("Result")
# This is a parsing function's generator. It may pause for more text, and finally returns a `Result`.
Parsing = Generator[None, None, Result]

_SPACES = re.compile(r"\s*")
_SLOT_CHARACTERS = {WORD: re.compile(r"[\w-]*"), NUMBER: re.compile(r"[0-9]*")}
_QUOTES = ('"', "'")


class ParseError(Exception):
    """The text does not go on as its start promised. The caller may move the cursor back and try something else."""


class Cursor:
    """The text so far, and the position up to which it has been consumed."""

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text = text
        self.ended = ended
        self.position = 0

    @property
    def at_end(self) -> bool:
        """Whether everything has been consumed and no more text will come."""
        return self.ended and self.position >= len(self.text)

    # These look at the text from index `at` on. They never move the cursor.

    def text_at(self, at: int, count: int = 1) -> Parsing[str]:
        """Return `count` characters. There are fewer only if the text has ended."""
        while len(self.text) < at + count and not self.ended:
            yield
        return self.text[at : at + count]

    def end_of_span(self, characters: re.Pattern[str], at: int) -> Parsing[int]:
        """Return the index at which a span of `characters` ends. The expression must have the form `[...]*`."""
        while True:
            match = characters.match(self.text, at)
            assert match
            at = match.end()
            if at < len(self.text) or self.ended:
                return at
            yield

    def end_of_space(self, at: int) -> Parsing[int]:
        return self.end_of_span(_SPACES, at)

    def next_visible(self, at: int) -> Parsing[str]:
        """Return the first character that is not white space, or "" if the text ends before one."""
        at = yield from self.end_of_space(at)
        return (yield from self.text_at(at))

    def has_literal(self, literal: str, at: int) -> Parsing[bool]:
        """Return whether exactly this string comes next. This waits only while the text could still become it."""
        while not self.ended and len(self.text) < at + len(literal) and literal.startswith(self.text[at:]):
            yield
        return self.text.startswith(literal, at)

    def end_of_pattern(self, pattern: str, at: int, name: str = "") -> Parsing[int | None]:
        """Return the index at which a pattern ends, or None if it does not come next. `name` fills its NAME slot."""
        for lexeme in lexemes(pattern):
            end = yield from self._end_of_lexeme(lexeme, at, name)
            if end is None:
                return None
            at = end
        return at

    def has_pattern(self, pattern: str, at: int) -> Parsing[bool]:
        end = yield from self.end_of_pattern(pattern, at)
        return end is not None

    def _end_of_lexeme(self, lexeme: str, at: int, name: str) -> Parsing[int | None]:
        at = yield from self.end_of_space(at)
        if lexeme in _SLOT_CHARACTERS:
            end = yield from self.end_of_span(_SLOT_CHARACTERS[lexeme], at)
            return end if end > at else None
        if lexeme in _QUOTES:
            # Either kind of quote will do.
            character = yield from self.text_at(at)
            return at + 1 if character in _QUOTES else None
        literal = name if lexeme == NAME else lexeme
        is_present = yield from self.has_literal(literal, at)
        return at + len(literal) if is_present else None

    # These work at the cursor. All but `peek` consume what they match.

    def peek(self) -> Parsing[str]:
        """Return the next character that is not white space, or "" at the end."""
        return self.next_visible(self.position)

    def accept(self, pattern: str, name: str = "") -> Parsing[bool]:
        """Consume a pattern if it comes next, and return whether it did."""
        end = yield from self.end_of_pattern(pattern, self.position, name)
        if end is None:
            return False
        self.position = end
        return True

    def require(self, pattern: str, name: str = "") -> Parsing[None]:
        """Consume a pattern, or raise `ParseError`."""
        if not (yield from self.accept(pattern, name)):
            raise ParseError

    def accept_leniently(self, pattern: str) -> Parsing[None]:
        """Consume as much of a pattern as comes. A missing marker is skipped, and any other missing lexeme ends it."""
        for lexeme in lexemes(pattern):
            is_present = yield from self.accept(lexeme)
            if not is_present and not is_marker(lexeme):
                return

    def read_while(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Skip white space, and then consume and return a span of `characters`."""
        start = yield from self.end_of_space(self.position)
        self.position = yield from self.end_of_span(characters, start)
        return self.text[start : self.position]

    def read_until(self, stop: re.Pattern[str]) -> Parsing[str]:
        """Consume and return the text that has arrived before the next `stop` character.

        This waits for one character only, so that text streams. It returns "" at a stop character or at the end.
        """
        start = self.position
        yield from self.text_at(start)
        found = stop.search(self.text, start)
        self.position = found.start() if found else len(self.text)
        return self.text[start : self.position]

    def read_character(self) -> str:
        """Consume and return one character that is known to have arrived, or "" at the end."""
        self.position += 1
        return self.text[self.position - 1 : self.position]


def run_to_end(parsing: Parsing[Result]) -> Result:
    """Run a parsing function on a text that has ended, and return its result."""
    try:
        while True:
            next(parsing)
    except StopIteration as stop:
        return stop.value
