"""A GGUF file, mapped into memory: only the header is read until a tensor's bytes are touched."""

import mmap
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gguf_io.errors import FileError
from gguf_io.header import HeaderParser, TensorEntry

Kind = TypeVar("Kind")
Default = TypeVar("Default")

_KIND_NAMES = {int: "an integer", float: "a number", str: "a string", bool: "a boolean", list: "an array"}


class TensorInfo:
    """One tensor. `shape` is in NumPy's order, row length last; `data` is a read-only flat view of its bytes."""

    def __init__(self, name: str, entry: TensorEntry, contents: mmap.mmap) -> None:
        self.name = name
        self.type = entry.type
        self.shape = entry.shape
        self.nbytes = entry.nbytes
        self.data = np.frombuffer(contents, np.uint8, entry.nbytes, entry.start)
        self._start = entry.start
        self._contents = contents

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.type}, {self.shape})"

    def release(self) -> None:
        """Take the tensor's pages out of this process's memory. `data` stays valid, and reads them again if used."""
        lead = self._start % mmap.PAGESIZE
        self._contents.madvise(mmap.MADV_DONTNEED, self._start - lead, lead + self.nbytes)


class GGUFFile:
    def __init__(self, path: Path, metadata: Mapping[str, Any], tensors: dict[str, TensorInfo]) -> None:
        self.path = path
        self.metadata = metadata
        self.tensors = tensors

    def require(self, key: str, kind: type[Kind]) -> Kind:
        """The value of `key` as an int, float, str, bool or list."""
        if key not in self.metadata:
            raise FileError(f"{self.path}: key {key} is missing")
        value: Any = self.metadata[key]
        if isinstance(value, np.ndarray):
            value = value.tolist()
        elif kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise FileError(f"{self.path}: key {key} is {_KIND_NAMES[type(value)]}, and should be {_KIND_NAMES[kind]}")
        return value

    def get(self, key: str, kind: type[Kind], default: Default) -> Kind | Default:
        """Like `require`, but a missing key gives `default`."""
        return self.require(key, kind) if key in self.metadata else default


def read(path: str | os.PathLike[str]) -> GGUFFile:
    """Open and validate a GGUF file. The mapping lasts as long as any of its tensors or their views."""
    path = Path(path)
    contents = _map(path)
    metadata, entries = HeaderParser(path, contents).parse()
    return GGUFFile(path, metadata, {name: TensorInfo(name, entry, contents) for name, entry in entries.items()})


def _map(path: Path) -> mmap.mmap:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{path}: this is a folder, not a GGUF file")
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path}: this is not a regular file, so it cannot be mapped")
        if status.st_size == 0:
            raise FileError(f"{path}: the file is empty")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
