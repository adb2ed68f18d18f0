"""What both the files and the devices need of the operating system. It imports nothing else of ours."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path


def cache_folder() -> Path:
    named = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (named if named.is_absolute() else Path.home() / ".cache") / "syclama"


@contextlib.contextmanager
def sole_use(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock `path`. One that dies lets go. Without a folder there is no lock."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield


def remove_abandoned(partial_files: Iterable[Path]) -> None:
    """Remove those that no process is writing. The kernel grants a lease to read only on such a file."""
    for path in partial_files:
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease otherwise ends its holder
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            path.unlink()


def most_open_files() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


@contextlib.contextmanager
def keeping_signal_handlers() -> Iterator[None]:
    """The CPU runtime's compiler takes these signals over as it loads. At the first one, even one that was to be
    ignored, it would put back the handlers that it found, and so drop any that were set since."""
    sigaction, names = ctypes.CDLL(None).sigaction, ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "PIPE", "XFSZ")
    saved = {int(signal.Signals[f"SIG{name}"]): ctypes.create_string_buffer(256) for name in names}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)
