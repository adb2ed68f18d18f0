"""What the processes on one prefix folder share: a private directory, a lock and their size limits."""

import os
import re
import secrets
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import filelock

from gguf_io.writer import PRIVATE_MODE

_PRIVATE_FOLDER_MODE = 0o700
_LIMIT_NAME = re.compile(r"limit-([0-9]{1,30})-[0-9a-f]{16}\.lock")


class ForeignFolderError(OSError):
    """The directory of entries is not the user's own, so others could read it or plant entries in it."""


def make_folder(path: Path) -> None:
    """Make a folder that only its owner can read. One that exists keeps its permissions."""
    with suppress(FileExistsError):
        path.mkdir(_PRIVATE_FOLDER_MODE)
        path.chmod(_PRIVATE_FOLDER_MODE)


def require_private(path: Path) -> None:
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        raise ForeignFolderError(f"{path.name} in it is a link or a file")
    if sys.platform != "win32":
        if status.st_uid != os.geteuid():
            raise ForeignFolderError(f"{path.name} in it belongs to another user")
        # If the owner has taken their own right to write away, it stays so.
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & _PRIVATE_FOLDER_MODE)


def file_lock(path: Path) -> filelock.BaseFileLock:
    """The system frees such a lock when its process dies, however that happens."""
    return filelock.FileLock(path, mode=PRIVATE_MODE, thread_local=False)


class Limits:
    """Each writer keeps a file locked whose name has its size limit. The smallest limit of a living writer holds.

    All but `withdraw` need the folder's lock.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._name = f"limit-{max_bytes}-{secrets.token_hex(8)}.lock"
        self._lock = file_lock(folder / self._name)
        self._others: dict[str, int] = {}

    def update(self, names: set[str]) -> bool:
        """Take in a listing of the folder, and announce our own limit if it is not there. Return whether it was."""
        was_announced = self._name in names
        if not was_announced:
            self._lock.release()
            self._lock.acquire(timeout=0)
        matches = [_LIMIT_NAME.fullmatch(name) for name in names if name.startswith("limit-") and name != self._name]
        self._others = {match[0]: int(match[1]) for match in matches if match}
        self._forget_dead(list(self._others))
        return was_announced

    def smallest(self) -> int:
        self._forget_dead([name for name, limit in self._others.items() if limit < self._max_bytes])
        return min([self._max_bytes, *self._others.values()])

    def withdraw(self) -> None:
        with suppress(OSError):
            self._lock.release()
            (self._folder / self._name).unlink()

    def _forget_dead(self, names: Iterable[str]) -> None:
        for name in names:
            path = self._folder / name
            if path.is_file() and not path.is_symlink():
                try:
                    with file_lock(path).acquire(timeout=0):
                        pass
                except filelock.Timeout:
                    continue
                with suppress(OSError):  # Its owner may be deleting it at this moment.
                    path.unlink()
            del self._others[name]
