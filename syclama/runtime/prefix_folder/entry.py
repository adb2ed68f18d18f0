"""One entry of a prefix folder: its file's name, header and checksum. docs/prompt-cache.md describes the format."""

import os
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from gguf_io.writer import PRIVATE_MODE

KEY_BYTES = 16
NO_PARENT = bytes(KEY_BYTES)
BLOCK_BYTES = 4096  # File systems give a file whole blocks, and most have blocks of this size.

_MAGIC = b"SYCLPRFX"
_VERSION = 1
# The header has the magic, the version, the label's length, both keys, `n_bytes`, and two CRC-32s.
_HEADER = struct.Struct("<8sII16s16sQII")
_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})-(0|[1-9][0-9]{0,17})\.kv")


class DamagedEntryError(Exception):
    """A file is not what this version of syclama wrote under its name."""


class Entry(NamedTuple):
    """What a file's name says. Listing the folder thus gives every chain, without opening a file."""

    key: bytes
    parent: bytes
    n_bytes: int  # This counts the label and the contents.

    @property
    def name(self) -> str:
        return f"{self.key.hex()}-{self.parent.hex()}-{self.n_bytes}.kv"

    @property
    def file_bytes(self) -> int:
        return _HEADER.size + self.n_bytes

    @property
    def disk_bytes(self) -> int:
        return whole_blocks(self.file_bytes)


def whole_blocks(n_bytes: int) -> int:
    return -(-n_bytes // BLOCK_BYTES) * BLOCK_BYTES


def parse_name(name: str) -> Entry | None:
    match = _NAME.fullmatch(name)
    if not match:
        return None
    return Entry(bytes.fromhex(match[1]), bytes.fromhex(match[2]), int(match[3]))


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that follows no link, and lets only the owner read a new file."""
    descriptor = os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), PRIVATE_MODE)
    try:
        # A umask can take the owner's own permissions away.
        if flags & os.O_CREAT and os.fstat(descriptor).st_mode & PRIVATE_MODE != PRIVATE_MODE:
            os.chmod(path, PRIVATE_MODE)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _header(entry: Entry, label: bytes, checksum: int) -> bytes:
    return _HEADER.pack(
        _MAGIC, _VERSION, len(label), entry.key, entry.parent, entry.n_bytes, zlib.crc32(label), checksum
    )


def write_entry(path: Path, entry: Entry, label: bytes, parts: Sequence[np.ndarray]) -> None:
    """Write a new file. It is not synced to the disk, since the checksums catch what a power cut leaves."""
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    with open(path, "xb", opener=open_private) as file:
        file.write(_header(entry, label, checksum) + label)
        for part in parts:
            file.write(part.data)


def _read_start(file: BinaryIO, entry: Entry) -> tuple[bytes, int]:
    """Read and check the header and the label. Return the label, and the checksum that the contents must have."""
    header = file.read(_HEADER.size)
    if len(header) != _HEADER.size or os.fstat(file.fileno()).st_size != entry.file_bytes:
        raise DamagedEntryError
    _, _, n_label_bytes, *_, checksum = _HEADER.unpack(header)
    label = file.read(min(n_label_bytes, entry.n_bytes))
    if header != _header(entry, label, checksum):
        raise DamagedEntryError
    return label, checksum


def read_label(path: Path, entry: Entry) -> bytes:
    with open(path, "rb", opener=open_private) as file:
        return _read_start(file, entry)[0]


def read_contents(path: Path, entry: Entry) -> np.ndarray:
    """Return the contents as uint8 [bytes], if the file is exactly what was written under this name."""
    with open(path, "rb", opener=open_private) as file:
        label, checksum = _read_start(file, entry)
        contents = np.empty(entry.n_bytes - len(label), np.uint8)
        n_read = file.readinto(contents.data)
    if n_read != contents.size or zlib.crc32(contents.data) != checksum:
        raise DamagedEntryError
    return contents
