"""The latest changes to a prefix folder, so that other processes can follow them without listing it again.

The files themselves are the truth. A process that cannot follow the journal, for whatever reason, lists the folder.
"""

import os
import secrets
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from syclama.runtime.prefix_folder.entry import BLOCK_BYTES, Entry, open_private

_NAME = "journal"
_CHECKSUM_BYTES = 4
_HEADER = struct.Struct("<16sQ?")  # These are the first three fields of `Journal`.
_CHANGE = struct.Struct("<16s16sQ?")  # These are an entry's fields, and whether it was added.
_MAX_CHANGES = (BLOCK_BYTES - _CHECKSUM_BYTES - _HEADER.size) // _CHANGE.size


class Change(NamedTuple):
    """An entry was added or deleted."""

    entry: Entry
    is_added: bool


class Journal(NamedTuple):
    """The file's contents. It is always one block long, and is overwritten in place, which needs no free space."""

    epoch: bytes  # A writer picks a new one to make all others list the folder.
    n_changes: int  # This counts all changes of the epoch.
    is_open: bool  # A writer is at work. If the lock is free all the same, that writer was killed.
    latest: bytes  # These are the last `_MAX_CHANGES` changes at most, packed, oldest first.

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(16), 0, False, b"")

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return None if the file is missing or damaged, or was read in the middle of a write."""
        try:
            with open(folder / _NAME, "rb", buffering=0, opener=open_private) as file:
                data = file.read(BLOCK_BYTES)
        except OSError:
            return None
        body = data[_CHECKSUM_BYTES:]
        if len(data) != BLOCK_BYTES or data[:_CHECKSUM_BYTES] != _checksum(body):
            return None
        epoch, n_changes, is_open = _HEADER.unpack_from(body)
        return cls(epoch, n_changes, is_open, body[_HEADER.size :][: min(n_changes, _MAX_CHANGES) * _CHANGE.size])

    def write(self, folder: Path) -> None:
        body = _HEADER.pack(self.epoch, self.n_changes, self.is_open) + self.latest
        body = body.ljust(BLOCK_BYTES - _CHECKSUM_BYTES, b"\0")
        flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
        with open(open_private(str(folder / _NAME), flags), "wb") as file:
            file.write(_checksum(body) + body)

    def closed_with(self, changes: Sequence[Change]) -> "Journal":
        latest = self.latest + b"".join(_CHANGE.pack(*entry, is_added) for entry, is_added in changes)
        return Journal(self.epoch, self.n_changes + len(changes), False, latest[-_MAX_CHANGES * _CHANGE.size :])

    def changes_since(self, earlier: "Journal") -> list[Change] | None:
        """Return None if the journal does not reach back that far."""
        n_new = self.n_changes - earlier.n_changes
        if self.epoch != earlier.epoch or not 0 <= n_new <= _MAX_CHANGES:
            return None
        rows = _CHANGE.iter_unpack(self.latest[len(self.latest) - n_new * _CHANGE.size :])
        return [Change(Entry(key, parent, n_bytes), is_added) for key, parent, n_bytes, is_added in rows]


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")
