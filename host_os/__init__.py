"""Everything that depends on the operating system.

linux.py and windows.py define the same names, and this package exports those of the system that it runs on. It imports
nothing else of syclama.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    from host_os.windows import *
else:
    from host_os.linux import *

HUGE_PAGE = 2 << 20


def cache_folder() -> Path:
    """Return the folder for fetched models, built kernels and tuning results.

    It is ~/.cache/syclama on Linux and %LOCALAPPDATA%\\syclama on Windows. XDG_CACHE_HOME moves it on both.
    """
    for variable in CACHE_VARIABLES:
        parent = Path(os.environ.get(variable, ""))
        # The XDG specification says to ignore a relative path.
        if parent.is_absolute():
            return parent / "syclama"
    import platformdirs

    return platformdirs.user_cache_path("syclama", appauthor=False, opinion=False)


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Wait until no other process holds the lock file `path`, and hold it. A process that dies releases it.

    If the file cannot be made, as in a read-only folder, the body runs without a lock.
    """
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path))
        yield
