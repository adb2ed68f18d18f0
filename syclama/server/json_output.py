"""Serializes JSON responses, in such a way that a very long list does not hold up the engine's thread."""

import json
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

_VALUES_PER_CALL = 1 << 15


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def dump_long_list(items: Sequence[Any], item_size: int = 1) -> str:
    """Return the JSON of a list whose items hold about `item_size` values each.

    `json.dumps` keeps the GIL for a whole call, so it gets one slice at a time, and other threads run in between.
    """
    step = max(_VALUES_PER_CALL // item_size, 1)
    slices = (json.dumps(items[start : start + step]) for start in range(0, len(items), step))
    return "[" + ", ".join(text.removeprefix("[").removesuffix("]") for text in slices) + "]"


def json_response_with_list(body: dict[str, Any], key: str, items: Sequence[Any], item_size: int = 1) -> Response:
    """Return `body` with one more key, whose value is a long list."""
    before_list = json.dumps(body | {key: []}).removesuffix("[]}")
    return Response(before_list + dump_long_list(items, item_size) + "}", media_type="application/json")
