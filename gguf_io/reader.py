"""Opens a GGUF file by mapping it into memory. Only the header is read until a tensor's bytes are touched."""

import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import host_os
from gguf_io.errors import FileError
from gguf_io.header import HeaderParser, TensorEntry
from gguf_io.parts import part_ending, part_names

Value = TypeVar("Value")
Default = TypeVar("Default")

_TYPE_NAMES = {int: "an integer", float: "a number", str: "a string", bool: "a boolean", list: "an array"}


class _MappedFile:
    """An open file and its mapping. It stays the file that was opened, whatever takes its name later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._n_users = 0
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                raise FileError(f"{path}: this is a folder, not a GGUF file")
            if not stat.S_ISREG(status.st_mode):
                raise FileError(f"{path}: this is not a regular file, so it cannot be mapped")
            if status.st_size == 0:
                raise FileError(f"{path}: the file is empty")
            self._descriptor = host_os.open_to_read(path)
            closer = weakref.finalize(self, os.close, self._descriptor)
            closer.atexit = False
            self.status_at_open = os.fstat(self._descriptor)
            self.contents = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise FileError(f"{path}: {error.strerror}") from error

    def read(self, start: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        done = 0
        try:
            while done < nbytes:
                count = host_os.read_at(self._descriptor, data[done:].data, start + done)
                if count == 0:
                    break
                done += count
        except OSError as error:
            raise FileError(f"{self.path}: {error.strerror}") from error
        if done < nbytes:
            raise FileError(f"{self.path}: the file has been cut short since it was opened")
        return data

    def _was_modified(self, now: os.stat_result) -> bool:
        before = self.status_at_open
        return now.st_size != before.st_size or now.st_mtime_ns != before.st_mtime_ns

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with self._lock:
                self._n_users += 1
                if self._n_users == 1:
                    host_os.hold_off_writers(self._descriptor)
            # Renaming the file or changing its mode moves only ctime, and must not stop a running server.
            if self._was_modified(os.fstat(self._descriptor)):
                raise FileError(f"{self.path}: the file has changed while its weights were in use; load it again")
            yield
        finally:
            with self._lock:
                self._n_users -= 1
                if not self._n_users:
                    host_os.admit_writers(self._descriptor)

    def check_unchanged(self) -> None:
        before = self.status_at_open
        now = os.fstat(self._descriptor)
        # A writer can set mtime back, but not ctime. Unlinking the file also moves ctime, and is harmless.
        was_touched = now.st_ctime_ns != before.st_ctime_ns and now.st_nlink == before.st_nlink
        if self._was_modified(now) or was_touched:
            raise FileError(f"{self.path}: the file has changed since it was opened")


class TensorInfo:
    """One tensor. `shape` is in NumPy's order, row length last; `data` is a read-only flat view of its bytes."""

    def __init__(self, name: str, entry: TensorEntry, file: _MappedFile) -> None:
        self.name = name
        self.type = entry.type
        self.shape = entry.shape
        self.nbytes = entry.nbytes
        self.data = np.frombuffer(file.contents, np.uint8, entry.nbytes, entry.start)
        self._start = entry.start
        self._file = file
        self.path = file.path

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.type}, {self.shape})"

    def read(self, first: int = 0, nbytes: int | None = None) -> np.ndarray:
        """Copy bytes from offset `first` on. If the file was cut short this raises, where touching `data` crashes."""
        if nbytes is None:
            nbytes = self.nbytes - first
        return self._file.read(self._start + first, nbytes)

    def check_unchanged(self) -> None:
        """Raise an error if the tensor's file has been written to since it was opened."""
        self._file.check_unchanged()

    def file_status(self) -> os.stat_result:
        """Return the status that the tensor's file had when it was opened."""
        return self._file.status_at_open

    def file_in_use(self) -> AbstractContextManager[None]:
        """Guard a body that touches `data`: raise if the file has been modified, and have writers wait for its end."""
        return self._file.in_use()

    def advise_random_reads(self) -> None:
        """Tell the system that `data` is read a few scattered rows at a time, so that reading ahead is wasted."""
        host_os.advise_random_reads(self._file.contents, self._start, self.nbytes)

    def request_ranges(self, offsets: np.ndarray, nbytes: int) -> None:
        """Have the system read `nbytes` of `data` from each of the int64 `offsets` on, all at once."""
        starts = np.unique(offsets) + self._start
        misalignments = starts % mmap.PAGESIZE
        ranges = zip((starts - misalignments).tolist(), (misalignments + nbytes).tolist(), strict=True)
        host_os.request_pages(self._file.contents, ranges)

    def release(self) -> None:
        """Take the tensor's pages out of this process's memory. `data` stays valid, and reads them again if used."""
        host_os.release_pages(self._file.contents, self._start, self.nbytes)


