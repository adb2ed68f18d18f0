"""Holding the text inside a string to a grammar, as a custom tool asks for."""

import copy
import re

import numpy as np

from syclama.chat.expectation import ToolInput
from syclama.chat.values import read_value
from syclama.llm.matchers import Matchers

_HEX = rb"[0-9a-fA-F]"
_PAIR = rb"\\u[dD][89abAB]%b{2}\\u%b{4}" % (_HEX, _HEX)
_ESCAPE = re.compile(rb"%b|\\u(?![dD][89abAB])%b{4}|\\x%b{2}|\\U%b{8}|\\[^uxU]" % (_PAIR, _HEX, _HEX, _HEX), re.DOTALL)
_SHORT_ESCAPES = [bytes([code]) for code in b"\"'\\/\b\f\n\r\t"]
# An escape by number may begin only where the grammar takes text like this, since it could lead nowhere otherwise.
_BEYOND_ASCII = "é".encode()


class InputMatcher:
    """Follows a string as the model writes it, and shows the grammar its text: without escapes, up to its end."""

    def __init__(self, matchers: Matchers, rules: ToolInput) -> None:
        self._matchers = matchers
        self._rules = rules
        self._closing = rules.closing.encode()
        self._matcher = matchers.new(rules.grammar)
        self._held = b""  # It may be the start of an escape, or of the string's end.
        self.has_ended = False

    def after(self, written: bytes) -> "InputMatcher | None":
        """Return a copy that has read `written`, or None if the grammar does not allow that."""
        other = copy.copy(self)
        return other if other.read(written) else None

    def read(self, written: bytes) -> bool:
        self._matcher = self._matcher.deep_copy()
        self._held += written
        return self._read_escaped() if self._rules.is_escaped else self._read_raw()

    def mask(self) -> np.ndarray:
        """Return tokens that may come next. Escapes and the string's end are offered a character at a time."""
        matchers = self._matchers
        allowed = np.zeros(matchers.n_vocab, bool)
        if not self._held and not self._matcher.is_stopped():
            allowed = matchers.mask(self._matcher)
        for token in matchers.short_tokens:
            allowed[token] = self.after(matchers.pieces[token]) is not None
        return allowed

    def _consume(self, text: bytes) -> bool:
        return self._matchers.consume(self._matcher, text)

    def _could_consume(self, text: bytes) -> bool:
        return self._matchers.consume(self._matcher.deep_copy(), text)

    def _end_with(self, text: bytes) -> bool:
        self.has_ended = True
        return self._consume(text) and self._matcher.is_accepting()

    def _read_escaped(self) -> bool:
        while True:
            plain, backslash, rest = self._held.partition(b"\\")
            if self._closing in plain:
                return self._end_with(plain.partition(self._closing)[0])
            self._held = backslash + rest
            if not self._consume(plain):
                return False
            if not (escape := _ESCAPE.match(self._held)):
                break
            self._held = self._held[escape.end() :]
            if not self._consume(read_value(f'"{escape[0].decode(errors="replace")}"').encode()):
                return False
        if not self._held:
            return True
        candidates = [_BEYOND_ASCII, *_SHORT_ESCAPES] if self._held == b"\\" else [_BEYOND_ASCII]
        return any(map(self._could_consume, candidates))

    def _read_raw(self) -> bool:
        padding = self._rules.padding.encode()
        text, closing, _ = self._held.partition(self._closing)
        if closing:
            return self._end_with(text.removesuffix(padding))
        endings = (padding + self._closing, self._closing)
        starts = range(max(len(text) - len(endings[0]), 0), len(text) + 1)
        start = next(at for at in starts if any(ending.startswith(text[at:]) for ending in endings))
        self._held = text[start:]
        return self._consume(text[:start]) and (self._matcher.is_accepting() or self._could_consume(self._held))
