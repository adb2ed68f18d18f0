"""Takes an image file's bytes out of a data URL or of base64 text, in the loose forms that clients send."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from sycl_backend import Error

_DATA_URL_START = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")
# Decoding holds the GIL, so other threads get a turn after this many characters.
_PIECE = 1 << 18


def is_data_url(text: str) -> bool:
    return _DATA_URL_START.match(text) is not None


def read_data_url(url: str) -> bytes:
    """Return the bytes of a data URL. Its media type is ignored, since clients often give a wrong one."""
    start = _DATA_URL_START.match(url)
    if not start:
        raise Error("an image's URL is never fetched or opened; send the data itself, as data:image/png;base64,...")
    if "base64" not in (parameter.strip() for parameter in start[1].lower().split(";")):
        raise Error("an image's data URL must be in base64, as in data:image/png;base64,...")
    return read_base64(url, start.end())


def read_base64(text: str, start: int = 0) -> bytes:
    """Decode `text[start:]`. It may have line breaks, percent escapes, the alphabet for URLs, and any padding."""
    pieces = []
    left_over = b""
    try:
        while start < len(text):
            end = start + _PIECE
            if (escape := text.find("%", end - 2, end)) >= 0:
                end = escape + 3
            digits = left_over + unquote_to_bytes(text[start:end]).translate(_FROM_URL_ALPHABET, b" \t\r\n=")
            n_whole = len(digits) // 4 * 4
            pieces.append(binascii.a2b_base64(digits[:n_whole], strict_mode=True))
            left_over = digits[n_whole:]
            start = end
        pieces.append(binascii.a2b_base64(left_over + b"=" * (-len(left_over) % 4), strict_mode=True))
    except ValueError:
        raise Error("an image's data is not valid base64, or is cut short") from None
    return b"".join(pieces)
