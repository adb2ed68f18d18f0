"""Reads a JSON object whose end is missing, such as the arguments of a tool call that `max_tokens` cut short."""

import json
import re
from typing import Any

# This matches a string, whose closing quote may be missing, or else a bracket or a comma.
_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)(?P<quote>")?|[{}\[\],]')
_CLOSING = {"{": "}", "[": "]"}


def read_cut_object(text: str) -> dict[str, Any] | None:
    """Returns as much of the object as was written, or None if the text is not the start of one."""
    closers: list[str] = []
    end_of_complete = 0  # All members before this place are complete.
    closed = text
    for token in _TOKEN.finditer(text):
        sign = token[0]
        if token["string"]:
            if not token["quote"]:
                closed = text[: token.end()] + '"'
                break
            continue
        if sign in _CLOSING:
            closers.append(_CLOSING[sign])
        elif sign != "," and closers:
            closers.pop()
        end_of_complete = token.start() if sign == "," else token.end()
    ending = "".join(reversed(closers))
    # The last member is left out if it was cut before its value.
    for candidate in (closed + ending, text[:end_of_complete] + ending):
        try:
            value = json.loads(candidate, strict=False)
        except (ValueError, RecursionError):
            continue
        return value if isinstance(value, dict) else None
    return None
