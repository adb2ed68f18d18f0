"""Parses a tool call's arguments in the model's own syntax, and streams them out as a JSON object.

The methods are generators that pause when the text runs out: read `yield from` as a plain call (see `cursor.py`).
"""

import json
import re
from contextlib import suppress
from typing import Any

from syclama.chat.cursor import Cursor, ParseError, Parsing
from syclama.chat.expectation import Expect, Expectation, ToolInput
from syclama.chat.patterns import is_blank, lexemes, split_after
from syclama.chat.syntax import BracketedSyntax, TaggedSyntax
from syclama.chat.tools import Tool
from syclama.chat.values import ValueParser, Write, json_escape, read_value
from syclama.grammar.schema import type_of

_TAGGED_KEY_CHARACTERS = re.compile(r"[^<>\"'\n]*")


class _ArgumentParser:
    """Writes the JSON of one call's arguments piece by piece. `expect` is None unless decoding is constrained."""

    def __init__(self, cursor: Cursor, tool: Tool, write: Write, expect: Expect | None) -> None:
        self._cursor = cursor
        self._tool = tool
        self._write = write
        self._expect = expect
        self._has_written_key = False

    def _write_key(self, key: str) -> None:
        before = ", " if self._has_written_key else "{"
        self._write(f'{before}"{json_escape(key)}": ')
        self._has_written_key = True

    def _write_end(self) -> None:
        self._write("}" if self._has_written_key else "{}")

    def _expect_tool_input(self, closing: str, is_escaped: bool = False, padding: str = "") -> None:
        """If this is a custom tool, constrain the string that starts here to the tool's grammar."""
        if self._expect and self._tool.input_grammar:
            tool_input = ToolInput(self._tool.input_grammar, closing, is_escaped, padding)
            self._expect(Expectation(self._cursor.position, tool_input=tool_input))


class BracketedArgumentParser(_ArgumentParser):
    """Parses arguments such as `{"city": "Paris"}` or `(city="Paris")`."""

    def parse(self, syntax: BracketedSyntax) -> Parsing[None]:
        cursor = self._cursor
        values = ValueParser(cursor, syntax.raw_quote)
        quote = yield from values.accept_quote()
        if quote:
            yield from self._parse_quoted_object(values, quote)
            return

        yield from cursor.require(syntax.opening)
        while not (yield from cursor.accept(syntax.closing)):
            key = yield from values.read_key(syntax.assign)
            self._write_key(key)
            quote = yield from values.accept_quote()
            if quote:
                self._expect_tool_input(quote, is_escaped=quote != syntax.raw_quote)
                yield from values.stream_string(quote, self._write)
            else:
                yield from values.stream_value(self._write)
            if (yield from cursor.peek()) != syntax.closing:
                yield from cursor.require(",")
        self._write_end()

    def _parse_quoted_object(self, values: ValueParser, quote: str) -> Parsing[None]:
        """Parse arguments that are JSON inside a string, as OpenAI's API has them."""
        text = yield from values.read_string(quote)
        arguments = read_value(text or "{}")
        if not isinstance(arguments, dict):
            raise ParseError
        self._write(json.dumps(arguments, ensure_ascii=False))


