"""Draws what a `Progress` function is told as bars on standard error, for the commands and for calls in Python."""

from typing import Any


class ProgressBars:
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
