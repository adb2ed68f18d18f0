"""Infers how a model writes its reasoning and its tool calls, from what its chat template renders.

A template renders past assistant messages the way the model writes new ones. So we render messages with made-up values
(see `probes.py`), and cut the result at those values. In

    <tool_call>{"name": "zzfirst", "arguments": {"zzka": "zzva", "zzkb": "zzvb"}}</tool_call>

the text before "zzfirst" opens a call, the text between "zzka" and "zzva" assigns a value, and so on. Texts are
compared by lexemes, which are markers such as <tool_call>, words and single signs, so white space does not matter.

If a template has no syntax for calls, the prompt teaches the model a "generic" one. Harmony, the format of gpt-oss, is
recognized and not inferred. It is the only syntax that `has_headers`.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from syclama.chat import probes
from syclama.chat.message import Message, text_message
from syclama.chat.patterns import (
    NAME,
    NUMBER,
    WORD,
    common_prefix_length,
    common_suffix_length,
    ends_with,
    is_blank,
    is_marker,
    lexemes,
    split_after,
)
from syclama.chat.reply import ReplyParser
from syclama.chat.syntax import (
    GENERIC_CALLS,
    HARMONY,
    BracketedSyntax,
    CallSyntax,
    ObjectDelimiters,
    ReplySyntax,
    TaggedSyntax,
)
from syclama.chat.tools import Tool
from syclama.grammar.schema import Schema

# This takes the messages, the tools, and `add_generation_prompt`.
Render = Callable[[Sequence[Message], list[Any] | None, bool], str]

# Some templates never render reasoning, but have its markers somewhere in their source.
_OPENING_THINKING_MARKERS = (r"<([\w:]*think[\w:]*)>", r"\[(THINK)\]")
_OTHER_THINKING_MARKERS = (("<|channel>thought", "<channel|>"), ("<|START_THINKING|>", "<|END_THINKING|>"))
# After a message, some templates go on with a whole further prompt. This limits what counts as its ending.
_MAX_ENDING_LEXEMES = 24


class AnalysisError(Exception):
    """The template fails on a probe, or renders it in a way that our parser cannot read back."""


class _CallPieces(NamedTuple):
    """The template's text around the made-up values, in calls that have two string arguments each."""

    opening: str  # This comes before the tool's name.
    head: str  # This is between the name and the first key.
    assign: str  # This is between a key and its value.
    separator: str  # This is between a value and the next key.
    between: str | None  # This is between a call's last value and the next call's name.
    closing: str  # This follows the last value of the last call.
    number_assign: str  # These two are `assign` and `separator` when the values are numbers.
    number_separator: str


