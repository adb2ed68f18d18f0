"""Learning a model's syntax from what its template renders for made-up messages."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from syclama.chat.patterns import NAME, NUMBER, WORD, atoms, cut, ends_with, is_mark, n_shared
from syclama.chat.reply import ReplyParser
from syclama.chat.syntax import GENERIC_CALLS, HARMONY, Bracketed, Calls, ReplySyntax, Tagged
from syclama.chat.tools import Tool
from syclama.grammar.schema import Schema

Message = dict[str, Any]
Render = Callable[[Sequence[Message], list[Any] | None, bool], str]  # messages, tools, and whether to begin an answer

_ASKED, _SAID, _THOUGHT = "zzasked", "zzsaid", "zzthought"
NAMES, IDS, _KEYS, _TEXTS = ("zzfirst", "zzsecond"), ("zzid11111", "zzid22222"), ("zzka", "zzkb"), ("zzva", "zzvb")
_NUMBERS = 700123, 700456
_TYPES = {"zzka": "string", "zzkb": "string", "zzkc": "array", "zzkd": "boolean", "zzke": "object"}
_CONTENTS: dict[str, Any] = {
    "array": {"items": {"type": "string"}},
    "object": {"additionalProperties": {"type": "number"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "it"} | _CONTENTS.get(kind, {}) for key, kind in _TYPES.items()},
    "required": [],
}
DESCRIPTION = "zzdescribed"
TOOLS = [
    {"type": "function", "function": {"name": n, "description": DESCRIPTION, "parameters": _SCHEMA}} for n in NAMES
]
_TRIAL = {"zzka": 'say "é",\n twice', "zzkb": "12", "zzkc": ["a", "b"], "zzkd": True, "zzke": {"n": 1.5}}
# For templates that leave reasoning out of what they render, but show its marks somewhere.
_THINKING = r"<([\w:]*think[\w:]*)>", r"\[(THINK)\]"
_PAIRS = ("<|channel>thought", "<channel|>"), ("<|START_THINKING|>", "<|END_THINKING|>")
_LONGEST_END = 24  # atoms. Some templates go on with a whole further prompt


class Unlearned(Exception):
    """The template does not render calls in a way that we can read back."""


def calling(*arguments: Any, **more: Any) -> Message:
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": given}}
        for id, name, given in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def _pieces(text: str, *sought: object) -> list[str]:
    """What lies before, between and after them."""
    pieces = []
    for each in map(str, sought):
        before, found, text = text.partition(each)
        if not found:
            raise Unlearned
        pieces.append(before)
    return [*pieces, text]


def _general(text: str) -> str:
    """With slots for what differs from call to call."""
    for known, slot in (*((name, NAME) for name in NAMES), *((id, WORD) for id in IDS)):
        text = text.replace(known, slot)
    return re.sub(r"(?<![\w<])[0-9](?![\w>])", NUMBER, text)


class Learner:
    def __init__(self, render: Render, source: str, ends: Collection[str]) -> None:
        """Generation stops at each text of `ends`."""
        self._render, self._source, self._ends = render, source, ends
        self._prompt = self._turn(None)
        self._before_content, self._after_content = _pieces(self._turn({"role": "assistant", "content": _SAID}), _SAID)

    def _turn(self, message: Message | None, *later: Message) -> str:
        """All that follows the user's words."""
        messages = [{"role": "user", "content": _ASKED}, *([message] if message else []), *later]
        try:
            return self._render(messages, TOOLS, message is None).partition(_ASKED)[2]
        except Exception:  # a template is a program, and may fail in any way
            raise Unlearned from None

    def _to_end(self, text: str) -> str:
        """As far as a model would write it."""
        text = text[: min((text.index(end) for end in self._ends if end in text), default=None)]
        return cut(text, _LONGEST_END)[0]

    def _reply(self, turn: str) -> str:
        """Without the header, and without the empty reasoning that a turn with content has too."""
        if turn.startswith(self._prompt) and not self._before_content.startswith(self._prompt):
            return turn.removeprefix(self._prompt)
        shared = atoms(turn)[: n_shared(turn, self._before_content)]
        marked = max((n for n, atom in enumerate(shared, 1) if is_mark(atom)), default=0)
        return self._after(turn, max(marked, n_shared(cut(turn, len(shared))[0], self._prompt)))

    def _after(self, turn: str, n_atoms: int) -> str:
        """Its first atoms, and the white space that the prompt has after them."""
        rest = cut(self._prompt, n_atoms)[1]
        return cut(turn, n_atoms)[1].removeprefix(rest[: len(rest) - len(rest.lstrip())])

    def marks(self) -> ReplySyntax:
        """Those of reasoning and content."""
        if all(mark in self._before_content for mark in ("<|channel|>", "<|message|>")):
            return HARMONY
        before = self._after(self._before_content, n_shared(self._before_content, self._prompt))
        thinking = self._known_thinking() or self._learned_thinking(before) or ReplySyntax.thinking
        if n_atoms := len(atoms(thinking[1])):
            ends = (n for n in range(len(atoms(before)) + 1) if atoms(before)[:n][-n_atoms:] == atoms(thinking[1]))
            before = cut(before, max(ends, default=0))[1]
        return ReplySyntax(GENERIC_CALLS, thinking, (before, self._to_end(self._after_content)), is_generic=True)

    def _known_thinking(self) -> tuple[str, str] | None:
        for found in (match for expression in _THINKING for match in re.finditer(expression, self._source)):
            if (closing := f"{found[0][0]}/{found[0][1:]}") in self._source:
                return found[0], closing
        return next((pair for pair in _PAIRS if pair[1] in self._source), None)

    def _learned_thinking(self, before_content: str) -> tuple[str, str] | None:
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        with suppress(Unlearned):
            before, between, _ = _pieces(self._turn({"role": "assistant", "content": _SAID} | thought), _THOUGHT, _SAID)
            n_header = min(
                n_shared(before, self._before_content), n_shared(before, self._prompt), len(atoms(before)) - 1
            )
            n_closing = len(atoms(between)) - len(atoms(before_content)) * ends_with(between, before_content)
            if atoms(between):
                return self._after(before, n_header), cut(between, n_closing or len(atoms(between)))[0]
        return None

    def syntax(self) -> ReplySyntax:
        syntax = self.marks()
        if not syntax.has_headers:
            syntax = replace(syntax, calls=self._calls(), is_generic=False)
        self._try_out(syntax)
        return syntax

    def _two(self, arguments: Any) -> str:
        """One call, if the template takes no more."""
        with suppress(Unlearned):
            if NAMES[1] in (text := self._reply(self._turn(calling(arguments, arguments)))).partition(NAMES[0])[2]:
                return text
        return self._reply(self._turn(calling(arguments)))

    def _calls(self) -> Calls:
        strings = self._two(dict(zip(_KEYS, _TEXTS, strict=True)))
        opening, head, assign, onward, _, rest = _pieces(strings, NAMES[0], _KEYS[0], _TEXTS[0], _KEYS[1], _TEXTS[1])
        numbers = self._two(dict(zip(_KEYS, _NUMBERS, strict=True)))
        _, plain_assign, plain_onward, _ = _pieces(numbers, _KEYS[0], _NUMBERS[0], _KEYS[1])
        between, closing = (
            (rest.partition(NAMES[1])[0], rest.rpartition(_TEXTS[1])[2]) if NAMES[1] in rest else (None, rest)
        )
        if atoms(plain_onward)[:1] == (",",):
            quote, has_quotes = assign.removeprefix(plain_assign), head.endswith('"')
            head = head.removesuffix('"').rstrip()
            form = Bracketed(
                head[-1:],
                plain_assign.strip('" '),
                {"{": "}", "(": ")"}.get(head[-1:], ""),
                has_quotes,
                quote * is_mark(quote),
            )
            if not form.closing or form.assign not in (":", "="):
                raise Unlearned
            between, closing = between and between.partition(form.closing)[2], closing.partition(form.closing)[2]
            calls = Calls(
                _general(opening), _general(head[:-1]), form, between and _general(between), self._to_end(closing)
            )
            return replace(calls, around_objects=_around_objects(calls))
        n_close = n_shared(onward, closing)
        close, onward = cut(onward, n_close)
        between, closing = between and cut(between, n_close)[1], self._to_end(cut(closing, n_close)[1])
        head, first = cut(head, len(atoms(head)) - n_shared(head, onward, from_end=True))
        end = cut(closing, n_shared(closing, between or closing))[0]
        if not atoms(close) or not atoms(end) or len(atoms(assign)) != len(atoms(plain_assign)):
            raise Unlearned
        padding, differs = (assign[len(assign.rstrip()) :], close[: -len(close.lstrip())]), assign != plain_assign
        general = assign
        for ours, theirs in zip(atoms(assign), atoms(plain_assign), strict=True):
            general = general if ours == theirs else WORD.join(general.rsplit(ours, 1))
        tagged = Tagged(first, general, close, onward, end, padding, assign * differs, "<![CDATA[" in self._source)
        return Calls(_general(opening), _general(head), tagged, between and _general(between), closing)

    def _try_out(self, syntax: ReplySyntax) -> None:
        """A syntax counts only if it reads back what the template writes."""
        for arguments in (_TRIAL, {}):
            parser = ReplyParser(syntax, tools=dict.fromkeys(NAMES, Tool(Schema(_SCHEMA))))
            text = self._two(arguments)
            text = self._turn(calling(arguments))[len(self._prompt) :] if syntax.has_headers else text
            calls = [(p.name, json.loads(p.text)) for p in (*parser.push(text), *parser.finish()) if p.kind == "call"]
            if calls != [(name, arguments) for name in NAMES if name in text]:
                raise Unlearned


def _around_objects(calls: Calls) -> tuple[str, str | None, str] | None:
    inner = r'\[?\s*\{[^{}]*"(?:name|tool_name|tool)"\s*:\s*"$'
    if not re.search(inner, calls.opening) or not re.search(r'"(arguments|parameters|args|input)"\s*:\s*$', calls.head):
        return None
    between = calls.between and re.sub(inner, "", calls.between.partition("}")[2]).strip(", \n")
    return re.sub(inner, "", calls.opening), between, calls.closing.partition("}")[2].lstrip().removeprefix("]")
