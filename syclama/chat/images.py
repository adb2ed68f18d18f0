"""Keeps each image's place in a message while the polyfills and the chat template work on its text.

An image becomes a mark in the text: its number between two copies of a character that occurs nowhere in the input. So
no message can spell a mark, and the marks pass through any template. A template that knows image parts gets those as
well, since it may set an image apart in its own way.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from syclama.chat.message import Message


def count_images(messages: Sequence[Message]) -> int:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return sum(part["type"] == "image" for content in contents for part in content)


def with_marks(messages: Sequence[Message], delimiter: str) -> list[Message]:
    """Turn each list of parts into one text. The images are numbered from 0, in the order of the messages."""
    numbers = count()
    return [_with_marks(message, delimiter, numbers) for message in messages]


def _with_marks(message: Message, delimiter: str, numbers: Iterator[int]) -> Message:
    if not isinstance(message.get("content"), list):
        return message
    parts = message["content"]
    texts = [_mark(next(numbers), delimiter) if part["type"] == "image" else part["text"] for part in parts]
    return message | {"content": "".join(texts)}


def with_image_parts(message: Message, delimiter: str) -> Message:
    """Turn a user's text with marks into a list of parts, in which each image is followed by its mark.

    One more delimiter tells `without_markers` that the text before the mark is the template's and not a message's. A
    tool's result stays a text, since some templates drop the images of one.
    """
    if message["role"] != "user" or delimiter not in message["content"]:
        return message
    parts: list[dict[str, Any]] = []
    for piece in split_at_marks(message["content"], delimiter):
        if isinstance(piece, int):
            parts += [{"type": "image"}, {"type": "text", "text": delimiter + _mark(piece, delimiter)}]
        elif piece:
            parts.append({"type": "text", "text": piece})
    return message | {"content": parts}


def split_at_marks(text: str, delimiter: str) -> list[str | int]:
    """Return texts and the numbers of the images between them. The first and the last item are texts."""
    if not delimiter:
        return [text]
    pieces = re.split(f"{delimiter}([0-9]+){delimiter}", text)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def without_markers(text: str, marker: str, delimiter: str) -> str:
    """Put each mark in the place of the `marker` that the template wrote for its image, before any white space."""
    return re.sub(rf"{re.escape(marker)}(\s*){delimiter}({delimiter}[0-9]+{delimiter})", r"\2\1", text)


def _mark(number: int, delimiter: str) -> str:
    return f"{delimiter}{number}{delimiter}"