class TaggedArgumentParser(_ArgumentParser):
    """Parses arguments such as `<parameter=days>3</parameter>`.

    A string has no quotes there, so the tool's schema decides whether that is the number 3 or the string "3". Some
    syntaxes also state it in the tag, which is the `declared_string` of the methods below. In the others, that is None.

    The syntax's layout is `before_first` KEY `assign` VALUE `after_value`, then `before_next` KEY and so on, and then
    `end`. Its `padding` is the white space before and after a value that is not part of it.
    """

    def parse(self, syntax: TaggedSyntax, call_opening: str, has_opening_marker: bool) -> Parsing[None]:
        """Parse up to the pattern `syntax.end`, which is not consumed.

        `call_opening` is the pattern that would start a further call. A call that lacks its opening marker, such as
        <tool_call>, may lack the closing one too.
        """
        self._syntax = syntax
        self._call_opening = call_opening
        self._has_opening_marker = has_opening_marker
        cursor = self._cursor

        before_key = syntax.before_first
        while (yield from cursor.accept(before_key)):
            key = (yield from cursor.read_while(_TAGGED_KEY_CHARACTERS)).strip()
            assign_start = cursor.position
            yield from cursor.require(syntax.assign)
            declared_string = None
            if syntax.string_assign:
                assign = cursor.text[assign_start : cursor.position]
                declared_string = lexemes(assign) == lexemes(syntax.string_assign)
            self._write_key(key)
            yield from self._parse_value(key, declared_string)
            before_key = syntax.before_next
        if not (yield from self._is_end_of_call(cursor.position)):
            raise ParseError
        self._write_end()

    def _parse_value(self, key: str, declared_string: bool | None) -> Parsing[None]:
        cursor = self._cursor
        left_padding, right_padding = self._syntax.padding
        if (yield from cursor.has_literal(left_padding, cursor.position)):
            cursor.position += len(left_padding)
        self._expect_tool_input(self._syntax.after_value.strip(), padding=right_padding)

        if (yield from self._is_surely_string(key, declared_string)):
            self._write('"')
            yield from self._stream_raw_value(lambda text: self._write(json_escape(text)))
            self._write('"')
        else:
            pieces: list[str] = []
            yield from self._stream_raw_value(pieces.append)
            value = self._interpret(key, "".join(pieces), declared_string)
            self._write(json.dumps(value, ensure_ascii=False))

    def _is_surely_string(self, key: str, declared_string: bool | None) -> Parsing[bool]:
        """Return whether the value is simply its own text, so that it can be streamed before it has ended."""
        cursor = self._cursor
        types = self._tool.types_of(key)
        has_other_types = bool(types - {"string", "null"})
        if "string" not in types or declared_string is False:
            return False
        if self._tool.takes_any_string(key):
            if declared_string:
                return True
        elif has_other_types or (yield from cursor.peek()) in ("'", '"'):
            # Only some strings fit, such as an enum's, and the model may have put one in quotes.
            return False
        if "null" in types:
            for word in ("null", "None"):
                if (yield from cursor.has_pattern(f"{word} {self._syntax.after_value}", cursor.position)):
                    return False
        return not has_other_types

    def _interpret(self, key: str, text: str, declared_string: bool | None) -> Any:
        """Return the text itself or the value that it spells, whichever fits the schema."""
        candidates: list[Any] = [text]
        with suppress(ParseError):
            parsed = read_value(text)
            prefers_text = isinstance(parsed, str) if declared_string is None else declared_string
            candidates = [text, parsed] if prefers_text else [parsed, text]
        if "string" not in self._tool.types_of(key):
            return next((value for value in candidates if type_of(value) != "string"), text)
        return next((value for value in candidates if self._tool.takes(key, value)), text)

    def _stream_raw_value(self, write: Write) -> Parsing[None]:
        """Consume a value and its closing tag, and write the value's text.

        The text may itself hold the closing tag. So that ends it only before a further argument or the call's end.
        """
        cursor = self._cursor
        closing = self._syntax.after_value
        if self._syntax.has_cdata and (yield from cursor.accept("<![CDATA[")):
            closing = "]]>" + closing
            self._expect_tool_input("]]>")
        _, padding = self._syntax.padding
        stop = re.compile(f"[{re.escape(padding + closing.strip()[0])}]")

        while not cursor.at_end:
            text = yield from cursor.read_until(stop)
            if text:
                write(text)
                continue
            end = yield from self._end_of_closing_tag(closing, padding)
            if end is not None:
                has_next_argument = yield from cursor.has_pattern(self._syntax.before_next, end)
                if has_next_argument or (yield from self._is_end_of_call(end)):
                    cursor.position = end
                    return
            write(cursor.read_character())
        raise ParseError

    def _end_of_closing_tag(self, closing: str, padding: str) -> Parsing[int | None]:
        """Return the end of the closing tag at the cursor, or None. Only `padding` may stand before it."""
        cursor = self._cursor
        start = cursor.position
        if (yield from cursor.has_literal(padding, start)):
            start += len(padding)
        if (yield from cursor.text_at(start)).isspace():
            return None  # Any further white space belongs to the value.
        return (yield from cursor.end_of_pattern(closing, start))

    def _is_end_of_call(self, at: int) -> Parsing[bool]:
        """Return whether the arguments end here. Models may leave out either half of `</function></tool_call>`."""
        cursor = self._cursor
        inner_tag, outer_tags = split_after(self._syntax.end, 1)
        after_inner = yield from cursor.end_of_pattern(inner_tag, at)
        if after_inner is None:
            if not is_blank(outer_tags) and (yield from cursor.has_pattern(outer_tags, at)):
                return True
            return (yield from cursor.next_visible(at)) == ""
        if not self._has_opening_marker:
            return True
        for following in (outer_tags, self._call_opening):
            if (yield from cursor.has_pattern(following, after_inner)):
                return True
        return (yield from cursor.next_visible(after_inner)) == ""
