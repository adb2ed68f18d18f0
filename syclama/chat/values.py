"""Values as JSON, Python or Gemma write them, turned into JSON as they arrive."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from syclama.chat.cursor import Cursor, Malformed, Waiting, finished

Write = Callable[[str], object]
_DEEPEST = 128
_SCALAR = re.compile(r"[\w.+-]*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("bfnrt\"'/\\", "\b\f\n\r\t\"'/\\", strict=True))
_NUMBERED = {"x": 2, "u": 4, "U": 8}


def inside(text: str) -> str:
    """As it stands in a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Values:
    def __init__(self, cursor: Cursor, quote: str = "") -> None:
        self._cursor, self._quote = cursor, quote

    def value(self, write: Write, depth: int = 0) -> Waiting[None]:
        cursor = self._cursor
        if depth > _DEEPEST:
            raise Malformed
        if quote := (yield from self.open_string()):
            yield from self.string(quote, write)
        elif closing := {"[": "]", "{": "}"}.get(opening := (yield from cursor.peek())):
            yield from cursor.need(opening)
            write(opening)
            comma = ""
            while not (yield from cursor.take(closing)):
                write(comma)
                if opening == "{":
                    write(f'"{inside((yield from self.key(":")))}": ')
                yield from self.value(write, depth + 1)
                if (yield from cursor.peek()) != closing:
                    yield from cursor.need(",")
                comma = ", "
            write(closing)
        else:
            write(_scalar((yield from cursor.take_run(_SCALAR))))

    def string(self, quote: str, write: Write) -> Waiting[None]:
        """Read a string whose opening quote has been taken."""
        write('"')
        yield from self.rest_of_string(quote, lambda text: write(inside(text)))
        write('"')

    def whole(self) -> Waiting[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def key(self, assign: str) -> Waiting[str]:
        pieces: list[str] = []
        if quote := (yield from self.open_string()):
            yield from self.rest_of_string(quote, pieces.append)
        else:
            bare_key = re.compile(rf"[^\n{{}}{re.escape(assign)}]*")
            pieces.append((yield from self._cursor.take_run(bare_key)).strip())
        yield from self._cursor.need(assign)
        return "".join(pieces)

    def open_string(self) -> Waiting[str]:
        """The quotation mark, if one comes next."""
        cursor = self._cursor
        start = yield from cursor.past_space(cursor.at)
        for quote in filter(None, (self._quote, '"', "'")):
            if (yield from cursor.has(quote, start)):
                cursor.at = start + len(quote)
                return quote
        return ""

    def rest_of_string(self, quote: str, write: Write) -> Waiting[None]:
        """A quotation mark ends it only before what may follow a string, since models forget to escape theirs."""
        cursor, special = self._cursor, re.compile(re.escape(quote[0]) + r"|\\" * (quote != self._quote))
        while not cursor.is_over:
            if text := (yield from cursor.up_to(special)):
                write(text)
            elif quote != self._quote and (yield from cursor.has("\\", cursor.at)):
                write((yield from self._escape()))
            else:
                if (yield from cursor.has(quote, cursor.at)):
                    after = yield from cursor.past_space(cursor.at + len(quote))
                    if (yield from cursor.ahead(after)) in ",:=)]}":
                        cursor.at += len(quote)
                        return
                write(cursor.text[cursor.at : cursor.at + 1])
                cursor.at += 1
        raise Malformed

    def _escape(self) -> Waiting[str]:
        cursor = self._cursor
        letter = yield from cursor.ahead(cursor.at + 1)
        digits = yield from cursor.ahead(cursor.at + 2, size := _NUMBERED.get(letter, 0))
        if not size or not re.fullmatch(f"[0-9a-fA-F]{{{size}}}", digits):
            cursor.at += 1 + (letter in _ESCAPES)
            return _ESCAPES.get(letter, "\\")
        cursor.at, code = cursor.at + 2 + size, int(digits, 16)
        is_first_half = 0xD800 <= code < 0xDC00 and (yield from cursor.has("\\u", cursor.at))
        if is_first_half and re.fullmatch("(?i)d[c-f][0-9a-f]{2}", low := (yield from cursor.ahead(cursor.at + 2, 4))):
            cursor.at, code = cursor.at + 6, 0x10000 + (code - 0xD800 << 10) + int(low, 16) - 0xDC00
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


def _scalar(text: str) -> str:
    try:
        value = json.loads(text := _PYTHON.get(text, text))
    except ValueError:
        raise Malformed from None
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed
    return text


def read_value(text: str) -> Any:
    """Of a text that is one value and no more."""
    cursor = Cursor(text, ended=True)
    value = finished(Values(cursor).whole())
    if finished(cursor.peek()):
        raise Malformed
    return value
