"""Retries a request to the Hugging Face hub after a rate limit, a server error or a lost connection."""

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
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class IncompleteResponse(Exception):
    """A response ended without an error, but before the end of the file."""


def with_retries(
    request: Callable[[], Result], bytes_done: Callable[[], int] = lambda: 0, known_online: bool = True
) -> Result:
    """Call `request` until it succeeds, or fails too often in a row without `bytes_done` growing.

    `known_online` says that an earlier request reached the hub. Without it, a machine that cannot connect is taken to
    be offline, and is not kept waiting.
    """
    waits = iter(WAITS_SECONDS)
    most_done = bytes_done()
    while True:
        try:
            return request()
        except Exception as error:
            done = bytes_done()
            if done > most_done:
                most_done = done
                waits = iter(WAITS_SECONDS)
            minimum_wait = _minimum_wait(error, known_online)
            wait = next(waits, None)
            if wait is None or minimum_wait is None or minimum_wait > LONGEST_WAIT_SECONDS:
                raise
            wait = max(wait, minimum_wait)
        if wait > _SILENT_WAIT_SECONDS:
            logging.getLogger("syclama").warning("note: Hugging Face is busy or away; trying again in %.0f s", wait)
        time.sleep(wait)


def _minimum_wait(error: BaseException, known_online: bool) -> float | None:
    """Return the seconds that must pass before another try, or None if trying again would not help."""
    response = getattr(error, "response", None)
    if response is not None:
        return _requested_wait(response) if response.status_code in _TRANSIENT_STATUSES else None
    # The hub's HTTP client is `httpx` or `httpx2`, depending on its version, and their classes share only names.
    class_names = {error_class.__name__ for error_class in type(error).__mro__}
    if class_names & {"ConnectError", "TimeoutException"}:
        return 0 if known_online else None
    if isinstance(error, IncompleteResponse) or class_names & {"NetworkError", "RemoteProtocolError"}:
        return 0
    return _minimum_wait(error.__cause__, known_online) if error.__cause__ else None


def _requested_wait(response: Any) -> float:
    """Return the seconds that the response asks us to wait, or 0."""
    seconds = response.headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]+", seconds):
        return float(seconds)
    # In this header, r is the number of requests that remain, and t the seconds until the quota resets.
    quota_reset = re.search(r"\br=0;\s*t=([0-9]+)", response.headers.get("RateLimit", ""))
    return float(quota_reset[1]) if quota_reset else 0
