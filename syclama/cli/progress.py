"""Showing the progress of downloads, tuning and prefill on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gguf_io import Progress
from syclama.cli.console import say
from syclama.progress_bars import ProgressBars

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield a function of (what, done, total). It draws bars on a terminal, and elsewhere writes a line at times."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    bars = ProgressBars()
    try:
        yield bars.update
    finally:
        bars.close()


def _progress_lines() -> Progress:
    last_written: dict[str, float] = {}

    def update(what: str, done: int, total: int) -> None:
        now = time.monotonic()
        is_due = what not in last_written or now - last_written[what] >= _SECONDS_BETWEEN_LINES
        if done < total and is_due:
            last_written[what] = now
            say(f"{what}: {100 * done // total}%")

    return update
