"""Device memory. A buffer is described first and allocated later, so that a plan can count it without a device."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

# Buffers that share an allocation start at multiples of this many bytes.
ALIGNMENT = 256


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} bytes"


class Buffer:
    """`nbytes` of device memory. Its address is 0 until `Device.allocate` has been called on it."""

    def __init__(self, nbytes: int, holds_addresses: bool = False) -> None:
        """Set `holds_addresses` for a table of pointers, through which a kernel may reach any device memory."""
        self.nbytes = nbytes
        self.holds_addresses = holds_addresses
        self.address = 0
        # This keeps the memory alive. Several buffers may share one allocation, which is freed with the last of them.
        self.allocation: Any = None

    def at(self, offset: int) -> "Pointer":
        """Point `offset` bytes into the buffer."""
        return Pointer(self, offset)


class Scratch(Buffer):
    """A temporary buffer between steps of a command graph.

    It is never allocated itself. When the graph runs, an `Arena` slot of the same `kind` takes its place.
    """

    def __init__(self, kind: Hashable, nbytes: int) -> None:
        super().__init__(nbytes)
        self.kind = kind


class MappedBuffer(Buffer):
    """Read-only bytes of a file that is mapped into this process. Only a CPU's kernels can read them in place."""

    in_use: Callable[[], AbstractContextManager[None]]
    """It guards a body that reads the bytes against changes to the file."""

    def attach(self, data: np.ndarray, in_use: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Give the buffer the memory of `data`, in place of an allocation."""
        assert data.nbytes == self.nbytes
        self.address = data.ctypes.data
        self.allocation = data
        self.in_use = in_use


class Pointer(NamedTuple):
    """A byte offset into a buffer. It can be made before the buffer is allocated."""

    buffer: Buffer
    offset: int

    def at(self, offset: int) -> "Pointer":
        """Point `offset` bytes further."""
        return Pointer(self.buffer, self.offset + offset)

    @property
    def address(self) -> int:
        assert self.buffer.address, "the buffer has no memory"
        return self.buffer.address + self.offset


# A place is any location in device memory. A buffer stands for its first byte, and `at(0)` makes either a pointer.
Place = Buffer | Pointer


def wrap_memory(address: int, nbytes: int, owner: object) -> Buffer:
    """Make a buffer for memory that `owner` allocated. The buffer keeps `owner` alive."""
    buffer = Buffer(nbytes)
    buffer.address = address
    buffer.allocation = owner
    return buffer


def footprint(buffers: Iterable[Buffer]) -> int:
    """Count the bytes that allocating `buffers` takes, with their alignment."""
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)


def pack(buffers: Iterable[Buffer], limit: int, gap: int) -> Iterator[tuple[int, list[tuple[Buffer, int]]]]:
    """Group `buffers` in order, with `gap` bytes around each, into allocations of at most `limit` bytes.

    Yield each allocation's size, and its buffers with their offsets.
    """
    size = gap
    members: list[tuple[Buffer, int]] = []
    for buffer in buffers:
        needed = footprint([buffer]) + gap
        if members and size + needed > limit:
            yield size, members
            size = gap
            members = []
        members.append((buffer, size))
        size += needed
    if members:
        yield size, members