class TemplateAnalyzer:
    """Probes one template. The constructor and the methods raise `AnalysisError` if they cannot make sense of it."""

    def __init__(self, render: Render, source: str, end_texts: Collection[str]) -> None:
        """`source` is the template's Jinja, and `end_texts` are the texts of the tokens that end generation."""
        self._render = render
        self._source = source
        self._end_texts = end_texts
        self._generation_prompt = self._render_turn(None)
        plain_turn = self._render_turn(text_message("assistant", probes.ANSWER))
        self._before_content, self._after_content = _split_at(plain_turn, probes.ANSWER)

    def infer_syntax(self) -> ReplySyntax:
        """Return the whole syntax, with tool calls, after checking that it parses what the template writes."""
        syntax = self.infer_text_syntax()
        if not syntax.has_headers:
            syntax = replace(syntax, calls=self._infer_calls(), is_generic=False)
        self._check_round_trip(syntax)
        return syntax

    def infer_text_syntax(self) -> ReplySyntax:
        """Return the markers of reasoning and content. Except for Harmony, the calls are the generic ones."""
        if "<|channel|>" in self._before_content and "<|message|>" in self._before_content:
            return HARMONY
        n_header = common_prefix_length(self._before_content, self._generation_prompt)
        before_content = self._drop_header(self._before_content, n_header)
        thinking = self._thinking_in_source() or self._thinking_as_rendered(before_content) or ReplySyntax.thinking
        # A template may put an empty reasoning before the content, which is not a marker of the content.
        before_content = _after_last(before_content, thinking[1])
        after_content = self._up_to_end(self._after_content)
        return ReplySyntax(GENERIC_CALLS, thinking, (before_content, after_content), is_generic=True)

    # These render probes, and trim them to what the model itself would write.

    def _render_turn(self, message: Message | None) -> str:
        """Return all that follows the user's question: the assistant's `message`, or else the generation prompt."""
        messages = [text_message("user", probes.QUESTION)]
        if message:
            messages.append(message)
        try:
            prompt = self._render(messages, probes.TOOLS, message is None)
        except Exception:  # A template is a program, and may fail in any way.
            raise AnalysisError from None
        return prompt.partition(probes.QUESTION)[2]

    def _render_calls(self, arguments: Any) -> str:
        """Return a reply with two calls that have these arguments, or with one if the template takes no more."""
        first_name, second_name = probes.TOOL_NAMES
        with suppress(AnalysisError):
            text = self._reply_in(self._render_turn(probes.call_message(arguments, arguments)))
            if second_name in text.partition(first_name)[2]:
                return text
        return self._reply_in(self._render_turn(probes.call_message(arguments)))

    def _reply_in(self, turn: str) -> str:
        """Drop a turn's header, and the empty reasoning that a turn with plain content has too."""
        prompt = self._generation_prompt
        if turn.startswith(prompt) and not self._before_content.startswith(prompt):
            return turn.removeprefix(prompt)
        # The header is what this turn shares with a plain one, as far as its last marker or the generation prompt.
        shared, _ = split_after(turn, common_prefix_length(turn, self._before_content))
        marker_ends = [count for count, lexeme in enumerate(lexemes(shared), 1) if is_marker(lexeme)]
        return self._drop_header(turn, max([*marker_ends, common_prefix_length(shared, prompt)]))

    def _drop_header(self, turn: str, n_lexemes: int) -> str:
        """Drop a turn's first lexemes, and the white space that the generation prompt has after as many."""
        _, rest_of_prompt = split_after(self._generation_prompt, n_lexemes)
        _, rest_of_turn = split_after(turn, n_lexemes)
        return rest_of_turn.removeprefix(_leading_space(rest_of_prompt))

    def _up_to_end(self, text: str) -> str:
        """Cut a message's ending where generation would stop."""
        stops = [text.index(end_text) for end_text in self._end_texts if end_text in text]
        text = text[: min(stops, default=len(text))]
        return split_after(text, _MAX_ENDING_LEXEMES)[0]

    # These find the markers around the reasoning.

    def _thinking_in_source(self) -> tuple[str, str] | None:
        for expression in _OPENING_THINKING_MARKERS:
            for match in re.finditer(expression, self._source):
                opening = match[0]
                closing = f"{opening[0]}/{opening[1:]}"
                if closing in self._source:
                    return opening, closing
        for opening, closing in _OTHER_THINKING_MARKERS:
            if closing in self._source:
                return opening, closing
        return None

    def _thinking_as_rendered(self, before_content: str) -> tuple[str, str] | None:
        """Render a message with reasoning, under each key that templates use, and return the text around it."""
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), probes.REASONING)
        try:
            turn = self._render_turn(text_message("assistant", probes.ANSWER) | reasoning)
            before, between, _ = _split_at(turn, probes.REASONING, probes.ANSWER)
        except AnalysisError:
            return None
        if is_blank(between):
            return None
        # At least one lexeme before the reasoning is its opening marker, and not the turn's header.
        n_header = min(
            common_prefix_length(before, self._before_content),
            common_prefix_length(before, self._generation_prompt),
            len(lexemes(before)) - 1,
        )
        # The content's own marker is not part of the closing one, unless nothing else closes the reasoning.
        n_closing = len(lexemes(between))
        if ends_with(between, before_content):
            n_closing = n_closing - len(lexemes(before_content)) or n_closing
        return self._drop_header(before, n_header), split_after(between, n_closing)[0]

    # These find the syntax of tool calls.

    def _infer_calls(self) -> CallSyntax:
        pieces = self._cut_calls()
        # In brackets a comma follows a number. Otherwise a closing tag does.
        if lexemes(pieces.number_separator)[:1] == (",",):
            return self._bracketed_calls(pieces)
        return self._tagged_calls(pieces)

    def _cut_calls(self) -> _CallPieces:
        first_name, second_name = probes.TOOL_NAMES
        first_key, second_key = probes.KEYS
        first_value, second_value = probes.STRING_VALUES

        with_strings = self._render_calls({first_key: first_value, second_key: second_value})
        opening, head, assign, separator, _, rest = _split_at(
            with_strings, first_name, first_key, first_value, second_key, second_value
        )
        between = None
        closing = rest
        if second_name in rest:
            between = rest.partition(second_name)[0]
            closing = rest.rpartition(second_value)[2]

        # Numbers show which of the text around a string is its quoting.
        with_numbers = self._render_calls(dict(zip(probes.KEYS, probes.NUMBER_VALUES, strict=True)))
        _, number_assign, number_separator, _ = _split_at(
            with_numbers, first_key, str(probes.NUMBER_VALUES[0]), second_key
        )
        return _CallPieces(opening, head, assign, separator, between, closing, number_assign, number_separator)

    def _bracketed_calls(self, pieces: _CallPieces) -> CallSyntax:
        """Return the syntax of calls whose arguments are like `{"key": "value", ...}` or `(key="value", ...)`."""
        head = pieces.head.removesuffix('"').rstrip()
        bracket = head[-1:]
        quote = pieces.assign.removeprefix(pieces.number_assign)
        arguments = BracketedSyntax(
            opening=bracket,
            assign=pieces.number_assign.strip('" '),
            closing={"{": "}", "(": ")"}.get(bracket, ""),
            quotes_keys=pieces.head.endswith('"'),
            raw_quote=quote if is_marker(quote) else "",
        )
        if not arguments.closing or arguments.assign not in (":", "="):
            raise AnalysisError

        between = pieces.between and _with_slots(pieces.between.partition(arguments.closing)[2])
        closing = self._up_to_end(pieces.closing.partition(arguments.closing)[2])
        calls = CallSyntax(_with_slots(pieces.opening), _with_slots(head[:-1]), arguments, between, closing)
        return replace(calls, around_objects=_find_object_delimiters(calls))

    def _tagged_calls(self, pieces: _CallPieces) -> CallSyntax:
        """Return the syntax of calls whose arguments are like `<parameter=key>value</parameter>`."""
        # The tag that closes a value is what follows both the first value and the last.
        n_after_value = common_prefix_length(pieces.separator, pieces.closing)
        after_value, before_next = split_after(pieces.separator, n_after_value)
        between = pieces.between and split_after(pieces.between, n_after_value)[1]
        closing = self._up_to_end(split_after(pieces.closing, n_after_value)[1])
        # The tag that opens a key is what precedes both keys.
        n_head = len(lexemes(pieces.head)) - common_suffix_length(pieces.head, before_next)
        head, before_first = split_after(pieces.head, n_head)
        # The arguments' end is what follows both the first call and the last.
        end, _ = split_after(closing, common_prefix_length(closing, between or closing))

        string_lexemes = lexemes(pieces.assign)
        number_lexemes = lexemes(pieces.number_assign)
        if is_blank(after_value) or is_blank(end) or len(string_lexemes) != len(number_lexemes):
            raise AnalysisError
        # A word that differs between a string and a number, as in `string="true">`, becomes a slot.
        assign = pieces.assign
        for for_string, for_number in zip(string_lexemes, number_lexemes, strict=True):
            if for_string != for_number:
                assign = WORD.join(assign.rsplit(for_string, 1))

        arguments = TaggedSyntax(
            before_first=before_first,
            assign=assign,
            after_value=after_value,
            before_next=before_next,
            end=end,
            padding=(_trailing_space(pieces.assign), _leading_space(after_value)),
            string_assign=pieces.assign if pieces.assign != pieces.number_assign else "",
            has_cdata="<![CDATA[" in self._source,
        )
        between = between and _with_slots(between)
        return CallSyntax(_with_slots(pieces.opening), _with_slots(head), arguments, between, closing)

    def _check_round_trip(self, syntax: ReplySyntax) -> None:
        """Raise `AnalysisError` unless the parser reads back the calls that the template renders."""
        tools = dict.fromkeys(probes.TOOL_NAMES, Tool(Schema(probes.SCHEMA)))
        for arguments in (probes.HARD_ARGUMENTS, {}):
            if syntax.has_headers:
                text = self._render_turn(probes.call_message(arguments))[len(self._generation_prompt) :]
            else:
                text = self._render_calls(arguments)
            parser = ReplyParser(syntax, tools=tools)
            parts = parser.push(text) + parser.finish()
            parsed = [(part.name, json.loads(part.text)) for part in parts if part.kind == "call"]
            if parsed != [(name, arguments) for name in probes.TOOL_NAMES if name in text]:
                raise AnalysisError


