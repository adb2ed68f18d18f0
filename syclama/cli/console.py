"""How the commands speak: results on standard output, and one-line errors and notices on standard error."""

import argparse
import logging
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import host_os
from gguf_io import FileError
from sycl_backend import Error
from syclama import __version__
from syclama.options.checks import Range

_CLOSED_PIPE = 141  # A shell reports this status for a program that SIGPIPE ended.


def say(message: object) -> None:
    """Print a line for the user, which is no part of the command's result."""
    print(message, file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Print generated text at once, in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def bounded(kind: type[int] | type[float], lowest: float, highest: float = math.inf) -> Callable[[str], float]:
    """Return an argparse type for numbers in a range."""
    allowed = Range(kind, lowest, highest)
    noun = "whole number" if kind is int else "number"

    def number(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun}") from None
        if value not in allowed:
            raise argparse.ArgumentTypeError(f"{text} is not {allowed}")
        return value

    return number


class RunInstead(argparse.Action):
    """A flag, such as --version, that calls its `const` in place of the command and then exits."""

    def __init__(self, **options: Any) -> None:
        super().__init__(nargs=0, default=argparse.SUPPRESS, **options)

    def __call__(self, parser: argparse.ArgumentParser, *unused: Any) -> None:
        parser.exit(guarded(self.const))


def _print_version() -> None:
    print(f"syclama {__version__}")


class Parser(argparse.ArgumentParser):
    """An argument parser with llama.cpp's help flags, whose errors take one line."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Abbreviations would become part of the public flags, and break as flags are added.
        options |= {"allow_abbrev": False, "add_help": False}
        super().__init__(*arguments, **options)
        self.add_argument("-h", "--help", "--usage", action="help", help="print this, and exit")
        self.add_argument("--version", action=RunInstead, const=_print_version, help="print the version, and exit")
        host_os.prepare_streams()  # This must come before the first thing that any command prints.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see '{self.prog} --help'\n")


def _reopen_closed_streams() -> list[str]:
    """Point closed standard streams at the null device, and return their names.

    The next file to be opened would otherwise take a closed stream's number, and receive its writes.
    """
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        mode = "r" if name == "stdin" else "w"
        setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - It stays open until the process ends.
    return closed


class _Notices(logging.Handler):
    """Prints the library's notices as the command's own."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A notice that has lost its reader is no reason to stop.
            say(record.getMessage())


def guarded(command: Callable[[], int | None], has_output: bool = True) -> int:
    """Run `command`, and turn each failure that a user can cause into one line and an exit status."""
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
            # Python flushes standard output again as it exits, which would fail again.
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
    """Let Ctrl-C end the process at once. Python's own handler would wait for the device to finish its batch."""
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
