"""The file of a saved conversation: JSON, with messages in OpenAI's shape. docs/usage.md describes it."""

import base64
import io
import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gguf_io.writer import PRIVATE_MODE, atomic_replacement
from sycl_backend import Error, format_bytes
from syclama.chat import Message
from syclama.files import file_errors

MAX_BYTES = 256 << 20
_OWN_KEYS = {"messages", "forgotten_turns"}
_ROLES = ("system", "developer", "user", "assistant", "tool")


class SavedConversation(NamedTuple):
    """What a file holds."""

    messages: list[Message]
    n_forgotten: int  # The model no longer saw this many of the oldest turns, since its context was full.
    has_other_keys: bool = False  # A request's body does, and saving over it would lose them.


def as_json(messages: list[Message]) -> list[Message]:
    """Return the messages as a file holds them, with a data URL in place of each image's bytes."""
    return [
        {**message, "content": [_part_as_json(part) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _part_as_json(part: Any) -> Any:
    match part:
        case {"type": "image", "image": bytes(data)}:
            import PIL.Image  # It is slow to import, and most conversations have no image.

            with PIL.Image.open(io.BytesIO(data)) as image:
                media_type = image.get_format_mimetype() or "image/png"
            url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
            return {"type": "image_url", "image_url": {"url": url}}
    return part


def write_conversation(path: Path, messages: list[Message], n_forgotten: int) -> None:
    """Write the file whole or not at all, for its owner alone. `messages` come from `as_json`."""
    document: dict[str, Any] = {"messages": messages}
    if n_forgotten:
        document["forgotten_turns"] = n_forgotten
    # UTF-8 cannot hold half an emoji, which thus becomes the escape that JSON has for it.
    data = f"{json.dumps(document, ensure_ascii=False, indent=2)}\n".encode(errors="backslashreplace")
    if len(data) > MAX_BYTES:
        raise Error(f"the conversation is larger than the limit of {format_bytes(MAX_BYTES)} for its file")
    with file_errors(), atomic_replacement(path, PRIVATE_MODE) as partial:
        with partial.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # The new file inherits the mode of one that it replaces, which an editor may have opened to others.
        with suppress(OSError):
            path.chmod(PRIVATE_MODE)


def read_conversation(path: Path) -> SavedConversation:
    """Read a saved conversation, or a bare list of messages. What a message holds is left to the chat template."""
    document = _read_json(path)
    if isinstance(document, list):
        document = {"messages": document}
    messages = document.get("messages") if isinstance(document, dict) else None
    if not isinstance(messages, list) or not messages:
        raise _no_conversation(path, "it has no list of messages")
    for number, message in enumerate(messages, start=1):
        role = message.get("role") if isinstance(message, dict) else None
        if not isinstance(role, str) or role.lower() not in _ROLES:
            raise _no_conversation(path, f"message {number} needs a role, one of {', '.join(_ROLES)}")
        message["role"] = role.lower()
    n_forgotten = document.get("forgotten_turns", 0)
    if not isinstance(n_forgotten, int) or n_forgotten < 0:
        raise _no_conversation(path, "forgotten_turns must be a whole number, 0 or more")
    return SavedConversation(messages, n_forgotten, has_other_keys=not document.keys() <= _OWN_KEYS)


def _read_json(path: Path) -> Any:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a terminal might never end.
            raise _no_conversation(path, "it is a folder or a device")
        if status.st_size > MAX_BYTES:
            raise _no_conversation(path, f"it is larger than the limit of {format_bytes(MAX_BYTES)}")
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    try:
        return json.loads(data)  # Given bytes, this takes a byte-order mark, and UTF-16 too.
    except json.JSONDecodeError as error:
        raise _no_conversation(path, f"it is not JSON at line {error.lineno}, column {error.colno}") from None
    except (ValueError, RecursionError):
        raise _no_conversation(path, "it is not JSON in UTF-8") from None


def _no_conversation(path: Path, reason: str) -> Error:
    return Error(f"{path} is not a saved conversation: {reason}")
