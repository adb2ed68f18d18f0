"""Splitting a reply, as it arrives, into reasoning, content and tool calls."""

import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from syclama.chat.dialects import HARMONY, LLAMA3, Dialect, Schemas
from syclama.chat.scanner import Scanner


class Part(NamedTuple):
    kind: Literal["content", "reasoning", "call"]
    text: str  # a call's arguments, as JSON
    name: str = ""


class ReplyParser:
    def __init__(self, dialect: Dialect, prompt: str, schemas: Schemas | None = None) -> None:
        """Calls are looked for only if there are `schemas`. A template may have opened the reasoning in `prompt`."""
        self._dialect, self._schemas, self._scanner = dialect, schemas or {}, Scanner()
        opened = dialect is not HARMONY and prompt.rstrip().endswith(dialect.thinking[0])
        self._state = "header" if dialect is HARMONY else "reasoning" if opened else "content"
        self._gathered = ""  # of a header or a call
        self._space = ""  # held back, since it is dropped if a marker follows
        self._after_marker, self._spoken = opened, False

    @property
    def before_content(self) -> bool:
        return self._state != "content"

    def _markers(self) -> dict[str, str]:
        """The state that each marker leads to from here."""
        dialect, state = self._dialect, self._state
        if dialect is HARMONY:
            return {"<|message|>": "body"} if state == "header" else {"<|end|>": "header"}
        opening, closing = dialect.call if dialect.call and self._schemas else ("", "")
        if state == "reasoning":
            return {dialect.thinking[1]: "content"}
        if state == "call":
            return {closing: "content"} if closing else {} if dialect is LLAMA3 else {opening: "call"}
        markers = {} if self._spoken else {dialect.thinking[0]: "reasoning"}
        return markers | ({opening: "call"} if opening and not (dialect is LLAMA3 and self._spoken) else {})

    def push(self, text: str) -> Iterator[Part]:
        while True:
            markers = self._markers()
            before, marker = self._scanner.push(text, markers)
            yield from self._take(before)
            if marker is None:
                return
            # Some markers count only before any content.
            yield from self._enter(markers[marker], marker) if marker in self._markers() else self._take(marker)
            text = ""

    def finish(self) -> Iterator[Part]:
        yield from self._take(self._scanner.flush())
        if self._state == "content" and self._space:
            yield Part("content", self._space)
        yield from self._enter("content", "")

    def _take(self, text: str) -> Iterator[Part]:
        if self._state in ("header", "call"):
            self._gathered += text
            return
        text = (self._space + text).lstrip() if self._after_marker else self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        if shown:
            self._after_marker, self._spoken = False, self._spoken or self._state == "content"
            yield Part("content" if self._state == "content" else "reasoning", shown)

    def _enter(self, state: str, marker: str) -> Iterator[Part]:
        gathered, self._gathered = self._gathered, ""
        if self._state == "call":
            yield from self._calls(gathered, marker if state != "call" else "")
        if state == "body":
            is_call = "to=functions." in gathered
            state = "call" if is_call else "reasoning" if "analysis" in gathered else "content"
            self._gathered = gathered + marker if is_call else ""
        self._state, self._space, self._after_marker = state, "", True

    def _calls(self, text: str, closing: str) -> Iterator[Part]:
        """A call that cannot be read is passed on as content, so that nothing is lost."""
        assert self._dialect.parse and self._dialect.call
        try:
            calls = self._dialect.parse(text, self._schemas)
            yield from [
                Part("call", json.dumps(given, ensure_ascii=False, allow_nan=False), name) for name, given in calls
            ]
        except (ValueError, RecursionError):
            self._spoken = True
            yield Part("content", self._dialect.call[0] + text + closing)
