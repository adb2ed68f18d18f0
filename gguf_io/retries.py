"""Trying a request to the hub again after a rate limit, a server error or a lost connection."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")

WAITS_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
# The hub counts requests in windows of five minutes, so a longer wait is not one that it would ask for.
LONGEST_WAIT_SECONDS = 300
_SILENT_WAIT_SECONDS = 4
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class CutShort(Exception):
    """A response ended without an error, but before the end of the file."""


def with_retries(
    request: Callable[[], Result], bytes_done: Callable[[], int] = lambda: 0, was_reached: bool = True
) -> Result:
    """Call `request` until it succeeds, or fails too often in a row without `bytes_done` growing.

    Unless the hub `was_reached` before, a machine that cannot connect is taken to be offline, and is not kept waiting.
    """
    waits = iter(WAITS_SECONDS)
    most_done = bytes_done()
    while True:
        try:
            return request()
        except Exception as error:
            if (done := bytes_done()) > most_done:
                most_done = done
                waits = iter(WAITS_SECONDS)
            least_wait = _least_wait(error, was_reached)
            wait = next(waits, None)
            if wait is None or least_wait is None or least_wait > LONGEST_WAIT_SECONDS:
                raise
            wait = max(wait, least_wait)
        if wait > _SILENT_WAIT_SECONDS:
            logging.getLogger("syclama").warning("note: Hugging Face is busy or away; trying again in %.0f s", wait)
        time.sleep(wait)


def _least_wait(error: BaseException, was_reached: bool) -> float | None:
    """The seconds that must pass before another try, or None if the failure is not one that passes."""
    response = getattr(error, "response", None)
    if response is not None:
        return _requested_wait(response) if response.status_code in _PASSING_STATUSES else None
    # The hub's HTTP client is `httpx` or `httpx2`, depending on its version, and their classes share only names.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if kinds & {"ConnectError", "TimeoutException"}:
        return 0 if was_reached else None
    if isinstance(error, CutShort) or kinds & {"NetworkError", "RemoteProtocolError"}:
        return 0
    return _least_wait(error.__cause__, was_reached) if error.__cause__ else None


def _requested_wait(response: Any) -> float:
    if re.fullmatch(r"[0-9]+", seconds := response.headers.get("Retry-After", "")):
        return float(seconds)
    used_up = re.search(r"\br=0;\s*t=([0-9]+)", response.headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0
