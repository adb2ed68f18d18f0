"""Turns the images of a request, in any protocol, into the parts of a message that the library takes.

The library is only ever given an image's bytes. So no path or address that a request names can be opened.
"""

import re
from collections.abc import Iterable
from itertools import groupby

from syclama.server.bodies import Json
from syclama.server.errors import HttpError
from syclama.server.large_bodies import CutStrings
from syclama.vision.data_url import is_data_url, read_base64, read_data_url
from syclama.vision.decode import count_pixels

# A piece of a message's content is a text, or the bytes of an image file.
Piece = str | bytes

# An agent cannot take a tool's result back, so this note stands for what cannot be read, and the request is accepted.
NON_TEXT_PLACEHOLDER = "[something that is not text, which this model cannot read]"
MAX_IMAGES = 500
# A small file can have very many pixels, and it is their number that takes time.
MAX_MEGAPIXELS = 2000
# llama.cpp takes bare base64 in place of a URL. A path can be valid base64 too, but not that of a PNG, JPEG, GIF, WebP,
# BMP, TIFF or AVIF file.
_BARE_BASE64 = re.compile(r"\s*(?:iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk[0-3][\w+/]{5}AAAA|SUkqA|TU0AK|AAAA.GZ0eXB)")
_SEND_THE_DATA = (
    "this server does not fetch an image from an address, a path or a file id; send the data itself, as in "
    "data:image/png;base64,... or, on /v1/messages, in a source of the type base64"
)


class ImageReader:
    """Reads the images of one request, and holds them to its limits."""

    def __init__(self, sees_images: bool, cut_strings: CutStrings) -> None:
        self._sees_images = sees_images
        self._cut_strings = cut_strings
        self._n_images = 0
        self._n_pixels = 0

    def read(self, text: str, role: str, part_type: str, is_base64: bool = False) -> Piece:
        """Return the piece for an image in a message of that `role`. `text` is its URL, unless it `is_base64`."""
        if not self._sees_images:
            if role in ("tool", "function"):
                return NON_TEXT_PLACEHOLDER
            raise HttpError(
                400,
                f"this model has no projector, so it cannot take content of the type {part_type}; leave the image out, "
                "or start the server with --mmproj FILE",
            )
        if role not in ("user", "tool", "function"):
            raise HttpError(400, f"only a user's message or a tool's result may have content of the type {part_type}")
        self._n_images += 1
        if self._n_images > MAX_IMAGES:
            raise HttpError(400, f"a request may have at most {MAX_IMAGES} images")
        data = self._data_of(self._cut_strings.restore(text), is_base64)
        self._n_pixels += count_pixels(data, f"image {self._n_images} of the request")
        if self._n_pixels > MAX_MEGAPIXELS * 10**6:
            raise HttpError(400, f"a request's images may have at most {MAX_MEGAPIXELS:,} megapixels in all")
        return data

    def _data_of(self, text: str, is_base64: bool) -> bytes:
        if is_data_url(text):
            return read_data_url(text)
        if is_base64 or _BARE_BASE64.match(text):
            return read_base64(text)
        raise HttpError(400, _SEND_THE_DATA)


def joined(pieces: Iterable[Piece], separator: str) -> list[Piece]:
    """Join each run of texts into one text."""
    result: list[Piece] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        result += [separator.join(map(str, alike))] if is_text else alike
    return result


def part_of(piece: Piece) -> Json:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece}


def content_of(pieces: Iterable[Piece], separator: str) -> str | list[Json]:
    """Return a message's content: one text, or a list of parts if it has an image."""
    match joined(pieces, separator):
        case []:
            return ""
        case [str(text)]:
            return text
        case mixed:
            return [part_of(piece) for piece in mixed]