class GGUFFile:
    """A model's metadata and tensors. A split model has the path and the metadata of its first part."""

    def __init__(self, path: Path, metadata: Mapping[str, Any], tensors: dict[str, TensorInfo]) -> None:
        self.path = path
        self.metadata = metadata
        self.tensors = tensors

    def check_unchanged(self) -> None:
        """Raise an error if any part of the model has been written to since it was opened."""
        one_per_part = {tensor.path: tensor for tensor in self.tensors.values()}
        for tensor in one_per_part.values():
            tensor.check_unchanged()

    def file_statuses(self) -> list[os.stat_result]:
        """Return the status that each part of the model had when it was opened."""
        one_per_part = {tensor.path: tensor for tensor in self.tensors.values()}
        return [tensor.file_status() for tensor in one_per_part.values()]

    def require(self, key: str, value_type: type[Value]) -> Value:
        """Return the value of `key` as an int, float, str, bool or list."""
        if key not in self.metadata:
            raise FileError(f"{self.path}: key {key} is missing")
        value: Any = self.metadata[key]
        if isinstance(value, np.ndarray):
            value = value.tolist()
        elif value_type is float and type(value) is int:
            value = float(value)
        if type(value) is not value_type:
            raise FileError(
                f"{self.path}: key {key} is {_TYPE_NAMES[type(value)]}, and should be {_TYPE_NAMES[value_type]}"
            )
        return value

    def get(self, key: str, value_type: type[Value], default: Default) -> Value | Default:
        """Return the value of `key` as `require` does, or `default` if the key is missing."""
        return self.require(key, value_type) if key in self.metadata else default


def read(path: str | os.PathLike[str], with_vocabulary: bool = True) -> GGUFFile:
    """Open and validate a GGUF file, or all parts of a split one given the first.

    A mapping lasts as long as any of its tensors or their views. Leaving out the vocabulary empties the lists of
    tokens and merges, which planning does not need.
    """
    return read_parts(Path(path), partial(_read_one, with_vocabulary=with_vocabulary), os.path.exists)


def read_parts(path: Path, read_part: Callable[[Path], GGUFFile], exists: Callable[[Path], bool]) -> GGUFFile:
    """Open a model from its first part on, wherever its parts are."""
    file = read_part(path)
    # A file that was merged from parts keeps the key, with a count of 0.
    count = file.get("split.count", int, 0)
    return _join_parts(file, count, read_part, exists) if count > 1 else file


def _read_one(path: Path, with_vocabulary: bool) -> GGUFFile:
    file = _MappedFile(path)
    metadata, entries = HeaderParser(path, file.contents).parse(with_vocabulary)
    return GGUFFile(path, metadata, {name: TensorInfo(name, entry, file) for name, entry in entries.items()})


def _join_parts(
    first: GGUFFile, count: int, read_part: Callable[[Path], GGUFFile], exists: Callable[[Path], bool]
) -> GGUFFile:
    paths = _part_paths(first, count)
    n_tensors = first.require("split.tensors.count", int)
    tensors = dict(first.tensors)
    for index, path in enumerate(paths[1:], 1):
        if not exists(path):
            raise FileError(f"{path}: part {index + 1} of {count} is missing; put all parts in one folder")
        part = read_part(path)
        split_keys = [part.get(key, int, None) for key in ("split.no", "split.count", "split.tensors.count")]
        if split_keys != [index, count, n_tensors]:
            raise FileError(f"{path}: this is not part {index + 1} of the model that {first.path.name} starts")
        for name in part.tensors:
            if name in tensors:
                raise FileError(f"{path}: tensor {name} is also in an earlier part; the parts do not belong together")
        tensors |= part.tensors
    if len(tensors) != n_tensors:
        raise FileError(
            f"{first.path}: the {count} parts hold {len(tensors)} tensors, and the model has {n_tensors}; "
            "the parts do not belong together"
        )
    return GGUFFile(first.path, first.metadata, tensors)


def _part_paths(first: GGUFFile, count: int) -> list[Path]:
    path = first.path
    ending = part_ending(1, count)
    index = first.require("split.no", int)
    if index != 0:
        raise FileError(f"{path}: this is part {index + 1} of {count}; give the first, whose name ends in {ending}")
    names = part_names(path.name)
    if len(names) != count or names[0] != path.name:
        raise FileError(f"{path}: this is the first of {count} parts, so its name must end in {ending}")
    return [path.with_name(name) for name in names]