def _split_at(text: str, *values: str) -> list[str]:
    """Return the text before, between and after the values, which must all occur in this order."""
    pieces = []
    for value in values:
        before, found, text = text.partition(value)
        if not found:
            raise AnalysisError
        pieces.append(before)
    return [*pieces, text]


def _with_slots(text: str) -> str:
    """Turn rendered text into a pattern, with slots for the tool's name, the call's id and the call's index."""
    for name in probes.TOOL_NAMES:
        text = text.replace(name, NAME)
    for call_id in probes.CALL_IDS:
        text = text.replace(call_id, WORD)
    # A digit that stands alone is taken for the call's index.
    return re.sub(r"(?<![\w<])[0-9](?![\w>])", NUMBER, text)


def _after_last(text: str, pattern: str) -> str:
    """Return what follows the last occurrence of a pattern, or the whole text if it has none."""
    sought = lexemes(pattern)
    present = lexemes(text)
    if sought:
        for end in range(len(present), len(sought) - 1, -1):
            if present[end - len(sought) : end] == sought:
                return split_after(text, end)[1]
    return text


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _find_object_delimiters(calls: CallSyntax) -> ObjectDelimiters | None:
    """If each call is a JSON object with a name and arguments, return the text outside those objects."""
    object_up_to_name = r'\[?\s*\{[^{}]*"(?:name|tool_name|tool)"\s*:\s*"$'
    arguments_key = r'"(arguments|parameters|args|input)"\s*:\s*$'
    if not re.search(object_up_to_name, calls.opening) or not re.search(arguments_key, calls.head):
        return None
    opening = re.sub(object_up_to_name, "", calls.opening)
    between = calls.between and re.sub(object_up_to_name, "", calls.between.partition("}")[2]).strip(", \n")
    closing = calls.closing.partition("}")[2].lstrip().removeprefix("]")
    return ObjectDelimiters(opening, between, closing)
