"""Parses a GGUF header, and checks every count and length before it is used.

A file has, in order: the magic number, the version, the numbers of tensors and of keys, the keys with their values,
an entry for each tensor, padding, and the tensors' data. All numbers are little-endian.
"""

import mmap
import re
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gguf_io import layout
from gguf_io.errors import FileError, UnsupportedFileError

# These limits are far above any real model, and low enough that a damaged length costs little time or memory.
MAX_HEADER_BYTES = 256 << 20
MAX_COUNT = 1 << 22
MAX_NAME_BYTES = 1024

_LENGTH = struct.Struct("<Q")
_VOCABULARY_KEYS = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")
_SHORT_STRING_BYTES = 48
_STRINGS_PER_MATCH = 256


@cache
def _short_strings() -> re.Pattern[bytes]:
    """Return a pattern for `_STRINGS_PER_MATCH` short strings, which passes them much faster than a loop."""
    strings = (re.escape(_LENGTH.pack(length)) + b".{%d}" % length for length in range(_SHORT_STRING_BYTES))
    return re.compile(b"(?:%b){%d}" % (b"|".join(strings), _STRINGS_PER_MATCH), re.DOTALL)


class TensorEntry(NamedTuple):
    """What the header says of a tensor. `shape` is in NumPy's order, and `start` is an offset in bytes."""

    type: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


