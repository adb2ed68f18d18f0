"""Reading a call's arguments into JSON as they arrive."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from syclama.chat.cursor import Cursor, Malformed, Waiting
from syclama.chat.expectation import Expect, Expectation, ToolInput
from syclama.chat.patterns import atoms, cut
from syclama.chat.syntax import Bracketed, Calls, Tagged
from syclama.chat.tools import Tool
from syclama.chat.values import Values, Write, inside, read_value
from syclama.grammar.schema import type_of

_TAGGED_KEY = re.compile(r"[^<>\"'\n]*")


class _Arguments:
    """Writes the JSON of one call's arguments, a piece at a time."""

    def __init__(self, cursor: Cursor, tool: Tool, write: Write, expect: Expect | None) -> None:
        self._cursor = cursor
        self._tool = tool
        self._write = write
        self._expect = expect
        self._has_begun = False

    def _begin(self, key: str) -> None:
        self._write(f'{", " if self._has_begun else "{"}"{inside(key)}": ')
        self._has_begun = True

    def _end(self) -> None:
        self._write("}" if self._has_begun else "{}")

    def _expect_input(self, closing: str, is_escaped: bool = False, padding: str = "") -> None:
        """Hold the string that starts here to the grammar of a custom tool."""
        if self._expect and self._tool.input_grammar:
            tool_input = ToolInput(self._tool.input_grammar, closing, is_escaped, padding)
            self._expect(Expectation(self._cursor.at, tool_input=tool_input))


class BracketedArguments(_Arguments):
    """Arguments as in JSON, or as in a Python call."""

    def read(self, form: Bracketed) -> Waiting[None]:
        cursor = self._cursor
        values = Values(cursor, form.quote)
        if quote := (yield from values.open_string()):
            return (yield from self._from_string(values, quote))
        yield from cursor.need(form.opening)
        while not (yield from cursor.take(form.closing)):
            self._begin((yield from values.key(form.assign)))
            if quote := (yield from values.open_string()):
                self._expect_input(quote, is_escaped=quote != form.quote)
                yield from values.string(quote, self._write)
            else:
                yield from values.value(self._write)
            if (yield from cursor.peek()) != form.closing:
                yield from cursor.need(",")
        self._end()

    def _from_string(self, values: Values, quote: str) -> Waiting[None]:
        pieces: list[str] = []
        yield from values.rest_of_string(quote, pieces.append)
        if not isinstance(arguments := read_value("".join(pieces) or "{}"), dict):
            raise Malformed
        self._write(json.dumps(arguments, ensure_ascii=False))


class TaggedArguments(_Arguments):
    """Arguments between tags. Strings have no quotes there, so the schema must say what a value is."""

    def read(self, form: Tagged, calls: Calls, is_marked: bool) -> Waiting[None]:
        """Unless the call `is_marked`, it lacks its outer marks, and may end without them too."""
        self._form = form
        self._opening = calls.opening
        self._is_marked = is_marked
        cursor = self._cursor
        before_key = form.first
        while (yield from cursor.take(before_key)):
            key = (yield from cursor.take_run(_TAGGED_KEY)).strip()
            start = cursor.at
            yield from cursor.need(form.assign)
            says_string = atoms(cursor.text[start : cursor.at]) == atoms(form.string_assign)
            self._begin(key)
            yield from self._value(key, says_string if form.string_assign else None)
            before_key = form.next
        if not (yield from self._is_end(cursor.at)):
            raise Malformed
        self._end()

    def _value(self, key: str, says_string: bool | None) -> Waiting[None]:
        """Some syntaxes have a tag that `says_string` or not. It is None in the others."""
        cursor = self._cursor
        before, after = self._form.padding
        if (yield from cursor.has(before, cursor.at)):
            cursor.at += len(before)
        self._expect_input(self._form.close.strip(), padding=after)
        if (yield from self._is_surely_string(key, says_string)):
            self._write('"')
            yield from self._text(lambda text: self._write(inside(text)))
            self._write('"')
            return
        pieces: list[str] = []
        yield from self._text(pieces.append)
        self._write(json.dumps(self._meaning(key, "".join(pieces), says_string), ensure_ascii=False))

    def _is_surely_string(self, key: str, says_string: bool | None) -> Waiting[bool]:
        """Whether the value is its own text, which can then be passed on before it has ended."""
        cursor = self._cursor
        types = self._tool.types_of(key)
        if "string" not in types or says_string is False:
            return False
        if not self._tool.takes_any_string(key):
            if types - {"string", "null"} or (yield from cursor.peek()) in ("'", '"'):
                return False
        elif says_string:
            return True
        for word in ("null", "None") if "null" in types else ():
            if (yield from cursor.past(f"{word} {self._form.close}", cursor.at)):
                return False
        return types <= {"string", "null"}

    def _meaning(self, key: str, text: str, says_string: bool | None) -> Any:
        """Return the text itself or the value that it spells, whichever fits the schema."""
        readings: list[Any] = [text]
        with suppress(Malformed):
            spelled = read_value(text)
            prefers_text = isinstance(spelled, str) if says_string is None else says_string
            readings = [text, spelled] if prefers_text else [spelled, text]
        if "string" not in self._tool.types_of(key):
            return next((value for value in readings if type_of(value) != "string"), text)
        return next((value for value in readings if self._tool.takes(key, value)), text)

    def _text(self, write: Write) -> Waiting[None]:
        """The closing tag ends it only before a further argument or the call's end."""
        cursor = self._cursor
        form = self._form
        if form.has_cdata and (yield from cursor.take("<![CDATA[")):
            form = replace(form, close="]]>" + form.close)
            self._expect_input("]]>")
        padding = form.padding[1]
        special = re.compile(f"[{re.escape(padding + form.close.strip()[0])}]")
        while not cursor.is_over:
            if text := (yield from cursor.up_to(special)):
                write(text)
                continue
            start = cursor.at
            tag = start + len(padding) if (yield from cursor.has(padding, start)) else start
            if not (yield from cursor.ahead(tag)).isspace() and (end := (yield from cursor.past(form.close, tag))):
                cursor.at = end
                if (yield from cursor.past(form.next, end)) or (yield from self._is_end(end)):
                    return
            write(cursor.text[start : start + 1])
            cursor.at = start + 1
        raise Malformed

    def _is_end(self, at: int) -> Waiting[bool]:
        cursor = self._cursor
        first, rest = cut(self._form.end, 1)
        if (inner := (yield from cursor.past(first, at))) is None:
            skips_first = bool(atoms(rest)) and (yield from cursor.past(rest, at))
            return bool(skips_first) or not (yield from cursor.ahead((yield from cursor.past_space(at))))
        if (
            not self._is_marked
            or (yield from cursor.past(rest, inner))
            or (yield from cursor.past(self._opening, inner))
        ):
            return True
        return not (yield from cursor.ahead((yield from cursor.past_space(inner))))
