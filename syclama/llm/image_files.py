"""Reads the image files that the user of Python's API or of a command names. The server must never import this."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sycl_backend import Error, format_bytes
from syclama.vision.data_url import is_data_url

_MAX_FILE_BYTES = 512 << 20  # This holds the largest image that is decoded, even with no compression.
_PIECE_BYTES = 1 << 20
_ADDRESS = re.compile(r"\s*(https?|ftp)://", re.IGNORECASE)


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    name = os.fspath(path)
    if _ADDRESS.match(name):
        raise Error("syclama does not fetch an image from an address; download it, and give the file")
    data = bytearray()
    try:
        with open(os.path.expanduser(name), "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                data += piece
                if len(data) > _MAX_FILE_BYTES:
                    raise Error(f"{name} is larger than the limit of {format_bytes(_MAX_FILE_BYTES)} for an image")
    except OSError as error:
        # Base64 that was given as a path would fill the screen.
        raise Error(f"{name[:300]}: {error.strerror}") from None
    except ValueError:
        raise Error(f"{name[:300]!r} is not the name of a file") from None
    return bytes(data)


def with_files_read(messages: Any) -> Any:
    """Return the messages with the file's bytes in each image part that has a path. Faults are left for later."""
    if not isinstance(messages, Sequence):
        return messages
    return [_message_with_files_read(message) for message in messages]


def _message_with_files_read(message: Any) -> Any:
    match message:
        case {"content": [*parts]}:
            return {**message, "content": [_part_with_file_read(part) for part in parts]}
    return message


def _part_with_file_read(part: Any) -> Any:
    source = part.get("image") if isinstance(part, Mapping) and part.get("type") == "image" else None
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not is_data_url(source))
    if source is None or not is_path:
        return part
    return {**part, "image": read_image_file(source)}
