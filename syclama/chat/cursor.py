"""Reading text that is still arriving. Each generator here yields when it must wait for more."""

import re
from collections.abc import Generator
from typing import TypeVar

from syclama.chat.patterns import NAME, NUMBER, WORD, atoms, is_mark

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
_SPACE, _WORD, _DIGITS = re.compile(r"\s*"), re.compile(r"[\w-]*"), re.compile(r"[0-9]*")
_QUOTES = "\"'"


class Malformed(Exception):
    """The text is not what its start promised."""


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.ended, self.at = text, ended, 0

    def ahead(self, at: int, count: int = 1) -> Waiting[str]:
        """Fewer than `count` characters only at the very end."""
        while len(self.text) < at + count and not self.ended:
            yield
        return self.text[at : at + count]

    def run(self, characters: re.Pattern[str], at: int) -> Waiting[int]:
        """Where a run of them ends."""
        while (at := characters.match(self.text, at).end()) == len(self.text) and not self.ended:  # type: ignore[union-attr]
            yield
        return at

    def past_space(self, at: int) -> Waiting[int]:
        return self.run(_SPACE, at)

    def has(self, text: str, at: int) -> Waiting[bool]:
        while not self.ended and len(self.text) < at + len(text) and text.startswith(self.text[at:]):
            yield
        return self.text.startswith(text, at)

    def _past_atom(self, atom: str, at: int, name: str) -> Waiting[int | None]:
        at = yield from self.past_space(at)
        if atom in (WORD, NUMBER):
            return end if (end := (yield from self.run(_WORD if atom == WORD else _DIGITS, at))) > at else None
        if atom in _QUOTES:
            return at + 1 if (yield from self.ahead(at)) in tuple(_QUOTES) else None
        atom = name if atom == NAME else atom
        return at + len(atom) if (yield from self.has(atom, at)) else None

    def past(self, pattern: str, at: int, name: str = "") -> Waiting[int | None]:
        """Where `pattern` ends, if it comes next."""
        for atom in atoms(pattern):
            if (end := (yield from self._past_atom(atom, at, name))) is None:
                return None
            at = end
        return at

    def take(self, pattern: str, name: str = "") -> Waiting[bool]:
        end = yield from self.past(pattern, self.at, name)
        self.at = self.at if end is None else end
        return end is not None

    def need(self, pattern: str, name: str = "") -> Waiting[None]:
        if not (yield from self.take(pattern, name)):
            raise Malformed

    def take_most(self, pattern: str) -> Waiting[None]:
        """As much of it as comes, though some of its marks be left out."""
        for atom in atoms(pattern):
            if not (yield from self.take(atom)) and not is_mark(atom):
                return

    def take_run(self, characters: re.Pattern[str]) -> Waiting[str]:
        start = yield from self.past_space(self.at)
        self.at = yield from self.run(characters, start)
        return self.text[start : self.at]

    def peek(self) -> Waiting[str]:
        """The next character that is no white space."""
        return (yield from self.ahead((yield from self.past_space(self.at))))

    def up_to(self, sought: re.Pattern[str]) -> Waiting[str]:
        """What has arrived before the next of those characters, once there is anything to decide on."""
        yield from self.ahead(start := self.at)
        self.at = found.start() if (found := sought.search(self.text, start)) else len(self.text)
        return self.text[start : self.at]

    @property
    def is_over(self) -> bool:
        return self.ended and self.at >= len(self.text)


def finished(reading: Waiting[Result]) -> Result:
    """The result of reading a text that has ended."""
    try:
        while True:
            next(reading)
    except StopIteration as stop:
        return stop.value
