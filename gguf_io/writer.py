"""Writes a GGUF file one tensor at a time, so that it appears whole or not at all."""

import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gguf_io import layout
from gguf_io.errors import FileError
from host_os import remove_abandoned, replace_file

PRIVATE_MODE = 0o600  # Only its owner may read a file with this mode.
_VALUE_TYPES = {np.dtype(code): value_type for value_type, code in layout.SCALAR_FORMATS.items()}


class LazyTensor(NamedTuple):
    """A tensor to write. `shape` counts values; `produce` returns them already encoded as `type`, in any dtype.

    For a tensor that is too large to hold, `produce` returns an iterator over consecutive parts.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    produce: Callable[[], np.ndarray | Iterator[np.ndarray]]

    def parts(self) -> Iterator[np.ndarray]:
        """Produce the tensor, and yield its bytes as flat arrays."""
        produced = self.produce()
        for part in produced if isinstance(produced, Iterator) else [produced]:
            yield np.ascontiguousarray(part).reshape(-1).view(np.uint8)

    @property
    def nbytes(self) -> int:
        return layout.TENSOR_TYPES[layout.TENSOR_TYPE_IDS[self.type]].nbytes(self.shape)


def write(
    path: str | os.PathLike[str], metadata: Mapping[str, Any], tensors: Iterable[LazyTensor], mode: int = 0o666
) -> None:
    """Write a GGUF file, replacing `path` only once all of it is on disk.

    A new file gets `mode`, less the umask. A replaced file keeps its permissions, and a read-only one is an error.

    `metadata` must hold `general.architecture`. Values take the types that llama.cpp expects of most keys: an int is
    a uint32, a float a float32, and a list of ints holds int32. NumPy scalars and arrays keep their own type.
    """
    tensors = list(tensors)
    alignment = int(metadata.get("general.alignment", layout.DEFAULT_ALIGNMENT))
    with atomic_replacement(Path(path), mode) as partial:
        _write_header(partial, metadata, tensors, alignment)
        with partial.open("ab") as file:
            for tensor in tensors:
                _pad(file, alignment)
                _write_tensor(file, tensor)
            _pad(file, alignment)
            file.flush()
            os.fsync(file.fileno())


def _pad(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(layout.padded(file.tell(), alignment) - file.tell()))


def is_read_only(path: Path) -> bool:
    """Return whether a file exists and must not be replaced."""
    if not path.exists():
        return False
    # The mode is checked too, since the superuser has access to a file that was marked read-only.
    has_write_bit = path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return not (has_write_bit and os.access(path, os.W_OK))


@contextmanager
def atomic_replacement(path: Path, mode: int) -> Iterator[Path]:
    """Yield a temporary file beside `path`, and rename it to `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".syclama-{os.urandom(6).hex()}.part"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"{path}: this is a folder or a device; name a file to write")
        if is_read_only(target):
            raise FileError(f"{path}: this file is read-only; make it writable, or name another")
        remove_abandoned(target.parent.glob(".syclama-*.part"))
        # What replaces a file must not be open to more readers than that file, even while it is written.
        opener = functools.partial(os.open, mode=PRIVATE_MODE if target.exists() else mode)
        with open(partial, "xb", opener=opener) as file:  # While it is open, no other process takes it for abandoned.
            yield partial
            if target.exists():
                _copy_permissions(target, partial)
            replace_file(file, target)
    except OSError as error:
        raise FileError(f"{path}: cannot write it: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _copy_permissions(source: Path, target: Path) -> None:
    old = source.stat()
    new = target.stat()
    mode = stat.S_IMODE(old.st_mode)
    if new.st_gid != old.st_gid:
        try:
            shutil.chown(target, group=old.st_gid)
        except OSError:  # The rights of the old group must not pass to another.
            mode &= ~stat.S_IRWXG
    if new.st_uid != old.st_uid:
        with suppress(OSError):  # Only the superuser may give a file away.
            shutil.chown(target, user=old.st_uid)
    if mode != stat.S_IMODE(new.st_mode):  # A file system with no modes, such as FAT, may refuse any change.
        target.chmod(mode)


def _write_header(path: Path, metadata: Mapping[str, Any], tensors: list[LazyTensor], alignment: int) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    writer.data_alignment = alignment
    for key, value in metadata.items():
        if key != "general.architecture":
            python_value, *value_types = _gguf_value(value)
            writer.add_key_value(key, python_value, *map(gguf.GGUFValueType, value_types))
    for tensor in tensors:
        # The library's enum lacks the newest types, and it only writes the number.
        raw_type: Any = layout.TENSOR_TYPE_IDS[tensor.type]
        # Any dtype but uint8 tells the library that the shape counts values and not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _gguf_value(value: Any) -> tuple[Any, ...]:
    """Return the value in plain Python types, then its GGUF type, then for an array the type of its items."""
    if isinstance(value, str):
        return value, layout.STRING
    if isinstance(value, list | tuple):
        if isinstance(value[0], str):
            return value, layout.ARRAY, layout.STRING
        value = np.array(value, {int: np.int32, float: np.float32}.get(type(value[0])))
    elif type(value) is int:
        value = np.int32(value) if value < 0 else np.uint32(value)
    elif type(value) is float:
        value = np.float32(value)
    array = np.asarray(value)
    value_type = _VALUE_TYPES[array.dtype]
    if array.ndim:
        return array.tolist(), layout.ARRAY, value_type
    return array.item(), value_type


def _write_tensor(file: BinaryIO, tensor: LazyTensor) -> None:
    nbytes = sum(file.write(part.data) for part in tensor.parts())
    if nbytes != tensor.nbytes:
        raise ValueError(f"{tensor.name} is {nbytes} bytes; {tensor.type} {tensor.shape} takes {tensor.nbytes}")
