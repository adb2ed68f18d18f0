"""Reading tool calls, in a template's syntax or in one that is near it."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from syclama.chat.arguments import BracketedArguments, TaggedArguments
from syclama.chat.cursor import Cursor, Malformed, Waiting
from syclama.chat.expectation import Expect, Expectation
from syclama.chat.patterns import NAME, SPACE, atoms, cut, is_mark, regex, tails
from syclama.chat.syntax import Bracketed, Calls
from syclama.chat.tools import Tool, arguments_grammar
from syclama.chat.values import Values
from syclama.grammar.lark import Grammar, either, escaped
from syclama.grammar.schema import Schema

_NAME = re.compile(r"[\w.:-]*")
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name", "tool", "function"), ("arguments", "parameters", "args", "input")


class Part(NamedTuple):
    """A call first comes as "begin" and pieces of "arguments". It comes again as one "call" when it is complete, and
    as "content" with its name if it breaks off."""

    kind: Literal["content", "reasoning", "call", "begin", "arguments"]
    text: str  # a call's arguments, as JSON
    name: str = ""


class Trigger(NamedTuple):
    pattern: str
    is_marked: bool  # it is the syntax's own, and could be nothing else. Any other must name a known tool


def triggers_of(calls: Calls, thinking_end: str) -> list[Trigger]:
    """What a call may start with, the longest first."""
    opening, between, _ = calls.around_objects or (calls.opening, calls.between, "")
    others = [*tails(opening), *([between, *tails(between)] if between and atoms(between) else [])]
    if calls.around_objects or atoms(opening) == atoms(thinking_end):
        others.append("")
    marked = any(map(is_mark, atoms(opening))) and atoms(opening) != atoms(thinking_end)
    unique = {atoms(pattern): pattern for pattern in others if atoms(pattern) != atoms(opening)}
    return [Trigger(opening, marked), *(Trigger(unique[key], False) for key in sorted(unique, key=len, reverse=True))]


def start_of_call(calls: Calls, tools: Mapping[str, Tool], pattern: str) -> str:
    """An expression for `pattern`, a tool's name, and all before its arguments."""
    return f"({'|'.join(regex(pattern + NAME + calls.head.rstrip(), name) for name in tools)})"


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        calls: Calls,
        tools: Mapping[str, Tool],
        emit: Callable[[Part], object],
        expect: Expect | None,
        is_strict: bool,
    ) -> None:
        """If it `is_strict`, all of a call is expected as the syntax has it, and otherwise its name and arguments."""
        self._cursor, self._calls, self._tools, self._emit, self._expect = cursor, calls, tools, emit, expect
        self._is_strict, self._pieces, self.unfinished = is_strict, list[str](), ""  # the name of one that has begun
        self.n_calls, self.start = 0, cursor.at  # of the text that is in no complete call

    def read(self, trigger: Trigger) -> Waiting[None]:
        """All calls that come in a row."""
        cursor, calls = self._cursor, self._calls
        _, between, closing = calls.around_objects or ("", calls.between, calls.closing)
        yield from cursor.need(trigger.pattern)
        if calls.around_objects and self._is_strict and trigger.is_marked:
            inner = cut(calls.opening, len(atoms(trigger.pattern)))[1]
            self._expect_prefix(SPACE + start_of_call(calls, self._tools, inner.lstrip()))
        while True:
            yield from self._object(trigger) if calls.around_objects else self._plain(trigger.is_marked)
            self.start = cursor.at
            if calls.around_objects:
                yield from cursor.take(",")
                if (yield from cursor.peek()) == "{":
                    continue
                yield from cursor.take("]")
            if between is None or not atoms(between) or not (yield from cursor.take(between)):
                break
        yield from cursor.take_most(closing)

    def _write(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._emit(Part("arguments", text, self.unfinished))

    def _expect_one_of(self, *grammars: Grammar) -> None:
        """With no grammar, any text may follow."""
        if self._expect:
            self._expect(Expectation(self._cursor.at, grammars))

    def _expect_prefix(self, expression: str) -> None:
        self._expect_one_of(Grammar.of_prefix(expression))

    def _begin(self, name: str) -> Tool:
        self.unfinished, self._pieces = name, []
        self._emit(Part("begin", "", name))
        return self._tools.get(name) or Tool(Schema({}))

    def _complete(self, is_canonical: bool) -> None:
        """If the call `is_canonical`, it is written just as the syntax has it, and so what follows is known."""
        self._emit(Part("call", "".join(self._pieces), self.unfinished))
        self.unfinished = ""
        self.n_calls += 1
        # If the rest of its object is malformed, the call must not be read a second time.
        self.start = self._cursor.at
        calls = self._calls
        following = []
        if self._is_strict and is_canonical:
            following.append(Grammar(f"/{SPACE}{regex(calls.closing.strip())}/"))
            if calls.between:
                following.append(Grammar.of_prefix(SPACE + start_of_call(calls, self._tools, calls.between)))
        self._expect_one_of(*following)

    def arguments(self, name: str, is_marked: bool = True, is_canonical: bool = True) -> Waiting[None]:
        form = self._calls.arguments
        tool = self._begin(name)

        def grammars(is_permissive: bool = True) -> list[Grammar]:
            grammar = arguments_grammar(tool.schema, form, is_permissive)
            return [grammar] if grammar else []

        if self._expect:
            self._expect(Expectation(self._cursor.at, grammars(is_permissive=False), grammars))
        if isinstance(form, Bracketed):
            yield from BracketedArguments(self._cursor, tool, self._write, self._expect).read(form)
        else:
            yield from TaggedArguments(self._cursor, tool, self._write, self._expect).read(form, self._calls, is_marked)
        self._complete(is_marked and is_canonical)

    def _expect_name(self) -> None:
        """Expect a tool's name, and the mark that tells that it has ended."""
        head, form = self._calls.head, self._calls.arguments
        if self._is_strict and atoms(head):
            return self._expect_prefix(start_of_call(self._calls, self._tools, ""))
        following = [head] if atoms(head) else [form.opening] if isinstance(form, Bracketed) else [form.first, form.end]
        marks = either(regex(cut(pattern, 1)[0]) for pattern in following)
        self._expect_prefix(f"{SPACE}{either(map(escaped, self._tools))}{marks}")

    def _expect_before_arguments(self, name: str, may_close: bool) -> None:
        """After a field of a call's object, a tool that needs arguments must still get them."""
        if may_close or name not in self._tools or not self._tools[name].needs_arguments:
            return self._expect_one_of()
        key = either(_ARGUMENT_KEYS)
        usual = Grammar.of_prefix(f'{SPACE},{SPACE}"{key}"{SPACE}:')
        other_field = Grammar.of_prefix(f"""{SPACE},{SPACE}["']?[A-Za-z_]+["']?{SPACE}:""")
        if self._expect:
            self._expect(Expectation(self._cursor.at, [usual], lambda: [other_field]))

    def _plain(self, is_marked: bool) -> Waiting[None]:
        cursor, head = self._cursor, self._calls.head
        if is_marked:
            self._expect_name()
        start = yield from cursor.past_space(cursor.at)
        for name in sorted(self._tools, key=len, reverse=True):
            if not (yield from cursor.has(name, start)):
                continue
            after = yield from cursor.ahead(end := start + len(name))
            if re.match(r"[\w.-]", after):
                continue
            if (past_head := (yield from cursor.past(head, end, name))) is not None:
                cursor.at = past_head
                return (yield from self.arguments(name, is_marked))
        if not is_marked or not (name := (yield from cursor.take_run(_NAME))):
            raise Malformed
        yield from cursor.need(head, name)
        yield from self.arguments(name)

    def _object(self, trigger: Trigger) -> Waiting[None]:
        """Its fields may come in any order, and with others."""
        cursor, values, name, early, is_done = self._cursor, Values(self._cursor), "", None, False
        yield from cursor.take("[")
        yield from cursor.need("{")
        is_marked, is_json = trigger.is_marked, (yield from cursor.peek()) == '"'
        while not (yield from cursor.take("}")) and not (is_done and not (yield from cursor.peek())):
            key = yield from values.key(":")
            if key in _ARGUMENT_KEYS and name and not is_done:
                yield from self.arguments(name, is_marked, is_canonical=is_json)
                is_done = True
            elif key == "function" and not name and (yield from cursor.peek()) == "{":
                yield from self._object(trigger)
                is_done = True
            elif key in _NAME_KEYS and not name:
                if is_marked and is_json and not self._is_strict:
                    names = "|".join(escaped(json.dumps(each)) for each in self._tools)
                    self._expect_prefix(f"{SPACE}({names})")
                name = yield from values.whole()
                if not isinstance(name, str) or not (
                    name in self._tools or (is_marked and name and _NAME.fullmatch(name))
                ):
                    raise Malformed
            elif atoms(trigger.pattern) or name or is_done or key in (*_ARGUMENT_KEYS, "type", "id"):
                value = yield from values.whole()
                early = value if key in _ARGUMENT_KEYS else early
            else:
                raise Malformed
            if name and not is_done and is_marked and not self._is_strict:
                self._expect_before_arguments(name, may_close=early is not None)
            yield from cursor.take(",")
        if not is_done:
            if not name or not isinstance(early, dict if not is_marked else dict | None):
                raise Malformed
            self._begin(name)
            self._write(json.dumps(early or {}, ensure_ascii=False))
            self._complete(is_canonical=False)
