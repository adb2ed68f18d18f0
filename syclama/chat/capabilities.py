"""Finds out by trial what a chat template can render.

Templates differ widely. Some raise an error on a system message, and others drop it silently. So we render messages
that hold a made-up word, and look for that word in the prompt. `polyfills.py` makes up for what the template lacks.

A syntax `is_generic` if none for tool calls could be inferred from the template. The prompt then teaches one of ours.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Literal

from syclama.chat import probes
from syclama.chat.analysis import AnalysisError, TemplateAnalyzer
from syclama.chat.message import Message, text_message
from syclama.chat.syntax import GENERIC_CALLS, ReplySyntax

_PROBE = "zzsought"
# This much of the text before a tool's result is compared, to tell whether two renderings introduce it alike.
_RESULT_PREFIX_CHARACTERS = 40


class _Quirk(Enum):
    """An unusual form of input that a template may insist on. They are tried in this order."""

    NONE = auto()
    ARGUMENTS_AS_STRING = auto()  # A call's arguments must be JSON text, not an object.
    REASONING_REQUIRED = auto()  # Every assistant's message must have "reasoning_content".
    TOOLS_AS_STRING = auto()  # The tools must be JSON text in the variable `functions`.


class TemplateCapabilities:
    """A template, its reply syntax, and what it supports. Each property is probed when it is first needed."""

    def __init__(self, render: Callable[[dict[str, Any]], str], source: str, end_texts: Sequence[str]) -> None:
        """`render` runs the template on its variables. `end_texts` are the texts of the tokens that end generation."""
        self._render = render
        self._quirk = _Quirk.NONE
        self.syntax = ReplySyntax(GENERIC_CALLS, is_generic=True)
        # Some templates of models that see, such as SmolVLM's first one, take content only as a list of parts.
        self._needs_parts = False
        as_parts = {"role": "user", "content": [{"type": "text", "text": _PROBE}]}
        self._needs_parts = not self._renders(text_message("user", _PROBE)) and self._renders(as_parts)
        # Take the first quirk with which tool calls work. Failing that, take the first with which plain text does.
        has_text_syntax = False
        for quirk in _Quirk:
            with suppress(AnalysisError):
                analyzer = TemplateAnalyzer(partial(self._render_with, quirk), source, end_texts)
                if not has_text_syntax:
                    self.syntax = analyzer.infer_text_syntax().with_generic_calls()
                    self._quirk = quirk
                    has_text_syntax = True
                self.syntax = analyzer.infer_syntax()
                self._quirk = quirk
                break

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        add_generation_prompt: bool,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Run the template, with its input in the form that it needs."""
        return self._render_with(self._quirk, messages, tools, add_generation_prompt, variables)

    def _render_with(
        self,
        quirk: _Quirk,
        messages: Sequence[Message],
        tools: list[Any] | None,
        add_generation_prompt: bool,
        variables: dict[str, Any] | None = None,
    ) -> str:
        messages = json.loads(json.dumps(messages))  # This is a deep copy, since a template may change them.
        variables = variables or {}
        for message in messages:
            if self._needs_parts and isinstance(message.get("content"), str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            if quirk is _Quirk.ARGUMENTS_AS_STRING:
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if quirk is _Quirk.REASONING_REQUIRED and message["role"] == "assistant":
                message.setdefault("reasoning_content", "")
        if quirk is _Quirk.TOOLS_AS_STRING:
            variables = {"functions": json.dumps(tools or [], ensure_ascii=False), "datetime": ""} | variables
        standard = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        return self._render(variables | standard)

    def _renders(self, *messages: Message, tools: list[Any] | None = None, sought: str = _PROBE) -> bool:
        """Return whether the prompt has `sought` at least once, and as often as the messages have it."""
        try:
            prompt = self.render(messages, tools, add_generation_prompt=True)
        except Exception:  # A template is a program, and may fail in any way.
            return False
        return prompt.count(sought) >= max(json.dumps(messages).count(sought), 1)

    def writes_for_image(self, marker: str) -> bool:
        """Return whether the template writes `marker` for an image part, and keeps it in its place among the text."""
        before = {"type": "text", "text": "zzbefore"}
        after = {"type": "text", "text": _PROBE}
        try:
            prompt = self.render([{"role": "user", "content": [before, {"type": "image"}, after]}], None, True)
        except Exception:  # A template is a program, and may fail in any way.
            return False
        return bool(re.search(rf"{re.escape(marker)}\s*{_PROBE}", prompt.partition(before["text"])[2]))

    @cached_property
    def supports_system(self) -> bool:
        """Whether a system message at the start is rendered, both with tools and without."""
        messages = [text_message("system", _PROBE), text_message("user", "it")]
        if not self._renders(*messages):
            return False
        return self.syntax.is_generic or self._renders(*messages, tools=probes.TOOLS)

    @cached_property
    def supports_later_system(self) -> bool:
        """Whether system messages are rendered wherever they stand, and however many there are."""
        system = text_message("system", _PROBE)
        user = text_message("user", "it")
        assistant = text_message("assistant", "it")
        conversations = (
            (system, system, user),
            (system, user, assistant, system, user),
            (user, assistant, system, user),
            (user, system),
        )
        return all(self._renders(*conversation) for conversation in conversations)

    @cached_property
    def requires_alternating_roles(self) -> bool:
        """Whether two user's messages in a row are refused or dropped."""
        user = text_message("user", _PROBE)
        return not self._renders(user, user) and self._renders(user)

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template describes the tools to the model."""
        if self.syntax.is_generic:
            return False
        return self._renders(text_message("user", "it"), tools=probes.TOOLS, sought=probes.TOOL_DESCRIPTION)

    @cached_property
    def tool_result_place(self) -> Literal["tool message", "calling message", "user message"]:
        """Where a tool's result must go. In the calling message, it goes under the key "tool_responses"."""
        if self.syntax.is_generic:
            return "user message"
        name = probes.TOOL_NAMES[0]
        user = text_message("user", "it")
        call = probes.call_message({})
        result = text_message("tool", _PROBE) | {"tool_call_id": probes.CALL_IDS[0], "name": name}
        call_with_result = call | {"tool_responses": [{"name": name, "response": _PROBE}]}

        if self._renders(user, call_with_result, tools=probes.TOOLS):
            # Gemma 4's first template renders a tool message too, but not in the form that its model knows.
            prompt = self.render([user, call_with_result], probes.TOOLS, add_generation_prompt=True)
            before_result = prompt.partition(_PROBE)[0][-_RESULT_PREFIX_CHARACTERS:]
            is_same_form = self._renders(user, call, result, tools=probes.TOOLS, sought=before_result)
            return "tool message" if is_same_form else "calling message"
        return "tool message" if self._renders(user, call, result, tools=probes.TOOLS) else "user message"
