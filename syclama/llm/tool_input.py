"""Holds the input of a custom tool to the tool's grammar, while the model writes it.

A custom tool, as in OpenAI's API, takes one string. The model writes that inside its own syntax for calls: either with
JSON's escapes up to a quote, or as it is up to a closing tag. The grammar describes the plain text, so `InputMatcher`
decodes the escapes and finds the string's end. A token may stop halfway through either. Those bytes are then held
back, and the token is allowed only if they can still lead to something that the grammar accepts.
"""

import copy
import re

import numpy as np

from syclama.chat.expectation import ToolInput
from syclama.chat.values import read_value
from syclama.llm.matchers import Matchers

_HEX = rb"[0-9a-fA-F]"
# JSON writes a character above U+FFFF as a pair of escapes: a high surrogate, D800 to DBFF, and then a low one.
_PAIR = rb"\\u[dD][89abAB]%b{2}\\u%b{4}" % (_HEX, _HEX)
# This matches one complete escape, of JSON or of Python. A high surrogate alone is not complete.
_ESCAPE = re.compile(rb"%b|\\u(?![dD][89abAB])%b{4}|\\x%b{2}|\\U%b{8}|\\[^uxU]" % (_PAIR, _HEX, _HEX, _HEX), re.DOTALL)
_SHORT_ESCAPES = [bytes([code]) for code in b"\"'\\/\b\f\n\r\t"]
_NUMBERED_START = re.compile(rb"\\([uxU])(%b*)" % _HEX)
_N_DIGITS = {b"x": 2, b"u": 4, b"U": 8}
# UTF-8 has one length within each of these ranges of code points. The gap is that of the surrogates.
_UTF8_RANGES = ((0, 0x7F), (0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x10FFFF))


def _numbers(start: bytes, lowest: int = 0, highest: int = 0x10FFFF) -> range:
    """Return the numbers within the bounds that an escape such as `\\u00e` can still come to."""
    match = _NUMBERED_START.fullmatch(start if start[1:] else b"\\u")
    if not match or len(match[2]) > _N_DIGITS[match[1]]:
        return range(0)
    first, last = (int(match[2].ljust(_N_DIGITS[match[1]], digit), 16) for digit in (b"0", b"f"))
    return range(max(first, lowest), min(last, highest) + 1)


def _code_points(start: bytes) -> list[range]:
    """Return the characters that an unfinished escape by number can still stand for."""
    if start == b"\\":
        return [range(0x110000)]
    if not start.startswith(b"\\u"):
        return [_numbers(start)]
    # The escape may be the start of a surrogate pair, whose halves have six bytes each and give ten bits each.
    highs = _numbers(start[:6], 0xD800, 0xDBFF)
    lows = _numbers(start[6:], 0xDC00, 0xDFFF) if start[6:8] in b"\\u" else range(0)
    points = [_numbers(start)]
    if highs and lows:
        first, last = (0x10000 + ((highs[end] - 0xD800) << 10) + lows[end] - 0xDC00 for end in (0, -1))
        points.append(range(first, last + 1))
    return points


def _shared_bytes(first: int, last: int) -> bytes:
    """Return what the UTF-8 of all the characters from `first` to `last` starts with."""
    shared = chr(first).encode()
    while not chr(last).encode().startswith(shared):
        shared = shared[:-1]
    return shared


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
        return any(map(self._allows_any, _code_points(self._held)))

    def _allows_any(self, points: range) -> bool:
        """Say whether the grammar takes one of these characters next. If not, their escape would lead nowhere."""
        # This is a binary search. A span is dropped whole if the grammar refuses the bytes that all of it starts with.
        spans = [(max(points.start, first), min(points.stop - 1, last)) for first, last in _UTF8_RANGES]
        while spans:
            first, last = spans.pop()
            if first > last or not self._could_consume(_shared_bytes(first, last)):
                continue
            if first == last:
                return True
            # Halving at a power of two keeps together the characters whose UTF-8 starts alike.
            shift = (first ^ last).bit_length() - 1
            middle = last >> shift << shift
            spans += [(middle, last), (first, middle - 1)]
        return False

    def _read_raw(self) -> bool:
        """Read a string that has no escapes. White space, the `padding`, may stand before its closing tag."""
        padding = self._rules.padding.encode()
        text, closing, _ = self._held.partition(self._closing)
        if closing:
            return self._end_with(text.removesuffix(padding))
        endings = (padding + self._closing, self._closing)
        starts = range(max(len(text) - len(endings[0]), 0), len(text) + 1)
        start = next(at for at in starts if any(ending.startswith(text[at:]) for ending in endings))
        self._held = text[start:]
        # The held bytes must be possible either as the string's end, or as more of its text.
        return self._consume(text[:start]) and (self._matcher.is_accepting() or self._could_consume(self._held))