class HeaderParser:
    """Reads one header from front to back. Each `_read` method advances the position."""

    def __init__(
        self,
        path: Path,
        contents: mmap.mmap | bytearray,
        file_size: int = 0,
        fetch: Callable[[int], None] | None = None,
    ) -> None:
        """`contents` is the whole file, or else the start of one of `file_size`, which `fetch` extends to a length."""
        self._path = path
        self._contents = contents
        self._file_size = file_size if fetch else len(contents)
        self._fetch = fetch
        self._position = 0
        self._limit = min(len(contents), MAX_HEADER_BYTES)
        self._current_item = "the header"  # Error messages name what was being read.

    def parse(self, with_vocabulary: bool = True) -> tuple[dict[str, Any], dict[str, TensorEntry]]:
        """Return the metadata and the tensors, whose offsets count from the start of the file.

        Unless it is `with_vocabulary`, the lists of tokens and merges are empty. They are most of a header.
        """
        self._check_signature()
        n_tensors = self._read_count("tensors")
        n_keys = self._read_count("keys")
        metadata = self._read_metadata(n_keys, with_vocabulary)
        alignment = metadata.get("general.alignment", layout.DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self._error("general.alignment is not a power of two")
        tensors = self._read_tensor_entries(n_tensors)
        return metadata, self._with_file_offsets(tensors, alignment)

    def _error(self, message: str) -> FileError:
        return FileError(f"{self._path}: {message}")

    def _unsupported_error(self, message: str) -> FileError:
        return UnsupportedFileError(f"{self._path}: {message}")

    def _reach(self, end: int) -> int:
        """Make the bytes up to `end` readable, if the header may be that long. Return the new limit."""
        if not self._fetch or end > min(self._file_size, MAX_HEADER_BYTES):
            raise self._overrun_error()
        self._fetch(end)
        self._limit = min(len(self._contents), MAX_HEADER_BYTES)
        return self._limit

    def _overrun_error(self) -> FileError:
        if self._file_size <= MAX_HEADER_BYTES:
            return self._error(f"the file ends inside {self._current_item}; it is truncated or damaged")
        return self._error(
            f"{self._current_item} takes the header past {MAX_HEADER_BYTES >> 20} MiB; the file is damaged"
        )

    def _check_signature(self) -> None:
        if self._fetch and self._file_size:
            self._reach(1)
        if self._contents[: len(layout.MAGIC)] != layout.MAGIC:
            raise self._error(f"not a GGUF file: it starts with {bytes(self._contents[:8])!r}")
        self._position = len(layout.MAGIC)
        version = self._read_bytes(4)
        if int.from_bytes(version, "big") in layout.VERSIONS:
            raise self._unsupported_error("this GGUF file is big-endian; get a little-endian one")
        number = int.from_bytes(version, "little")
        if number not in layout.VERSIONS:
            raise self._unsupported_error(f"GGUF version {number} is not supported; versions 2 and 3 are")

    def _read_bytes(self, size: int) -> bytes:
        start = self._position
        self._position += size
        if self._position > self._limit:
            self._reach(self._position)
        return bytes(self._contents[start : self._position])

    def _read_scalar(self, code: str) -> Any:
        """Read one number. `code` is its format character in `struct`: "I" for 32 bits, or "Q" for 64."""
        data = self._read_bytes(struct.calcsize("<" + code))
        return struct.unpack("<" + code, data)[0]

    def _read_count(self, noun: str) -> int:
        count = self._read_scalar("Q")
        if count > MAX_COUNT:
            raise self._error(f"{self._current_item} claims {count} {noun}; the file is damaged")
        return count

    def _read_name(self) -> str:
        length = self._read_scalar("Q")
        if not 0 < length <= MAX_NAME_BYTES:
            raise self._error(f"{self._current_item} holds a name of {length} bytes; the file is damaged")
        return self._read_bytes(length).decode(errors="replace")

    def _read_strings(self, count: int) -> list[str]:
        # Vocabularies make this loop most of the time that opening a file takes, so it calls no methods of ours.
        contents = self._contents
        limit = self._limit
        length_at = _LENGTH.unpack_from
        end = self._position
        strings = []
        for _ in range(count):
            start = end + 8
            if start > limit:
                limit = self._reach(start)
            end = start + length_at(contents, end)[0]
            if end > limit:
                limit = self._reach(end)
            strings.append(contents[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _skip_strings(self, count: int) -> None:
        n_matches, n_others = divmod(count, _STRINGS_PER_MATCH)
        for _ in range(n_matches):
            if match := _short_strings().match(self._contents, self._position, self._limit):
                self._position = match.end()
            else:
                self._read_strings(_STRINGS_PER_MATCH)
        self._read_strings(n_others)

    def _scalar_format(self, value_type: int) -> str:
        if value_type not in layout.SCALAR_FORMATS:
            raise self._unsupported_error(f"{self._current_item} has the unsupported value type {value_type}")
        return layout.SCALAR_FORMATS[value_type]

    def _read_value(self, skips_strings: bool) -> Any:
        value_type = self._read_scalar("I")
        if value_type == layout.STRING:
            return self._read_strings(1)[0]
        if value_type != layout.ARRAY:
            return self._read_scalar(self._scalar_format(value_type))
        item_type = self._read_scalar("I")
        count = self._read_count("items")
        if item_type == layout.STRING and skips_strings:
            self._skip_strings(count)
            return []
        if item_type == layout.STRING:
            return self._read_strings(count)
        dtype = np.dtype("<" + self._scalar_format(item_type))
        return np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype)

    def _read_metadata(self, count: int, with_vocabulary: bool) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(count):
            self._current_item = "the metadata"
            key = self._read_name()
            if key in metadata:
                raise self._error(f"key {key} appears twice")
            self._current_item = f"key {key}"
            metadata[key] = self._read_value(skips_strings=key in _VOCABULARY_KEYS and not with_vocabulary)
        return metadata

    def _read_tensor_entries(self, count: int) -> dict[str, TensorEntry]:
        tensors: dict[str, TensorEntry] = {}
        for _ in range(count):
            self._current_item = "the list of tensors"
            name = self._read_name()
            if name in tensors:
                raise self._error(f"tensor {name} appears twice")
            tensors[name] = self._read_tensor_entry(name)
        return tensors

    def _read_tensor_entry(self, name: str) -> TensorEntry:
        n_dimensions = self._read_scalar("I")
        if not 1 <= n_dimensions <= layout.MAX_DIMENSIONS:
            raise self._error(
                f"tensor {name} has {n_dimensions} dimensions, and GGUF allows 1 to {layout.MAX_DIMENSIONS}"
            )
        # GGUF lists the length of a row first, and NumPy lists it last.
        shape = struct.unpack(f"<{n_dimensions}Q", self._read_bytes(8 * n_dimensions))[::-1]
        type_id = self._read_scalar("I")
        offset = self._read_scalar("Q")
        if 0 in shape:
            raise self._error(f"tensor {name} has a zero dimension: {shape}")
        if type_id not in layout.TENSOR_TYPES:
            raise self._unsupported_error(f"tensor {name} has the unknown type {type_id}")
        tensor_type = layout.TENSOR_TYPES[type_id]
        if shape[-1] % tensor_type.block_length:
            raise self._error(
                f"tensor {name} has rows of {shape[-1]} values, "
                f"and {tensor_type.name} needs a multiple of {tensor_type.block_length}"
            )
        return TensorEntry(tensor_type.name, shape, offset, tensor_type.nbytes(shape))

    def _with_file_offsets(self, tensors: dict[str, TensorEntry], alignment: int) -> dict[str, TensorEntry]:
        """Make the offsets, which count from the start of the data, count from the start of the file. Check them."""
        data_start = layout.padded(self._position, alignment)
        placed = {name: entry._replace(start=data_start + entry.start) for name, entry in tensors.items()}
        end = data_start
        for name, entry in sorted(placed.items(), key=lambda item: item[1].start):
            if entry.start % alignment:
                raise self._error(f"tensor {name} is not aligned to {alignment} bytes; the file is damaged")
            if entry.start < end:
                raise self._error(f"tensor {name} overlaps the one before it; the file is damaged")
            end = entry.start + entry.nbytes
            if end > self._file_size:
                raise self._error(
                    f"tensor {name} of shape {entry.shape} ends at byte {end}, and the file has {self._file_size}; "
                    "it is truncated or damaged"
                )
        return placed
