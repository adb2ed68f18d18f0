"""Parses tool calls, in the template's syntax or in one of the near misses that models make of it.

The methods are generators that pause when the text runs out: read `yield from` as a plain call (see `cursor.py`). They
raise `ParseError` if the text is no call after all. The `_expect_*` methods consume nothing. They tell constrained
decoding what may come next.

A syntax's layout is `opening` NAME `head` ARGUMENTS, with `between` before each further name and `closing` at the end.
Each of those is a pattern: fixed text in which white space does not matter. If the calls are whole JSON objects, they
are parsed as JSON instead, and `around_objects` has the patterns outside them.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from syclama.chat.arguments import BracketedArgumentParser, TaggedArgumentParser
from syclama.chat.cursor import Cursor, ParseError, Parsing
from syclama.chat.expectation import Expect, Expectation
from syclama.chat.message import Part
from syclama.chat.patterns import NAME, SPACE, inner_suffixes, is_blank, is_marker, lexemes, split_after, to_regex
from syclama.chat.syntax import BracketedSyntax, CallSyntax
from syclama.chat.tools import Tool, arguments_grammar
from syclama.chat.values import ValueParser
from syclama.grammar.lark import Grammar, either, escaped
from syclama.grammar.schema import Schema

_NAME_CHARACTERS = re.compile(r"[\w.:-]*")
# In a call that is a JSON object, models use any of these keys.
_NAME_KEYS = ("name", "tool_name", "tool", "function")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")


class Trigger(NamedTuple):
    """A pattern with which a tool call may start. It is blank for a call that is a bare JSON object."""

    pattern: str
    is_certain: bool
    """Whether it has the syntax's own marker, and can be nothing but a call. Otherwise a known tool must follow."""


def find_triggers(syntax: CallSyntax, end_of_reasoning: str) -> list[Trigger]:
    """Return the syntax's own opening, and then the shorter ways in which models start a call, the longest first."""
    delimiters = syntax.around_objects or syntax
    opening = delimiters.opening
    # In some templates, a call follows the reasoning with no marker of its own.
    is_end_of_reasoning = lexemes(opening) == lexemes(end_of_reasoning)
    is_certain = any(map(is_marker, lexemes(opening))) and not is_end_of_reasoning

    variants = inner_suffixes(opening)
    if delimiters.between and not is_blank(delimiters.between):
        variants += [delimiters.between, *inner_suffixes(delimiters.between)]
    if syntax.around_objects or is_end_of_reasoning:
        variants.append("")
    distinct = {lexemes(pattern): pattern for pattern in variants if lexemes(pattern) != lexemes(opening)}
    longest_first = [distinct[key] for key in sorted(distinct, key=len, reverse=True)]
    return [Trigger(opening, is_certain), *(Trigger(pattern, False) for pattern in longest_first)]


def call_start_regex(syntax: CallSyntax, tools: Mapping[str, Tool], before_name: str) -> str:
    """Return a regular expression for the pattern `before_name`, any tool's name, and the text up to its arguments."""
    pattern = before_name + NAME + syntax.head.rstrip()
    return f"({'|'.join(to_regex(pattern, name) for name in tools)})"


