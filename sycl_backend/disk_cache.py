"""A cache of small files, which several processes may share. Any file may be missing or damaged at any time."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

_CHECKSUM_BYTES = 32


def digest(*parts: str) -> str:
    """Hash `parts` into a key that can be a file's name."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


class DiskCache:
    """A folder of at most `limit` bytes, from which the least recently used files are removed first.

    Each entry is one file, named by its key, with a checksum and then the data. No method raises if the disk fails.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self._limit = limit

    def get(self, key: str) -> bytes | None:
        """Return an entry's data, or None if it is missing or damaged."""
        path = self.folder / key
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        # The modification time records the last use.
        with contextlib.suppress(OSError):
            os.utime(path)
        data = stored[_CHECKSUM_BYTES:]
        return data if stored[:_CHECKSUM_BYTES] == _checksum(key, data) else None

    def starting_with(self, prefix: str) -> list[bytes]:
        """Return the data of all entries whose keys start with `prefix`."""
        try:
            keys = sorted(key for key in os.listdir(self.folder) if key.startswith(prefix))
        except OSError:
            return []
        return [data for data in map(self.get, keys) if data]

    def put(self, key: str, data: bytes, durable: bool = False) -> None:
        """Write an entry atomically. A `durable` one is flushed to the disk, so it outlasts a crash of the machine."""
        temporary = self.folder / f"{key}.{secrets.token_hex(8)}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.write(_checksum(key, data) + data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(self.folder / key)
        except OSError:
            self.remove(temporary.name)
        self._evict()

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / key).unlink()

    def _evict(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            newest_first = sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
            total = 0
            for entry in newest_first:
                total += entry.stat().st_size
                if total > self._limit:
                    self.remove(entry.name)
