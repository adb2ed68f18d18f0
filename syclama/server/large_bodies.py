"""Parses a body that images make larger than the limit on text.

Parsing JSON holds the GIL, and text takes many times its size in memory. So the images' strings are cut out first, and
short names take their places. What is left must keep to the limit on text, and costs what any other body costs.
"""

import json
import re
import secrets

from sycl_backend import format_bytes
from syclama.server import bodies
from syclama.server.errors import HttpError

MAX_TEXT_BYTES = 8 << 20
MAX_BODY_BYTES = 64 << 20
# The protocols keep images under these keys, or in a list under the last. Inside a JSON string this cannot match,
# since each quote there has a backslash before it.
_IMAGE_KEY = re.compile(rb'"(?:(?:url|image_url|image|data)"\s*+:|(multimodal_data)"\s*+:\s*+\[)\s*+"')
_NEXT_IN_LIST = re.compile(rb'\s*+,\s*+"')
_SHORTEST_CUT = 4096
_MAX_CANDIDATES = 100_000
_BACKSLASH = ord("\\")


class CutStrings:
    """The strings that were cut out of a body, by the names that stand for them."""

    def __init__(self, body: bytes | bytearray = b"") -> None:
        self._body = body
        # The names are random, so that a client cannot use one string many times.
        prefix = secrets.token_hex(8)
        self.spans = {f"{prefix}:{span.start}": span for span in _possible_images(body)}

    def remainder(self) -> bytes:
        """Return the body with names in place of the strings, or raise a 413 if that is too large."""
        n_cut = sum(map(self.size_of, self.spans))
        if len(self._body) - n_cut > MAX_TEXT_BYTES:
            limit = format_bytes(MAX_TEXT_BYTES)
            raise HttpError(413, f"apart from its images, the body is larger than the limit of {limit}")
        pieces: list[bytes | bytearray] = []
        start = 0
        for name, span in self.spans.items():
            pieces += [self._body[start : span.start], name.encode()]
            start = span.stop
        return b"".join([*pieces, self._body[start:]])

    def restore(self, text: str) -> str:
        """Return the string that `text` stands for, or else `text` itself."""
        if text not in self.spans:
            return text
        span = self.spans[text]
        try:
            quoted = str(memoryview(self._body)[span.start - 1 : span.stop + 1], "ascii")
            return json.loads(quoted)
        except ValueError:
            raise HttpError(400, "an image's data is not valid base64 in a JSON string") from None

    def size_of(self, text: str) -> int:
        """Return the length of the string that `text` stands for, or else its own."""
        span = self.spans.get(text)
        return span.stop - span.start if span else len(text)

    def clear(self) -> None:
        """Free the body."""
        self._body = b""
        self.spans = {}


def _possible_images(body: bytes | bytearray) -> list[slice]:
    """Find the long strings that may be images, without reading more of the rest than the limit on text."""
    spans = []
    n_cut = 0
    position = 0
    is_in_list = False
    for _ in range(_MAX_CANDIDATES):
        limit = MAX_TEXT_BYTES + n_cut
        opening = _NEXT_IN_LIST.match(body, position, limit) if is_in_list else None
        if not opening:
            opening = _IMAGE_KEY.search(body, position, limit)
            is_in_list = bool(opening and opening[1])
        if not opening or (end := body.find(b'"', opening.end())) < 0:
            break
        # A string that has an escaped quote is not base64.
        if end - opening.end() >= _SHORTEST_CUT and body[end - 1] != _BACKSLASH:
            spans.append(slice(opening.end(), end))
            n_cut += end - opening.end()
        position = end + 1
    return spans


def parse(body_type: type[bodies.BodyType], data: bytearray) -> tuple[bodies.BodyType, CutStrings]:
    """Validate a JSON body of any size, and return it with the images that were cut out of it."""
    if len(data) <= MAX_TEXT_BYTES:
        return bodies.parse(body_type, bytes(data)), CutStrings()
    strings = CutStrings(data)
    body = bodies.parse(body_type, strings.remainder())
    # Only now is it known which strings are images. Any other, such as a document's text, goes back in.
    images = {text for _, part in body.objects() for text in part.image_texts()}
    if not strings.spans.keys() <= images:
        strings.spans = {name: span for name, span in strings.spans.items() if name in images}
        body = bodies.parse(body_type, strings.remainder())
    return body, strings
