"""Showing the progress of downloads, tuning and prefill on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gguf_io import Progress
from syclama.cli.console import say

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield a function of (what, done, total). It draws bars on a terminal, and elsewhere writes a line at times."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    bars = _Bars()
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


class _Bars:
    """Progress bars that appear at the first unfinished update, so that quick work does not pay for importing rich."""

    def __init__(self) -> None:
        self._display: Any = None
        self._tasks: dict[str, Any] = {}

    def update(self, what: str, done: int, total: int) -> None:
        if self._display is None:
            if done >= total:
                return
            self._start()
        if what not in self._tasks:
            self._tasks[what] = self._display.add_task(what)
        self._display.update(self._tasks[what], completed=done, total=total)

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()

    def _start(self) -> None:
        from rich import progress as bars
        from rich.console import Console

        console = Console(stderr=True)
        self._display = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._display.start()
        console.show_cursor(True)  # rich hides the cursor, and Ctrl-C leaves no time to bring it back.
