"""Small files that are only ever a saving: any may be missing or damaged, and several processes share them."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

_DIGEST_BYTES = 32


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


class DiskCache:
    """A folder of at most `limit` bytes, from which the files that were used longest ago leave first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._limit = folder, limit

    def _sealed(self, key: str, data: bytes) -> bytes:
        return hashlib.sha256(key.encode() + data).digest() + data

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)
        return stored[_DIGEST_BYTES:] if stored == self._sealed(key, stored[_DIGEST_BYTES:]) else None

    def starting_with(self, prefix: str) -> list[bytes]:
        try:
            keys = sorted(key for key in os.listdir(self.folder) if key.startswith(prefix))
        except OSError:
            return []
        return [data for data in map(self.get, keys) if data]

    def put(self, key: str, data: bytes, durable: bool = False) -> None:
        """A `durable` file outlasts a crash of the machine. Without a folder to write in, nothing is kept."""
        partial = self.folder / f"{key}.{secrets.token_hex(8)}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(self._sealed(key, data))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.folder / key)
        except OSError:
            self.remove(partial.name)
        self._trim()

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / key).unlink()

    def _trim(self) -> None:
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            files = sorted(((e.stat().st_mtime_ns, e.stat().st_size, e.name) for e in entries), reverse=True)
            total = 0
            for _, size, name in files:
                if (total := total + size) > self._limit:
                    self.remove(name)
