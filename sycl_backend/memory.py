"""Device memory. A buffer is described first and backed later, so that a plan can count it without a device."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

ALIGNMENT = 256


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def format_bytes(count: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count} bytes"


class Buffer:
    """`nbytes` of device memory, with an address once `Device.allocate` has backed it."""

    def __init__(self, nbytes: int, holds_addresses: bool = False) -> None:
        """A kernel that gets a buffer that `holds_addresses` may reach any of the device's memory through it."""
        self.nbytes, self.holds_addresses = nbytes, holds_addresses
        self.address = 0
        self.allocation: Any = None  # shared with its neighbours, and freed with the last of them

    def at(self, offset: int) -> "Pointer":
        return Pointer(self, offset)


class Scratch(Buffer):
    """Memory that a recording needs between two of its steps. An arena's slot of the same `kind` stands in for it."""

    def __init__(self, kind: Hashable, nbytes: int) -> None:
        super().__init__(nbytes)
        self.kind = kind


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int

    def at(self, offset: int) -> "Pointer":
        return Pointer(self.buffer, self.offset + offset)

    @property
    def address(self) -> int:
        assert self.buffer.address, "the buffer has no memory"
        return self.buffer.address + self.offset


Place = Buffer | Pointer


def wrap_memory(address: int, nbytes: int, owner: object) -> Buffer:
    buffer = Buffer(nbytes)
    buffer.address, buffer.allocation = address, owner
    return buffer


def footprint(buffers: Iterable[Buffer]) -> int:
    """The bytes that allocating `buffers` takes."""
    return sum(round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers)


def pack(buffers: Iterable[Buffer], limit: int, gap: int) -> Iterator[tuple[int, list[tuple[Buffer, int]]]]:
    """Share out `buffers`, `gap` bytes apart, among allocations of at most `limit`: each one's size and offsets."""
    size, members = gap, list[tuple[Buffer, int]]()
    for buffer in buffers:
        step = footprint([buffer]) + gap
        if members and size + step > limit:
            yield size, members
            size, members = gap, []
        members.append((buffer, size))
        size += step
    if members:
        yield size, members
