"""Splits a model's reply into reasoning, content and tool calls while it is generated.

The parser is one long-running generator. `push` appends text and resumes it. It runs until it cannot decide without
more text, and pauses there. So read `yield from` as a plain call (see `cursor.py`). Its results are not yielded: they
collect in a list, which `push` returns.

A `pattern` is fixed text of the model's syntax, such as `</think>`, in which white space does not matter. A `Trigger`
is a pattern with which a tool call may start. An `Expectation` tells constrained decoding which grammars the text must
match from some index on.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from syclama.chat.calls import CallParser, Trigger, call_start_regex, find_triggers
from syclama.chat.cursor import Cursor, ParseError, Parsing
from syclama.chat.expectation import AnswerFormat, Expectation
from syclama.chat.message import Part
from syclama.chat.patterns import ends_with, is_blank, lexemes, to_regex
from syclama.chat.syntax import ReplySyntax
from syclama.chat.tools import Tool
from syclama.grammar.lark import Grammar

# This is where the prompt ends: at the very start of the reply, inside its reasoning, or inside its content.
ReplyStart = Literal["open", "reasoning", "content"]
_TextKind = Literal["content", "reasoning"]

_HARMONY_HEADER_END = "<|message|>"
_HARMONY_MESSAGE_END = "<|end|>"


def find_reply_start(syntax: ReplySyntax, prompt: str) -> ReplyStart:
    """Return "reasoning" if the template has opened the reasoning at the end of the prompt, and otherwise "open"."""
    opening, closing = syntax.thinking
    is_in_reasoning = ends_with(prompt, opening) and not ends_with(prompt, closing)
    return "reasoning" if is_in_reasoning else "open"


class ReplyParser:
    """Parses one reply. However the text is cut into pushes, the parts add up to the same result."""

    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart = "open",
        tools: Mapping[str, Tool] | None = None,
        answer: AnswerFormat | None = None,
        must_call: bool = False,
        constrains: bool = False,
    ) -> None:
        """Start the parser.

        Args:
            tools: The tools by name. Without any, nothing is parsed as a call.
            answer: The format that the content must have.
            must_call: The request demands a tool call, which must then follow the syntax exactly.
            constrains: The parser also states what may come next, which `take_expectations` returns.
        """
        self._syntax = syntax
        self._tools = tools or {}
        self._answer = answer
        # A strict call is held to the exact syntax. A generic syntax is one that only our prompt has taught the model.
        self._is_strict = must_call or syntax.is_generic
        self._triggers = find_triggers(syntax.calls, syntax.thinking[1]) if tools else []
        if must_call:
            self._triggers[0] = self._triggers[0]._replace(is_certain=True)

        self._cursor = Cursor()
        self._new_parts: list[Part] = []
        self._expect = self._add_expectation if constrains else None
        self._expectation = Expectation()
        self._new_expectations: list[Expectation] = []

        self.is_reasoning = False
        self._has_content = start == "content"
        self._is_whole = True
        # White space next to a marker or a call is dropped. So trailing space waits here until more text follows it.
        self._trailing_space = ""
        # After a prompt that ends like "Assistant:", the model writes a space that the template adds again in the next
        # turn. With two spaces there, the answer could not come from the prefix cache.
        template_adds_space = start == "open" and not answer and syntax.around_content[0].isspace()
        self._follows_marker = start == "reasoning" or template_adds_space

        self._parsing = self._parse_harmony(start) if syntax.has_headers else self._parse_reply(start)
        # Run up to the first pause, so that the first expectation is known before any token is sampled.
        next(self._parsing)

    @property
    def text(self) -> str:
        """All text that has been pushed."""
        return self._cursor.text

    @property
    def held_space(self) -> str:
        """The white space at the end of the content, which is held back because a marker may follow."""
        return "" if self.is_reasoning or self._follows_marker else self._trailing_space

    def push(self, text: str) -> list[Part]:
        """Add text, and return the parts that have become certain."""
        self._cursor.text += text
        next(self._parsing, None)
        parts = self._new_parts
        self._new_parts = []
        return parts

    def finish(self, is_whole: bool = True) -> list[Part]:
        """End the reply, and return its last parts. `is_whole` is False if it was cut short, as by `max_tokens`."""
        self._cursor.ended = True
        self._is_whole = is_whole
        return self.push("")

    def take_expectations(self) -> list[Expectation]:
        """Return the expectations that have come up since the last call, in order."""
        expectations = self._new_expectations
        self._new_expectations = []
        return expectations

    # These parse an ordinary reply.

    def _parse_reply(self, start: ReplyStart) -> Parsing[None]:
        if start == "reasoning":
            yield from self._parse_reasoning()
        self._expect_content(may_open_reasoning=start == "open")
        yield from self._parse_before_content()
        yield from self._parse_content()

    def _parse_before_content(self) -> Parsing[None]:
        """Parse reasoning, calls and stray markers up to the first text. After that, <think> is only text."""
        open_reasoning, close_reasoning = self._syntax.thinking
        open_content, _ = self._syntax.around_content
        # A grammar that allows the markers of reasoning itself covers the whole reply. Any other pauses for them.
        grammar_skips_reasoning = self._answer is not None and self._answer.may_reason
        while (yield from self._cursor.peek()) and not self._has_content:
            if (yield from self._accept_marker(open_reasoning)):
                if grammar_skips_reasoning:
                    self._expect_one_of()
                yield from self._parse_reasoning()
            elif (yield from self._try_calls(self._triggers)):
                continue
            elif not (yield from self._accept_marker(close_reasoning, open_content)):
                return
            if grammar_skips_reasoning:
                self._expect_content()

    def _parse_content(self) -> Parsing[None]:
        """Parse the rest of the reply: text, with any calls in it."""
        _, close_content = self._syntax.around_content
        if self._answer and self._answer.schema:
            # The answer is JSON by now, and whatever looks like a marker is inside one of its strings.
            self._triggers = []
            close_content = ""
        patterns = [trigger.pattern for trigger in self._triggers]
        if not is_blank(close_content):
            patterns.append(close_content)

        while (yield from self._stream_text_until("content", patterns)):
            # A call with no marker at all must start a line.
            starts_line = self._follows_marker or "\n" in self._trailing_space
            triggers = [trigger for trigger in self._triggers if starts_line or not is_blank(trigger.pattern)]
            if (yield from self._try_calls(triggers)):
                continue
            if not (yield from self._accept_marker(close_content)):
                self._emit_text("content", self._cursor.read_character())
        if self._trailing_space:
            self._new_parts.append(Part("content", self._trailing_space))

    def _parse_reasoning(self) -> Parsing[None]:
        """Parse the reasoning, after its opening marker and through its closing one."""
        _, closing = self._syntax.thinking
        triggers = [trigger for trigger in self._triggers if not is_blank(trigger.pattern)]
        patterns = [closing, *(trigger.pattern for trigger in triggers)]
        self.is_reasoning = True
        while (yield from self._stream_text_until("reasoning", patterns)):
            if (yield from self._accept_marker(closing)):
                self.is_reasoning = False
                return
            if not (yield from self._try_calls_in_reasoning(triggers, closing)):
                self._emit_text("reasoning", self._cursor.read_character())
        self._trailing_space = ""

    def _try_calls_in_reasoning(self, triggers: Sequence[Trigger], closing: str) -> Parsing[bool]:
        """Parse calls inside the reasoning, and return whether there were any.

        If the reasoning is closed later, the model only thought about the calls. If the reply ends first, it forgot the
        closing marker and meant them. So nothing more is emitted until one of the two happens.
        """
        cursor = self._cursor
        start = cursor.position
        parts: list[Part] = []
        if not (yield from self._try_calls(triggers, deferred=parts)):
            return False
        end_of_reasoning = yield from self._search(closing)
        if end_of_reasoning is None and self._is_whole:
            last_call = max(index for index, part in enumerate(parts) if part.kind == "call")
            for part in parts[: last_call + 1]:
                self._emit_call_part(part)
        else:
            cursor.position = len(self.text) if end_of_reasoning is None else end_of_reasoning
            self._emit_text("reasoning", self.text[start : cursor.position])
        return True

    def _try_calls(self, triggers: Sequence[Trigger], deferred: list[Part] | None = None) -> Parsing[bool]:
        """Parse the calls at the cursor, and return whether anything was consumed.

        Text that turns out to be no call stays text, so nothing is lost. With `deferred`, the parts go into that list
        and are not emitted, and decoding is not constrained.
        """
        cursor = self._cursor
        start = cursor.position
        expectation_before = self._expectation
        emit = self._emit_call_part if deferred is None else deferred.append
        expect = self._expect if deferred is None else None
        for trigger in triggers:
            parser = CallParser(cursor, self._syntax.calls, self._tools, emit, expect, self._is_strict)
            try:
                yield from parser.parse(trigger)
                return True
            except ParseError:
                if parser.open_call_name and deferred is None:
                    # The call's start has been emitted, so it is too late to try another trigger.
                    self._emit_broken_call(parser)
                    return True
                if parser.n_complete_calls:
                    cursor.position = parser.unparsed_start
                    self._expect_one_of()
                    return True
                if self._expect and self._expectation is not expectation_before:
                    self._expect(expectation_before)
                cursor.position = start
        return False

    # These parse a reply in gpt-oss's Harmony format.

    def _parse_harmony(self, start: ReplyStart) -> Parsing[None]:
        """Parse a series of messages, each of the form HEADER <|message|> TEXT <|end|>."""
        cursor = self._cursor
        if start != "open":
            # The prompt ends with the first header.
            yield from self._parse_harmony_message("analysis" if start == "reasoning" else "final")
        while True:
            header_start = cursor.position
            if self._is_strict and header_start == 0:
                calls = self._syntax.calls
                self._expect_one_of(Grammar.of_prefix(call_start_regex(calls, self._tools, calls.opening)))
            header_end = yield from self._search(_HARMONY_HEADER_END)
            if header_end is None:
                return
            cursor.position = header_end + len(_HARMONY_HEADER_END)
            self._follows_marker = True
            yield from self._parse_harmony_message(self.text[header_start:header_end])

    def _parse_harmony_message(self, header: str) -> Parsing[None]:
        """Parse one message. A header with a recipient makes it a call, and the channel "analysis" reasoning."""
        self._trailing_space = ""
        kind: _TextKind = "content"
        recipient = re.search(r"to=(?:functions\.)?([\w.:-]+)", header)
        if recipient:
            calls = self._syntax.calls
            parser = CallParser(self._cursor, calls, self._tools, self._emit_call_part, self._expect, self._is_strict)
            try:
                yield from parser.parse_arguments(recipient[1])
            except ParseError:
                self._emit_broken_call(parser)
        elif "analysis" in header:
            kind = "reasoning"
        elif "final" in header or not self._tools:
            self._expect_content()

        self.is_reasoning = kind == "reasoning"
        while (yield from self._stream_text_until(kind, [_HARMONY_MESSAGE_END])):
            if (yield from self._accept_marker(_HARMONY_MESSAGE_END)):
                break
            self._emit_text(kind, self._cursor.read_character())
        self.is_reasoning = False

    # These read text and markers.

    def _stream_text_until(self, kind: _TextKind, patterns: Sequence[str]) -> Parsing[bool]:
        """Emit text up to a character with which one of `patterns` may start. Return False if the reply ends first."""
        # A blank pattern is the trigger of a call that is bare JSON.
        first_characters = "".join("{[" if is_blank(pattern) else lexemes(pattern)[0][0] for pattern in patterns)
        stop = re.compile(f"[{re.escape(first_characters)}]" if first_characters else "(?!)")
        while text := (yield from self._cursor.read_until(stop)):
            self._emit_text(kind, text)
        return not self._cursor.at_end

    def _accept_marker(self, *patterns: str) -> Parsing[bool]:
        """Consume the first of these patterns that comes next, and drop the white space around it."""
        cursor = self._cursor
        for pattern in patterns:
            if is_blank(pattern):
                continue
            end = yield from cursor.end_of_pattern(pattern, cursor.position)
            if end is None:
                continue
            if lexemes(pattern)[-1].isalnum() and (yield from cursor.text_at(end)).isalnum():
                continue  # The pattern ends in a word, and the text has a longer one.
            cursor.position = end
            self._trailing_space = ""
            self._follows_marker = True
            return True
        return False

    def _search(self, pattern: str) -> Parsing[int | None]:
        """Return the index of the pattern's next occurrence, or None if the reply ends first. Nothing is consumed."""
        cursor = self._cursor
        index = cursor.position
        while character := (yield from cursor.text_at(index)):
            if not character.isspace() and (yield from cursor.has_pattern(pattern, index)):
                return index
            index += 1
        return None

    # These emit parts.

    def _emit_text(self, kind: _TextKind, text: str) -> None:
        """Emit text, but drop the white space after a marker, and hold back the white space at its end."""
        text = self._trailing_space + text
        if self._follows_marker:
            text = text.lstrip()
        visible = text.rstrip()
        self._trailing_space = text[len(visible) :]
        if visible:
            self._follows_marker = False
            if kind == "content":
                self._has_content = True
            self._new_parts.append(Part(kind, visible))

    def _emit_call_part(self, part: Part) -> None:
        self._trailing_space = ""
        self._follows_marker = True
        self._new_parts.append(part)

    def _emit_broken_call(self, parser: CallParser) -> None:
        """Emit the raw text of a call that has begun and cannot be completed, as content with the tool's name."""
        text = self.text[parser.unparsed_start : self._cursor.position]
        self._new_parts.append(Part("content", text, parser.open_call_name))
        self._has_content = True
        self._follows_marker = False
        self._expect_one_of()

    # These tell constrained decoding what may come next.

    def _add_expectation(self, expectation: Expectation) -> None:
        self._expectation = expectation
        self._new_expectations.append(expectation)

    def _expect_one_of(self, *grammars: Grammar) -> None:
        """Expect text that matches one of the grammars. With no grammar, lift the constraint."""
        if self._expect:
            self._expect(Expectation(self._cursor.position, grammars))

    def _expect_content(self, may_open_reasoning: bool = False) -> None:
        """If the answer has a format, expect content in that format, or a tool call."""
        answer = self._answer
        syntax = self._syntax
        if not answer or not self._expect:
            return
        grammars = [answer.grammar]
        # The model may take one of these other ways only with a token to which it gives over 50%.
        alternatives = []
        if self._tools and not syntax.has_headers:
            opening = syntax.calls.opening
            grammars.append(Grammar.of_prefix(call_start_regex(syntax.calls, self._tools, opening.lstrip())))
            alternatives.append(Grammar.of_prefix(call_start_regex(syntax.calls, self._tools, opening)))
        if answer.may_reason and not syntax.has_headers:
            markers = [syntax.thinking[0] if may_open_reasoning else "", syntax.around_content[0]]
            alternatives += [Grammar.of_prefix(to_regex(marker.strip())) for marker in markers if not is_blank(marker)]
        allows_leading_space = self._follows_marker

        def with_leading_space(options: Sequence[Grammar]) -> list[Grammar]:
            return [grammar.after_space() if allows_leading_space else grammar for grammar in options]

        def permissive() -> list[Grammar]:
            return with_leading_space([*answer.permissive(), *alternatives])

        self._expect(Expectation(self._cursor.position, with_leading_space(grammars), permissive))
