"""Translates a JSON schema's `pattern` and `format` to regular expressions in Python's syntax."""

import re
import sys
from functools import lru_cache

MAX_PATTERN_LENGTH = 1 << 11
_MAX_TRANSLATION_LENGTH = 1 << 17

# JSON Schema follows ECMA-262, where these classes are ASCII. Python's take digits and letters of any script.
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}
# This splits a pattern into escapes, openings of a class or a named group, and single characters.
_PIECE = re.compile(r"\\[pPu]\{[^{}]*\}|\\[pP][A-Z]|\\k<\w+>|\\.|\(\?<(?=\w)|\[\^?\]?|.", re.DOTALL)

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"({_CLOCK}:[0-5][0-9]|23:59:60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T([0-9]+H([0-9]+M)?([0-9.]+S)?|[0-9]+M([0-9.]+S)?|[0-9.]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_URI_TEXT = r"([A-Za-z0-9._~!$&'()*+,;=:@/?\[\]-]|%[0-9A-Fa-f]{2})*"
_HEX = "[0-9A-Fa-f]"


def _ipv6() -> str:
    """Match eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"({group}:){{6}}({group}:{group}|{_IPV4})"]
    for n_before in range(8):
        before = ":".join([group] * n_before)
        n_after = 7 - n_before
        options.append(f"{before}::")
        if n_after >= 1:
            options.append(f"{before}::({group}:){{0,{n_after - 1}}}{group}")
        if n_after >= 2:
            options.append(f"{before}::({group}:){{0,{n_after - 2}}}{_IPV4}")
    return "|".join(options)


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_LABEL}(\.{_LABEL})*|\[{_IPV4}\])",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
# The standard makes any other format an annotation, which constrains nothing.
FORMATS = {name: rf"^(?:{pattern})\Z" for name, pattern in _FORMATS.items()}


@lru_cache(maxsize=64)
def code_points(character_class: str) -> tuple[tuple[int, int], ...]:
    r"""Return the inclusive ranges that a class such as `\p{L}` or `\s` stands for."""
    import regex

    try:
        runs = regex.compile(f"{character_class}+")
    except regex.error:
        raise ValueError(f"{character_class} is no Unicode property") from None
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for run in runs.finditer(everything))


def _class_members(piece: str) -> str | None:
    r"""Return what stands between the brackets of a class such as `\d`, or None if `piece` is no such class."""
    if piece[:2] in (r"\p", r"\P"):
        return "".join(rf"\U{first:08x}-\U{last:08x}" for first, last in code_points(piece))
    return _CLASSES.get(piece)


def _translated(piece: str, is_in_class: bool) -> str:
    if members := _class_members(piece):
        return members if is_in_class else f"[{members}]"
    if piece.startswith(r"\u{"):
        return rf"\U{int(piece[3:-1], 16):08x}"
    if is_in_class:
        # Python warns of doubled signs in a class, which a later version may give a meaning.
        return "\\" + piece if piece[0] in "[&~|" else piece
    if piece.startswith(r"\k<"):
        return f"(?P={piece[3:-1]})"
    return {"$": r"\Z", r"\z": r"\Z", "(?<": "(?P<", "[^]": r"[\s\S]", "[]": r"[^\s\S]"}.get(piece, piece)


@lru_cache(maxsize=256)
def python_pattern(pattern: str) -> str:
    """Translate a pattern from ECMA-262's syntax. Raise ValueError if it is no regular expression."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"it is longer than {MAX_PATTERN_LENGTH} characters")
    translation = ""
    is_in_class = False
    for piece in _PIECE.findall(pattern):
        translation += _translated(piece, is_in_class)
        if len(translation) > _MAX_TRANSLATION_LENGTH:
            raise ValueError("it names too many Unicode properties")
        if piece[0] != "\\" and (piece[0] == "[" or piece == "]"):
            is_in_class = not piece.endswith("]")
    try:
        re.compile(translation)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return translation
