"""The cpu family's way to run launches: all of them in one, as tape.cl describes."""

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sycl_backend.command_graph import Argument, Launch
from sycl_backend.commands import Event, Invocation
from sycl_backend.device import Device
from sycl_backend.memory import Pointer
from sycl_backend.source import Parameter

_COUNTER_INTS = 96


def _word(parameter: Parameter, value: Argument) -> int:
    if isinstance(value, Pointer):
        return value.address
    if parameter.declaration == "float":
        return int.from_bytes(struct.pack("<f", value), "little")
    return int(value or 0)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def cut_tickets(tasks: int, grain: int, workers: int) -> tuple[tuple[int, int], ...]:
    """Ranges of tasks. Long ones come first, to stream memory; short ones last, so that workers end together."""
    ranges, first = [], 0
    while first < tasks:
        size = max(grain, (tasks - first) // (2 * workers)) if grain else 1
        ranges.append((first, min(first + size, tasks)))
        first += size
    return tuple(ranges)


class Tape:
    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device, self._launches = device, launches
        self._program = device.programs.containing(launch.kernel for launch in launches)
        words: list[int] = []
        tickets: list[tuple[int, int, int, int]] = []
        after, self._first_tickets = 0, []
        for launch in launches:
            after = after if launch.independent else len(tickets)
            self._first_tickets.append(len(tickets))
            ranges = cut_tickets(launch.tasks, launch.grain, device.hardware.compute_units)
            tickets += [(len(words), first, end, after) for first, end in ranges]
            words.append(self._program.numbers[launch.kernel])
            words += [_word(p, launch.arguments[p.name]) for p in launch.kernel.parameters]
        # The CPU device shares this process's address space, so the tape stays in host arrays.
        self._tables = np.zeros(_COUNTER_INTS, np.int32), np.array(tickets, np.int32), np.array(words, np.int64)
        self._cycles = np.zeros(len(tickets) + 1, np.int64)
        addresses = [table.ctypes.data for table in self._tables] + [self._cycles.ctypes.data if device.profile else 0]
        values = [*map(ctypes.c_uint64, addresses), ctypes.c_int(len(tickets))]
        self._workers = min(device.hardware.compute_units, len(tickets))
        self._calls = [
            device.commands.bind(Invocation(self._program.built, self._program.entry, values, self._workers, 1))
        ]

    def submit(self) -> Event:
        event = self._device.commands.submit(self._calls)
        if profile := self._device.profile:
            event.wait()
            profile.tickets.append((self._tables[1][:, 3], self._cycles[:-1].copy()))
            shares = np.add.reduceat(self._cycles[:-1], self._first_tickets) / (self._cycles[-1] * self._workers)
            profile.add_event(event, zip((launch.kernel.name for launch in self._launches), shares, strict=True))
        return event
