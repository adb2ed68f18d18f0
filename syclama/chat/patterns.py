"""The fixed text of a syntax, as atoms between which white space does not matter."""

import re
from functools import lru_cache

from syclama.grammar.lark import escaped

# In a pattern, these stand for the tool's name, for any id or word, and for a call's number.
NAME, WORD, NUMBER = "\ue000", "\ue001", "\ue002"
_MARK = r"<[^<>\s\ue000-\ue002]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_MARK}|\w+|\S")
SPACE = r"[ \t\n]{0,24}"  # in a grammar. With any amount allowed, a small model can fill its context with it


@lru_cache(maxsize=1024)
def atoms(pattern: str) -> tuple[str, ...]:
    return tuple(_ATOM.findall(pattern))


def is_mark(atom: str) -> bool:
    return re.fullmatch(_MARK, atom) is not None


def cut(pattern: str, n_atoms: int) -> tuple[str, str]:
    """Its first atoms, and the rest."""
    end = [0, *(match.end() for match in _ATOM.finditer(pattern))][: n_atoms + 1][-1]
    return pattern[:end], pattern[end:]


def n_shared(first: str, second: str, from_end: bool = False) -> int:
    ours, theirs = (atoms(pattern)[:: -1 if from_end else 1] for pattern in (first, second))
    return next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs)))


def ends_with(text: str, pattern: str) -> bool:
    return bool(atoms(pattern)) and "".join(text[-4 * len(pattern) - 64 :].split()).endswith("".join(atoms(pattern)))


def tails(pattern: str) -> list[str]:
    """What is left of it without some of its outer marks."""
    starts = (n for n, atom in enumerate(atoms(pattern)) if n and (is_mark(atom) or atom == "<"))
    return [cut(pattern, n)[1] for n in starts]


def fill_slots(pattern: str, name: str = "", number: int = 0) -> str:
    return pattern.replace(NAME, name).replace(WORD, f"call{number:05}").replace(NUMBER, str(number))


def regex(pattern: str, name: str = "") -> str:
    """White space is free where the pattern has some."""
    slots = {NAME: escaped(name), WORD: "[A-Za-z0-9_]{1,40}", NUMBER: "[0-9]{1,3}"}
    pieces = re.findall(r"\s+|\S", pattern)
    return "".join(SPACE if piece.isspace() else slots[piece] if piece in slots else escaped(piece) for piece in pieces)
