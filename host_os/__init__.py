"""What both the files and the devices need of the operating system. It imports nothing else of ours."""

import contextlib
import fcntl
import os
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
