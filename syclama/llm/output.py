"""Turns a reply's tokens into reasoning, content and tool calls, and applies the stop strings.

It also checks what the client was promised: that the answer, or a strict tool's call, fits its JSON schema, and that a
required call was made. Constrained decoding alone cannot ensure that, since a grammar may allow more than its schema.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from syclama.chat import ChatTemplate, Part, ReplyParser, Tool
from syclama.chat.expectation import AnswerFormat
from syclama.chat.reply import ReplyStart
from syclama.chat.scanner import MarkerScanner
from syclama.grammar.normalize import SchemaError
from syclama.grammar.schema import Schema
from syclama.llm.request import BadRequest
from syclama.tokenizer import TextStream

_VIOLATION = "schema_violation"


@dataclass(frozen=True)
class ReplyRules:
    """How a reply is read, and what it must keep to. With no template, all of it is content."""

    answer: AnswerFormat | None = None  # The content must match this schema or grammar.
    template: ChatTemplate | None = None
    start: ReplyStart = "open"  # The prompt ends at the reply's very start, inside its reasoning or inside its content.
    opening: str = ""  # The reply starts with this text, which is part of the prompt.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    most_calls: int | None = None
    reasoning_budget: int | None = None

    @property
    def marks(self) -> frozenset[str]:
        """The special tokens that the parser must see as text."""
        return self.template.visible_tokens if self.template else frozenset()

    def new_parser(self, constrains: bool = False) -> ReplyParser | None:
        if not self.template:
            return None
        return ReplyParser(self.template.syntax, self.start, self.tools, self.answer, self.must_call, constrains)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON value")


def _finite(text: str) -> float:
    if abs(number := float(text)) == float("inf"):
        raise ValueError(f"{text[:40]} is too large")
    return number


def _check(what: str, text: str, schema: Schema) -> None:
    """Raise an error unless `text` is JSON that fits."""
    try:
        violation = schema.violation(json.loads(text, parse_constant=_refuse_constant, parse_float=_finite))
    except SchemaError as error:
        raise BadRequest(f"{what} cannot be checked against its schema: {error}", code=_VIOLATION) from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{what} ended before it was valid JSON", code=_VIOLATION, detail=str(error)) from None
    if violation:
        message = f"{what} does not fit its schema's {', '.join(violation.keywords)}"
        raise BadRequest(message, code=_VIOLATION, detail=violation.detail)


class OutputProcessor:
    """Follows one reply. It raises an error where the reply breaks a promise that was made of it."""

    def __init__(self, stream: TextStream, stops: Sequence[str], rules: ReplyRules) -> None:
        self._stream = stream
        self._stops = stops
        self._scanner = MarkerScanner()
        self._content: list[str] = []
        self._n_tokens = 0
        self._n_tokens_before_reasoning = 0
        self.echo = ""  # It is sent before the generated text.
        self.stop: str | None = None  # This is the stop string that ended the reply.
        self.n_calls = 0
        self.n_reasoning_tokens = 0
        self._rules = rules
        self._parser = rules.new_parser()
        self._opening = rules.opening

    @property
    def is_done(self) -> bool:
        """Whether a stop string or the last call that is allowed has come."""
        return self.stop is not None or self.n_calls == self._rules.most_calls

    def push(self, token: int) -> list[Part]:
        self._n_tokens += 1
        if self._parser and not self._parser.is_reasoning:
            self._n_tokens_before_reasoning = self._n_tokens
        parts = self._kept(self._parsed(self._stream.push(token)))
        # The parser holds back white space, but a stop string that ends in it must not wait for more text.
        space = self._parser.held_space if self._parser and not self.is_done else ""
        if space and any(stop in self._scanner.held + space for stop in self._stops):
            parts += self._kept([Part("content", space)])
        return self._with_echo(parts)

    def finish(self, is_whole: bool) -> list[Part]:
        """Return what was held back. Unless the reply `is_whole` it was cut short, and then nothing is promised."""
        parts = self._parsed(self._stream.flush())
        if self._parser:
            parts += self._parser.finish(is_whole)
        parts = self._kept(parts)
        if self.stop is None:
            parts += self._content_parts(self._scanner.flush())
        answer = self._rules.answer
        if (is_whole or self.stop is not None) and not self.n_calls:
            if self._rules.must_call:
                raise BadRequest("the answer ended before the call that tool_choice asks for", code=_VIOLATION)
            if answer and answer.schema:
                _check("the answer", "".join(self._content), answer.schema)
        return self._with_echo(parts)

    def _with_echo(self, parts: list[Part]) -> list[Part]:
        echo = self.echo
        self.echo = ""
        return [Part("content", echo), *parts] if echo else parts

    def _parsed(self, text: str) -> list[Part]:
        if not self._parser:
            return [Part("content", text)]
        text = self._opening + text
        self._opening = ""
        return self._parser.push(text)

    def _content_parts(self, text: str) -> list[Part]:
        self._content.append(text)
        return [Part("content", text)] if text else []

    def _kept(self, parts: Sequence[Part]) -> list[Part]:
        """Return the parts up to the reply's end. Stop strings apply to content alone."""
        kept = []
        for part in parts:
            if self.is_done:
                break
            if part.kind == "content" and not part.name:  # Content with a name is the text of a call that broke off.
                text, self.stop = self._scanner.push(part.text, self._stops)
                kept += self._content_parts(text)
                continue
            if part.kind == "reasoning":
                self.n_reasoning_tokens += self._n_tokens - self._n_tokens_before_reasoning
                self._n_tokens_before_reasoning = self._n_tokens
            if part.kind == "call":
                tool = self._rules.tools.get(part.name)
                if tool and tool.is_promised:
                    _check("the call", part.text, tool.schema)
                self.n_calls += 1
            kept += [*self._content_parts(self._scanner.flush()), part]
        return kept
