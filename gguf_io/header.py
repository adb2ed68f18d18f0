"""Parsing a GGUF header, with every count and length checked before it is believed."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gguf_io import layout
from gguf_io.errors import FileError, UnsupportedFileError

# Far above any real model, and low enough that a damaged length in a large file costs little time or memory.
MAX_HEADER_BYTES = 256 << 20
MAX_COUNT = 1 << 22
MAX_NAME_BYTES = 1024

_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    type: str
    shape: tuple[int, ...]
    start: int
    nbytes: int


class HeaderParser:
    def __init__(self, path: Path, contents: mmap.mmap) -> None:
        self._path = path
        self._contents = contents
        self._position = 0
        self._limit = min(len(contents), MAX_HEADER_BYTES)
        self._subject = "the header"

    def parse(self) -> tuple[dict[str, Any], dict[str, TensorEntry]]:
        """The metadata and the tensors, whose starts count from the start of the file."""
        self._check_signature()
        n_tensors = self._count("tensors")
        metadata = self._metadata(self._count("keys"))
        alignment = metadata.get("general.alignment", layout.DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise self._fault("general.alignment is not a power of two")
        return metadata, self._place(self._tensors(n_tensors), alignment)

    def _fault(self, fault: str) -> FileError:
        return FileError(f"{self._path}: {fault}")

    def _unsupported(self, fault: str) -> FileError:
        return UnsupportedFileError(f"{self._path}: {fault}")

    def _overrun(self) -> FileError:
        if self._limit == len(self._contents):
            return self._fault(f"the file ends inside {self._subject}; it is truncated or damaged")
        return self._fault(f"{self._subject} takes the header past {MAX_HEADER_BYTES >> 20} MiB; the file is damaged")

    def _check_signature(self) -> None:
        if self._contents[: len(layout.MAGIC)] != layout.MAGIC:
            raise self._fault(f"not a GGUF file: it starts with {self._contents[:8]!r}")
        self._position = len(layout.MAGIC)
        version = self._bytes(4)
        if int.from_bytes(version, "big") in layout.VERSIONS:
            raise self._unsupported("this GGUF file is big-endian; get a little-endian one")
        if (number := int.from_bytes(version, "little")) not in layout.VERSIONS:
            raise self._unsupported(f"GGUF version {number} is not supported; versions 2 and 3 are")

    def _bytes(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._limit:
            raise self._overrun()
        return self._contents[start : self._position]

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._bytes(struct.calcsize("<" + code)))[0]

    def _count(self, things: str) -> int:
        count = self._scalar("Q")
        if count > MAX_COUNT:
            raise self._fault(f"{self._subject} claims {count} {things}; the file is damaged")
        return count

    def _name(self) -> str:
        length = self._scalar("Q")
        if not 0 < length <= MAX_NAME_BYTES:
            raise self._fault(f"{self._subject} holds a name of {length} bytes; the file is damaged")
        return self._bytes(length).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        # Vocabularies make this loop most of the time that opening a file takes, so it calls no methods of ours.
        contents, limit, end, length_at = self._contents, self._limit, self._position, _LENGTH.unpack_from
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length_at(contents, end)[0]
                if end > limit:
                    raise self._overrun()
                strings.append(contents[start:end].decode("utf-8", "replace"))
        except struct.error:
            raise self._overrun() from None
        self._position = end
        return strings

    def _scalar_format(self, value_type: int) -> str:
        if value_type not in layout.SCALAR_FORMATS:
            raise self._unsupported(f"{self._subject} has the unsupported value type {value_type}")
        return layout.SCALAR_FORMATS[value_type]

    def _value(self) -> Any:
        value_type = self._scalar("I")
        if value_type == layout.STRING:
            return self._strings(1)[0]
        if value_type != layout.ARRAY:
            return self._scalar(self._scalar_format(value_type))
        item_type, count = self._scalar("I"), self._count("items")
        if item_type == layout.STRING:
            return self._strings(count)
        dtype = np.dtype("<" + self._scalar_format(item_type))
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _metadata(self, count: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(count):
            self._subject = "the metadata"
            key = self._name()
            if key in metadata:
                raise self._fault(f"key {key} appears twice")
            self._subject = f"key {key}"
            metadata[key] = self._value()
        return metadata

    def _tensors(self, count: int) -> dict[str, TensorEntry]:
        tensors: dict[str, TensorEntry] = {}
        for _ in range(count):
            self._subject = "the list of tensors"
            name = self._name()
            if name in tensors:
                raise self._fault(f"tensor {name} appears twice")
            tensors[name] = self._tensor(name)
        return tensors

    def _tensor(self, name: str) -> TensorEntry:
        rank = self._scalar("I")
        if not 1 <= rank <= layout.MAX_DIMENSIONS:
            raise self._fault(f"tensor {name} has {rank} dimensions, and GGUF allows 1 to {layout.MAX_DIMENSIONS}")
        shape = struct.unpack(f"<{rank}Q", self._bytes(8 * rank))[::-1]
        type_id, offset = self._scalar("I"), self._scalar("Q")
        if 0 in shape:
            raise self._fault(f"tensor {name} has a zero dimension: {shape}")
        if type_id not in layout.TENSOR_TYPES:
            raise self._unsupported(f"tensor {name} has the unknown type {type_id}")
        tensor_type = layout.TENSOR_TYPES[type_id]
        if shape[-1] % tensor_type.block_length:
            raise self._fault(
                f"tensor {name} has rows of {shape[-1]} values, "
                f"and {tensor_type.name} needs a multiple of {tensor_type.block_length}"
            )
        return TensorEntry(tensor_type.name, shape, offset, tensor_type.nbytes(shape))

    def _place(self, tensors: dict[str, TensorEntry], alignment: int) -> dict[str, TensorEntry]:
        data_start = layout.padded(self._position, alignment)
        placed = {name: entry._replace(start=data_start + entry.start) for name, entry in tensors.items()}
        end = data_start
        for name, entry in sorted(placed.items(), key=lambda item: item[1].start):
            if entry.start % alignment:
                raise self._fault(f"tensor {name} is not aligned to {alignment} bytes; the file is damaged")
            if entry.start < end:
                raise self._fault(f"tensor {name} overlaps the one before it; the file is damaged")
            end = entry.start + entry.nbytes
            if end > len(self._contents):
                raise self._fault(
                    f"tensor {name} of shape {entry.shape} ends at byte {end}, and the file has {len(self._contents)}; "
                    "it is truncated or damaged"
                )
        return placed
