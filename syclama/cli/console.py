"""How the commands speak: one-line errors and warnings, progress on standard error, and exit codes."""

import argparse
import logging
import math
import os
import signal
import sys
import time
import warnings
from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Any, NoReturn

import host_os
from gguf_io import FileError, Progress
from sycl_backend import Error
from syclama.generation import Sequence
from syclama.llm import LLM
from syclama.options import Range
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import choices

_CLOSED_PIPE = 141  # what a shell reports of a program that SIGPIPE ended
_LOG_EVERY = 5.0  # seconds between progress lines where there is no terminal


def say(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Generated text, at once and in UTF-8."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def explain(executor: ModelExecutor) -> None:
    say(
        "\n".join(
            [
                *choices(executor.device, executor.memory_plan),
                *(f"attention {plan}" for plan in executor.plans.values()),
            ]
        )
    )


def sum_up(llm: LLM, explains: bool) -> None:
    scheduler = llm._engine.loop.scheduler
    if explains:
        explain(scheduler.executor)
    if scheduler.drafter:
        drafted, accepted = scheduler.totals["drafted_tokens"], scheduler.totals["accepted_tokens"]
        say(f"draft: {accepted} of {drafted} tokens accepted" + (f" ({accepted / drafted:.0%})" if drafted else ""))


def speeds(sequences: abc.Sequence[Sequence]) -> list[str]:
    """Of an answer's prompt and its generation."""
    sequences = [sequence for sequence in sequences if "prefilled" in sequence.times]
    n_read, n_generated = (
        sum(sequence.n_prompt - (sequence.n_cached or 0) for sequence in sequences),
        sum(sequence.n_generated for sequence in sequences),
    )
    reading, generating = (
        sum(sequence.seconds()[0] for sequence in sequences),
        sum(sequence.seconds()[1] for sequence in sequences),
    )
    n_steps = sum(sequence.n_steps for sequence in sequences)
    return [_speed("prompt", n_read, n_read, reading), _speed("generation", n_generated, n_steps, generating)]


def _speed(what: str, count: int, steps: int, seconds: float) -> str:
    rate = f" in {seconds:.2f} s, {steps / seconds:.1f} tokens/s" if steps > 0 and seconds > 0 else ""
    return f"{what}: {count} tokens{rate}"


def bounded(kind: type[int] | type[float], lowest: float, highest: float = math.inf) -> Callable[[str], float]:
    """An argument type for numbers in a range."""

    def number(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number") from None
        if value not in (allowed := Range(kind, lowest, highest)):
            raise argparse.ArgumentTypeError(f"{text} is not {allowed}")
        return value

    return number


class Instead(argparse.Action):
    """A flag that does its `const` in place of the command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(nargs=0, default=argparse.SUPPRESS, **options)

    def __call__(self, parser: argparse.ArgumentParser, *unused: Any) -> None:
        parser.exit(guarded(self.const))


def _print_version() -> None:
    print(f"syclama {metadata.version('syclama')}")


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Abbreviations would become part of the public flags, and break as flags are added.
        options |= {"allow_abbrev": False, "add_help": False}
        super().__init__(*arguments, **options)
        self.add_argument("-h", "--help", "--usage", action="help", help="print this, and exit")
        self.add_argument("--version", action=Instead, const=_print_version, help="print the version, and exit")
        host_os.prepare_streams()  # before the first thing that any command says

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see '{self.prog} --help'\n")


def _reopen_closed_streams() -> list[str]:
    """Returns their names. The next file to be opened would otherwise take a stream's number, and its writes."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: SIM115 - for good
    return closed


class _Notices(logging.Handler):
    """Prints the library's notices as the command's own."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A notice that has lost its reader is no reason to stop.
            say(record.getMessage())


def guarded(command: Callable[[], int | None], has_output: bool = True) -> int:
    """Run `command`, and turn what a user can cause into a line and an exit code."""
    warnings.showwarning = lambda message, *_: say(f"warning: {message}")
    notices = _Notices()
    logging.getLogger("syclama").addHandler(notices)
    try:
        if "stdout" in _reopen_closed_streams() and has_output:
            raise Error("standard output is closed, so the result has nowhere to go")
        status = command() or 0
        sys.stdout.flush()
    except (Error, FileError, OSError) as error:
        if isinstance(error, OSError) and host_os.is_closed_pipe(error):
            # Python flushes standard output again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _CLOSED_PIPE
        say(f"error: {' '.join(str(error).splitlines())}")
        return 1
    except MemoryError:
        say("error: not enough memory on the host")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        logging.getLogger("syclama").removeHandler(notices)
    return status


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C ends the process at once. Python's own handler would wait for the device to finish its batch."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def progress() -> Iterator[Progress]:
    """A function of (what, done, total) that draws bars on a terminal, and otherwise writes a line now and then."""
    if not sys.stderr.isatty():
        yield _progress_lines()
        return
    bars = _Bars()
    try:
        yield bars.update
    finally:
        bars.close()


def _progress_lines() -> Progress:
    last: dict[str, float] = {}

    def update(what: str, done: int, total: int) -> None:
        if total and done < total and time.monotonic() - last.get(what, -_LOG_EVERY) >= _LOG_EVERY:
            last[what] = time.monotonic()
            say(f"{what}: {100 * done // total}%")

    return update


class _Bars:
    """Starts at the first unfinished update, so that a quick job does not pay for importing rich."""

    def __init__(self) -> None:
        self._display: Any = None
        self._tasks: dict[str, Any] = {}

    def update(self, what: str, done: int, total: int) -> None:
        if self._display is None and done < total:
            from rich import progress as bars
            from rich.console import Console

            columns = bars.TextColumn("{task.description}", markup=False), bars.BarColumn(), bars.TaskProgressColumn()
            console = Console(stderr=True)
            self._display = bars.Progress(
                *columns, bars.TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
            )
            self._display.start()
            console.show_cursor(True)  # Ctrl-C leaves no time to bring it back
        if self._display is not None:
            if what not in self._tasks:
                self._tasks[what] = self._display.add_task(what)
            self._display.update(self._tasks[what], completed=done, total=total)

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()