class CallParser:
    """One attempt to parse the calls at the cursor. After a `ParseError`, its attributes say how far it got."""

    def __init__(
        self,
        cursor: Cursor,
        syntax: CallSyntax,
        tools: Mapping[str, Tool],
        emit: Callable[[Part], object],
        expect: Expect | None,
        is_strict: bool,
    ) -> None:
        """Prepare to parse. `emit` receives the parts of each call, and `expect` is None if decoding is free.

        With `is_strict`, decoding must follow the syntax exactly. Otherwise only names and arguments are constrained.
        """
        self._cursor = cursor
        self._syntax = syntax
        self._tools = tools
        self._emit = emit
        self._expect = expect
        self._is_strict = is_strict
        self._argument_pieces: list[str] = []
        self.n_complete_calls = 0
        # This is the tool of the call that has begun and is not yet complete, if there is one.
        self.open_call_name = ""
        # The text from this index on belongs to no complete call.
        self.unparsed_start = cursor.position

    def parse(self, trigger: Trigger) -> Parsing[None]:
        """Parse the trigger, all calls that follow in a row, and the text that closes them."""
        cursor = self._cursor
        syntax = self._syntax
        delimiters = syntax.around_objects or syntax
        yield from cursor.require(trigger.pattern)
        if syntax.around_objects and self._is_strict and trigger.is_certain:
            _, rest_of_opening = split_after(syntax.opening, len(lexemes(trigger.pattern)))
            self._expect_prefix(SPACE + call_start_regex(syntax, self._tools, rest_of_opening.lstrip()))

        while True:
            if syntax.around_objects:
                yield from self._parse_object_call(trigger)
                self.unparsed_start = cursor.position
                # The objects may stand in a JSON array.
                yield from cursor.accept(",")
                if (yield from cursor.peek()) == "{":
                    continue
                yield from cursor.accept("]")
            else:
                yield from self._parse_named_call(trigger.is_certain)
                self.unparsed_start = cursor.position
            between = delimiters.between or ""
            if is_blank(between) or not (yield from cursor.accept(between)):
                break
        yield from cursor.accept_leniently(delimiters.closing)

    def _parse_named_call(self, is_certain: bool) -> Parsing[None]:
        """Parse a call that is the tool's name, the pattern `head`, and the arguments."""
        cursor = self._cursor
        if is_certain:
            self._expect_name()
        name = yield from self._accept_known_name()
        if name is None:
            # After the syntax's own marker, even a tool that does not exist makes a call, for the client to refuse.
            if not is_certain:
                raise ParseError
            name = yield from cursor.read_while(_NAME_CHARACTERS)
            if not name:
                raise ParseError
            yield from cursor.require(self._syntax.head, name)
        yield from self.parse_arguments(name, is_certain)

    def _accept_known_name(self) -> Parsing[str | None]:
        """Consume the name of one of the tools and the pattern `head`, and return the name, or else None."""
        cursor = self._cursor
        start = yield from cursor.end_of_space(cursor.position)
        for name in sorted(self._tools, key=len, reverse=True):
            if not (yield from cursor.has_literal(name, start)):
                continue
            end_of_name = start + len(name)
            following = yield from cursor.text_at(end_of_name)
            if re.match(r"[\w.-]", following):
                continue  # This is only the start of a longer name.
            end_of_head = yield from cursor.end_of_pattern(self._syntax.head, end_of_name, name)
            if end_of_head is not None:
                cursor.position = end_of_head
                return name
        return None

    def _parse_object_call(self, trigger: Trigger) -> Parsing[None]:
        """Parse a call that is a JSON object. Its fields may come in any order, and unknown ones are skipped."""
        cursor = self._cursor
        values = ValueParser(cursor)
        yield from cursor.accept("[")
        yield from cursor.require("{")
        is_json = (yield from cursor.peek()) == '"'  # A Python dict would have single quotes.
        # A strict call is constrained as a whole. Any other that is surely a call is constrained field by field.
        constrains_fields = trigger.is_certain and not self._is_strict

        name = ""
        arguments_before_name = None
        is_complete = False
        while not (yield from cursor.accept("}")):
            if is_complete and not (yield from cursor.peek()):
                break  # The reply has ended without the last brace.
            key = yield from values.read_key(":")
            if key in _ARGUMENTS_KEYS and name and not is_complete:
                yield from self.parse_arguments(name, trigger.is_certain, is_canonical=is_json)
                is_complete = True
            elif key == "function" and not name and (yield from cursor.peek()) == "{":
                # OpenAI's shape nests the call: {"type": "function", "function": {"name": ...}}.
                yield from self._parse_object_call(trigger)
                is_complete = True
            elif key in _NAME_KEYS and not name:
                if constrains_fields and is_json:
                    self._expect_quoted_name()
                name = self._check_name((yield from values.read_value()), trigger.is_certain)
            elif key in _ARGUMENTS_KEYS:
                arguments_before_name = yield from values.read_value()
            elif key in ("type", "id") or name or is_complete or not is_blank(trigger.pattern):
                yield from values.read_value()
            else:
                raise ParseError  # A bare object that starts with another key is ordinary JSON in the content.
            if constrains_fields and name and not is_complete:
                self._expect_arguments_field(name, may_close=arguments_before_name is not None)
            yield from cursor.accept(",")

        if not is_complete:
            self._emit_whole_call(name, arguments_before_name, trigger.is_certain)

    def _check_name(self, name: Any, is_certain: bool) -> str:
        """Return the value of an object's name field. It may name an unknown tool only if this is surely a call."""
        if isinstance(name, str) and name in self._tools:
            return name
        if isinstance(name, str) and is_certain and name and _NAME_CHARACTERS.fullmatch(name):
            return name
        raise ParseError

    def _emit_whole_call(self, name: str, arguments: Any, is_certain: bool) -> None:
        """Emit a call that could not be streamed, because its arguments came before its name or not at all."""
        if arguments is None and is_certain:
            arguments = {}
        if not name or not isinstance(arguments, dict):
            raise ParseError
        self._begin_call(name)
        self._write_arguments(json.dumps(arguments, ensure_ascii=False))
        self._complete_call(is_canonical=False)

    def parse_arguments(self, name: str, is_certain: bool = True, is_canonical: bool = True) -> Parsing[None]:
        """Parse the arguments at the cursor, and emit them as a call to `name`.

        A call is canonical if it has so far been written just as the template would write it.
        """
        syntax = self._syntax.arguments
        tool = self._begin_call(name)

        def grammars(is_permissive: bool = True) -> list[Grammar]:
            grammar = arguments_grammar(tool.schema, syntax, is_permissive)
            return [grammar] if grammar else []

        if self._expect:
            self._expect(Expectation(self._cursor.position, grammars(is_permissive=False), permissive=grammars))
        if isinstance(syntax, BracketedSyntax):
            bracketed = BracketedArgumentParser(self._cursor, tool, self._write_arguments, self._expect)
            yield from bracketed.parse(syntax)
        else:
            tagged = TaggedArgumentParser(self._cursor, tool, self._write_arguments, self._expect)
            yield from tagged.parse(syntax, self._syntax.opening, has_opening_marker=is_certain)
        self._complete_call(is_certain and is_canonical)

    # These emit a call's parts.

    def _begin_call(self, name: str) -> Tool:
        """Emit the start of a call, and return its tool. An unknown tool takes any arguments."""
        self.open_call_name = name
        self._argument_pieces = []
        self._emit(Part("begin", "", name))
        return self._tools.get(name) or Tool(Schema({}))

    def _write_arguments(self, text: str) -> None:
        if text:
            self._argument_pieces.append(text)
            self._emit(Part("arguments", text, self.open_call_name))

    def _complete_call(self, is_canonical: bool) -> None:
        self._emit(Part("call", "".join(self._argument_pieces), self.open_call_name))
        self.open_call_name = ""
        self.n_complete_calls += 1
        # If the rest of its object is malformed, the call must not be read a second time.
        self.unparsed_start = self._cursor.position

        # Only after a canonical call do we know what must follow: the closing text, or another call.
        syntax = self._syntax
        following = []
        if self._is_strict and is_canonical:
            following.append(Grammar(f"/{SPACE}{to_regex(syntax.closing.strip())}/"))
            if syntax.between:
                following.append(Grammar.of_prefix(SPACE + call_start_regex(syntax, self._tools, syntax.between)))
        self._expect_one_of(*following)

    # These tell constrained decoding what may come next.

    def _expect_one_of(self, *grammars: Grammar) -> None:
        """Expect text that matches one of the grammars. With no grammar, lift the constraint."""
        if self._expect:
            self._expect(Expectation(self._cursor.position, grammars))

    def _expect_prefix(self, expression: str) -> None:
        """Expect text that starts with a match of a regular expression."""
        self._expect_one_of(Grammar.of_prefix(expression))

    def _expect_name(self) -> None:
        """Expect a tool's name, and enough after it to show that the name has ended."""
        head = self._syntax.head
        arguments = self._syntax.arguments
        if self._is_strict and not is_blank(head):
            self._expect_prefix(call_start_regex(self._syntax, self._tools, ""))
            return
        if not is_blank(head):
            following = [head]
        elif isinstance(arguments, BracketedSyntax):
            following = [arguments.opening]
        else:
            following = [arguments.before_first, arguments.end]
        first_lexemes = either(to_regex(split_after(pattern, 1)[0]) for pattern in following)
        self._expect_prefix(f"{SPACE}{either(map(escaped, self._tools))}{first_lexemes}")

    def _expect_quoted_name(self) -> None:
        names = "|".join(escaped(json.dumps(name)) for name in self._tools)
        self._expect_prefix(f"{SPACE}({names})")

    def _expect_arguments_field(self, name: str, may_close: bool) -> None:
        """Keep a call's object from closing while its tool still lacks required arguments."""
        if may_close or name not in self._tools or not self._tools[name].needs_arguments:
            self._expect_one_of()
            return
        arguments_field = Grammar.of_prefix(f'{SPACE},{SPACE}"{either(_ARGUMENTS_KEYS)}"{SPACE}:')
        any_field = Grammar.of_prefix(f"""{SPACE},{SPACE}["']?[A-Za-z_]+["']?{SPACE}:""")
        if self._expect:
            self._expect(Expectation(self._cursor.position, [arguments_field], permissive=lambda: [any_field]))
