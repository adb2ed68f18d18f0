"""Parses a value that is written as JSON, as Python or in Gemma's notation, and streams it out as strict JSON.

The methods are generators that pause when the text runs out: read `yield from` as a plain call (see `cursor.py`).
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from syclama.chat.cursor import Cursor, ParseError, Parsing, run_to_end

# This is a function that receives output piece by piece.
Write = Callable[[str], object]

_MAX_DEPTH = 128
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CLOSING_BRACKETS = {"[": "]", "{": "}"}
# A string ends only if one of these follows its quote. The empty string stands for the end of the text.
_AFTER_STRING = (",", ":", "=", ")", "]", "}", "")
_SIMPLE_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "'": "'", "/": "/", "\\": "\\"}
_HEX_ESCAPE_DIGITS = {"x": 2, "u": 4, "U": 8}
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_LOW_SURROGATES = range(0xDC00, 0xE000)
_MAX_CODE_POINT = 0x10FFFF


def json_escape(text: str) -> str:
    """Return a text as it is written inside a JSON string, without the quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(text: str) -> Any:
    """Parse a complete text that holds exactly one value. Raise `ParseError` if it holds anything else."""
    cursor = Cursor(text, ended=True)
    value = run_to_end(ValueParser(cursor).read_value())
    if run_to_end(cursor.peek()):
        raise ParseError
    return value


class ValueParser:
    """Reads values at a cursor. It also takes single quotes, bare keys, trailing commas, and True, False and None."""

    def __init__(self, cursor: Cursor, raw_quote: str = "") -> None:
        """`raw_quote` is a marker that also delimits strings, such as Gemma's <|"|>. Nothing is escaped inside it."""
        self._cursor = cursor
        self._raw_quote = raw_quote

    def read_value(self) -> Parsing[Any]:
        """Consume a value, and return it as a Python object."""
        pieces: list[str] = []
        yield from self.stream_value(pieces.append)
        return json.loads("".join(pieces))

    def stream_value(self, write: Write, depth: int = 0) -> Parsing[None]:
        """Consume a value, and write it as JSON while it arrives."""
        if depth > _MAX_DEPTH:
            raise ParseError
        quote = yield from self.accept_quote()
        if quote:
            yield from self.stream_string(quote, write)
            return
        first = yield from self._cursor.peek()
        if first in _CLOSING_BRACKETS:
            yield from self._stream_container(first, write, depth)
        else:
            word = yield from self._cursor.read_while(_SCALAR_CHARACTERS)
            write(_scalar_to_json(word))

    def _stream_container(self, opening: str, write: Write, depth: int) -> Parsing[None]:
        """Consume an array or an object."""
        cursor = self._cursor
        closing = _CLOSING_BRACKETS[opening]
        yield from cursor.require(opening)
        write(opening)
        separator = ""
        while not (yield from cursor.accept(closing)):
            write(separator)
            if opening == "{":
                key = yield from self.read_key(":")
                write(f'"{json_escape(key)}": ')
            yield from self.stream_value(write, depth + 1)
            if (yield from cursor.peek()) != closing:
                yield from cursor.require(",")
            separator = ", "
        write(closing)

    def read_key(self, assign: str) -> Parsing[str]:
        """Consume a key, quoted or bare, and the sign `assign` after it. Return the key."""
        quote = yield from self.accept_quote()
        if quote:
            key = yield from self.read_string(quote)
        else:
            bare_key_characters = re.compile(rf"[^\n{{}}{re.escape(assign)}]*")
            key = (yield from self._cursor.read_while(bare_key_characters)).strip()
        yield from self._cursor.require(assign)
        return key

    def accept_quote(self) -> Parsing[str]:
        """Consume and return an opening quote, or return "" if none comes next."""
        cursor = self._cursor
        start = yield from cursor.end_of_space(cursor.position)
        for quote in (self._raw_quote, '"', "'"):
            if quote and (yield from cursor.has_literal(quote, start)):
                cursor.position = start + len(quote)
                return quote
        return ""

    def stream_string(self, quote: str, write: Write) -> Parsing[None]:
        """Consume the rest of a string after its opening quote, and write it as JSON."""
        write('"')
        yield from self._unescape_string(quote, lambda text: write(json_escape(text)))
        write('"')

    def read_string(self, quote: str) -> Parsing[str]:
        """Consume the rest of a string after its opening quote, and return its text."""
        pieces: list[str] = []
        yield from self._unescape_string(quote, pieces.append)
        return "".join(pieces)

    def _unescape_string(self, quote: str, write: Write) -> Parsing[None]:
        cursor = self._cursor
        has_escapes = quote != self._raw_quote
        stop = re.compile(re.escape(quote[0]) + (r"|\\" if has_escapes else ""))
        while not cursor.at_end:
            text = yield from cursor.read_until(stop)
            if text:
                write(text)
            elif has_escapes and (yield from cursor.has_literal("\\", cursor.position)):
                write((yield from self._read_escape()))
            elif (yield from self._is_closing_quote(quote)):
                cursor.position += len(quote)
                return
            else:
                write(cursor.read_character())
        raise ParseError

    def _is_closing_quote(self, quote: str) -> Parsing[bool]:
        """Models forget to escape quotes, so one counts only before something that may follow a string."""
        cursor = self._cursor
        if not (yield from cursor.has_literal(quote, cursor.position)):
            return False
        following = yield from cursor.next_visible(cursor.position + len(quote))
        return following in _AFTER_STRING

    def _read_escape(self) -> Parsing[str]:
        """Consume an escape sequence, and return its character. In an unknown one, the backslash stands for itself."""
        cursor = self._cursor
        letter = yield from cursor.text_at(cursor.position + 1)
        if letter in _SIMPLE_ESCAPES:
            cursor.position += 2
            return _SIMPLE_ESCAPES[letter]

        n_digits = _HEX_ESCAPE_DIGITS.get(letter, 0)
        digits = yield from cursor.text_at(cursor.position + 2, n_digits)
        if not n_digits or not re.fullmatch(f"[0-9a-fA-F]{{{n_digits}}}", digits):
            return cursor.read_character()
        cursor.position += 2 + n_digits
        code = int(digits, 16)

        # JSON writes a character beyond U+FFFF as two escapes, a UTF-16 surrogate pair.
        if code in _HIGH_SURROGATES and (yield from cursor.has_literal("\\u", cursor.position)):
            low_digits = yield from cursor.text_at(cursor.position + 2, 4)
            if re.fullmatch("(?i)d[c-f][0-9a-f]{2}", low_digits):
                cursor.position += 6
                high_bits = code - _HIGH_SURROGATES.start
                low_bits = int(low_digits, 16) - _LOW_SURROGATES.start
                code = 0x10000 + (high_bits << 10) + low_bits
        if code in _HIGH_SURROGATES or code in _LOW_SURROGATES or code > _MAX_CODE_POINT:
            return "\ufffd"
        return chr(code)


def _scalar_to_json(text: str) -> str:
    """Return the JSON for a finite number, a boolean or null."""
    text = _PYTHON_CONSTANTS.get(text, text)
    try:
        value = json.loads(text)
    except ValueError:
        raise ParseError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise ParseError
    return text
