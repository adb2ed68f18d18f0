"""Splitting a reply, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from syclama.chat.calls import CallReader, Part, Trigger, start_of_call, triggers_of
from syclama.chat.cursor import Cursor, Malformed, Waiting
from syclama.chat.expectation import AnswerFormat, Expectation
from syclama.chat.patterns import atoms, ends_with, regex
from syclama.chat.syntax import ReplySyntax
from syclama.chat.tools import Tool
from syclama.grammar.lark import Grammar

ReplyStart = Literal["open", "reasoning", "content"]  # where the prompt leaves a reply
_HEADER_END, _MESSAGE_END = "<|message|>", "<|end|>"


def start_after(syntax: ReplySyntax, prompt: str) -> ReplyStart:
    """A template may have opened the reasoning."""
    return (
        "reasoning" if ends_with(prompt, syntax.thinking[0]) and not ends_with(prompt, syntax.thinking[1]) else "open"
    )


class ReplyParser:
    def __init__(
        self,
        syntax: ReplySyntax,
        start: ReplyStart = "open",
        tools: Mapping[str, Tool] | None = None,
        answer: AnswerFormat | None = None,
        must_call: bool = False,
        constrains: bool = False,
    ) -> None:
        """Calls are looked for only if there are `tools`. If it `constrains`, it also says what may come next."""
        self._syntax, self._tools, self._answer = syntax, tools or {}, answer
        self._is_strict = must_call or syntax.is_generic
        self._triggers = triggers_of(syntax.calls, syntax.thinking[1]) if tools else []
        if must_call:
            self._triggers = [self._triggers[0]._replace(is_marked=True), *self._triggers[1:]]
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._expect = self._add_expectation if constrains else None
        self._expectation = Expectation()
        self._new_expectations: list[Expectation] = []
        self.is_reasoning = False
        self._space = ""  # held back, since it is dropped if a marker follows
        self._after_marker, self._spoken, self._is_whole = start == "reasoning", start == "content", True
        self._reading = self._messages(start) if syntax.has_headers else self._reply(start)
        next(self._reading)

    @property
    def text(self) -> str:
        return self._cursor.text

    @property
    def held_space(self) -> str:
        """The white space at the end of the content, which is held back since it is dropped if a marker follows."""
        return "" if self.is_reasoning or self._after_marker else self._space

    def take_expectations(self) -> list[Expectation]:
        """Return those that have come up since the last call, in order."""
        taken = self._new_expectations
        self._new_expectations = []
        return taken

    def push(self, text: str) -> list[Part]:
        self._cursor.text += text
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, is_whole: bool = True) -> list[Part]:
        """Unless it `is_whole`, the reply was cut short."""
        self._cursor.ended, self._is_whole = True, is_whole
        return self.push("")

    def _add_expectation(self, expectation: Expectation) -> None:
        self._expectation = expectation
        self._new_expectations.append(expectation)

    def _expect_one_of(self, *grammars: Grammar) -> None:
        """With no grammar, any text may follow."""
        if self._expect:
            self._expect(Expectation(self._cursor.at, grammars))

    def _emit(self, part: Part) -> None:
        self._space, self._after_marker = "", True
        self._parts.append(part)

    def _say(self, kind: Literal["content", "reasoning"], text: str) -> None:
        text = (self._space + text).lstrip() if self._after_marker else self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._after_marker, self._spoken = False, self._spoken or kind == "content"
            self._parts.append(Part(kind, shown))

    def _marker(self, pattern: str) -> Waiting[bool]:
        cursor = self._cursor
        if not atoms(pattern) or (end := (yield from cursor.past(pattern, cursor.at))) is None:
            return False
        if atoms(pattern)[-1].isalnum() and (yield from cursor.ahead(end)).isalnum():
            return False
        cursor.at, self._space, self._after_marker = end, "", True
        return True

    def _text_before(self, kind: Literal["content", "reasoning"], patterns: Sequence[str]) -> Waiting[bool]:
        """Pass on text, as far as where one of `patterns` might start. Returns whether the reply goes on."""
        firsts = "".join(atoms(pattern)[0][0] if atoms(pattern) else "{[" for pattern in patterns)
        sought, cursor = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)"), self._cursor
        while text := (yield from cursor.up_to(sought)):
            self._say(kind, text)
        return not cursor.is_over

    def _pass_one(self, kind: Literal["content", "reasoning"]) -> None:
        self._cursor.at += 1
        self._say(kind, self._cursor.text[self._cursor.at - 1 : self._cursor.at])

    def _reply(self, start: ReplyStart) -> Waiting[None]:
        cursor, (thinking, thought), (before, after) = self._cursor, self._syntax.thinking, self._syntax.around_content
        if start == "reasoning":
            yield from self._reasoning()
        self._expect_content(is_first=start == "open")
        # A grammar that allows the marks of reasoning itself covers the whole reply.
        is_apart = self._answer is not None and self._answer.may_reason
        while (yield from cursor.peek()) and not self._spoken:
            if (yield from self._marker(thinking)):
                if is_apart:
                    self._expect_one_of()
                yield from self._reasoning()
            elif (yield from self._calls(self._triggers)):
                continue
            elif not (yield from self._marker(thought)) and not (yield from self._marker(before)):
                break
            if is_apart:
                self._expect_content()
        if self._answer and self._answer.schema:
            # The answer is JSON by now, and whatever looks like a mark is inside one of its strings.
            self._triggers, after = [], ""
        patterns = [*(trigger.pattern for trigger in self._triggers), *[after] * bool(atoms(after))]
        while (yield from self._text_before("content", patterns)):
            # A call with no mark at all must start a line.
            starts_line = self._after_marker or "\n" in self._space
            triggers = [t for t in self._triggers if starts_line or atoms(t.pattern)]
            if not (yield from self._calls(triggers)) and not (yield from self._marker(after)):
                self._pass_one("content")
        self._parts += [Part("content", self._space)] * bool(self._space)

    def _expect_content(self, is_first: bool = False) -> None:
        """Expect an answer in its format, or a call. If nothing `is_first` but this, reasoning may come instead."""
        answer = self._answer
        syntax = self._syntax
        if not answer or not self._expect:
            return
        usual = [answer.grammar]
        marks = []
        if self._tools and not syntax.has_headers:
            usual.append(Grammar.of_prefix(start_of_call(syntax.calls, self._tools, syntax.calls.opening.lstrip())))
            marks.append(Grammar.of_prefix(start_of_call(syntax.calls, self._tools, syntax.calls.opening)))
        if answer.may_reason and not syntax.has_headers:
            patterns = [syntax.thinking[0] if is_first else "", syntax.around_content[0]]
            marks += [Grammar.of_prefix(regex(pattern.strip())) for pattern in patterns if atoms(pattern)]
        allows_space = self._after_marker

        def spaced(grammars: Sequence[Grammar]) -> list[Grammar]:
            return [grammar.after_space() if allows_space else grammar for grammar in grammars]

        self._expect(Expectation(self._cursor.at, spaced(usual), lambda: spaced([*answer.permissive(), *marks])))

    def _calls(self, triggers: Sequence[Trigger], held: list[Part] | None = None) -> Waiting[bool]:
        """Read any that start here. One that cannot be read stays text, so that nothing is lost."""
        cursor, start, expected = self._cursor, self._cursor.at, self._expectation
        emit, expect = (self._emit, self._expect) if held is None else (held.append, None)
        for trigger in triggers:
            reader = CallReader(cursor, self._syntax.calls, self._tools, emit, expect, self._is_strict)
            try:
                yield from reader.read(trigger)
                return True
            except Malformed:
                if held is None and reader.unfinished:
                    self._broken_off(reader)
                    return True
                cursor.at = reader.start
                if reader.n_calls:
                    self._expect_one_of()
                    return True
                if self._expect and self._expectation is not expected:
                    self._expect(expected)
                cursor.at = start
        return False

    def _broken_off(self, reader: CallReader) -> None:
        self._parts.append(Part("content", self.text[reader.start : self._cursor.at], reader.unfinished))
        self._spoken, self._after_marker = True, False
        self._expect_one_of()

    def _reasoning(self) -> Waiting[None]:
        """A call in it counts if the reasoning is never closed, so from there on all is held back."""
        cursor, closing = self._cursor, self._syntax.thinking[1]
        triggers = [trigger for trigger in self._triggers if atoms(trigger.pattern)]
        self.is_reasoning = True
        while (yield from self._text_before("reasoning", [closing, *(trigger.pattern for trigger in triggers)])):
            if (yield from self._marker(closing)):
                self.is_reasoning = False
                return
            start, found = cursor.at, list[Part]()
            if not (yield from self._calls(triggers, found)):
                self._pass_one("reasoning")
                continue
            end = yield from self._find(closing)
            if end is None and self._is_whole:
                for part in found[: max(n for n, part in enumerate(found) if part.kind == "call") + 1]:
                    self._emit(part)
            else:
                cursor.at = len(self.text) if end is None else end
                self._say("reasoning", self.text[start : cursor.at])
        self._space = ""

    def _find(self, pattern: str) -> Waiting[int | None]:
        cursor, at = self._cursor, self._cursor.at
        while first := (yield from cursor.ahead(at)):
            if not first.isspace() and (yield from cursor.past(pattern, at)):
                return at
            at += 1
        return None

    def _messages(self, start: ReplyStart) -> Waiting[None]:
        """Each has a header that says whom it is for, and on which channel."""
        cursor, header = self._cursor, "analysis" if start == "reasoning" else "final"
        while True:
            began = cursor.at
            if start == "open":
                if self._is_strict and not began:
                    call = start_of_call(self._syntax.calls, self._tools, self._syntax.calls.opening)
                    self._expect_one_of(Grammar.of_prefix(call))
                if (end := (yield from self._find(_HEADER_END))) is None:
                    return
                header, cursor.at, self._after_marker = self.text[began:end], end + len(_HEADER_END), True
            start, self._space = "open", ""
            if recipient := re.search(r"to=(?:functions\.)?([\w.:-]+)", header):
                reader = CallReader(cursor, self._syntax.calls, self._tools, self._emit, self._expect, self._is_strict)
                try:
                    yield from reader.arguments(recipient[1])
                except Malformed:
                    self._broken_off(reader)
            elif "analysis" not in header and ("final" in header or not self._tools):
                self._expect_content()
            kind: Literal["content", "reasoning"] = "reasoning" if "analysis" in header and not recipient else "content"
            self.is_reasoning = kind == "reasoning"
            while (yield from self._text_before(kind, [_MESSAGE_END])) and not (yield from self._marker(_MESSAGE_END)):
                self._pass_one(kind)
            self.is_reasoning = False
