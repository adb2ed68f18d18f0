"""Runs a list of launches of CPU kernels in one OpenCL launch, since a launch costs more than most kernels do.

The list is encoded as two tables, the "tape", which the kernel in tape.cl interprets with one worker for each core:

- `words` has, for each launch, the index of its kernel and then its arguments, as 64-bit integers.
- `tickets` has the units of work that the workers draw in order. Each is a range of the tasks of one launch.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sycl_backend.command_graph import Argument, Launch
from sycl_backend.commands import Event, Invocation, Scalar
from sycl_backend.device import Device
from sycl_backend.memory import Pointer
from sycl_backend.profile import Profile
from sycl_backend.source import Parameter

# tape.cl keeps three counters, 32 ints apart.
_COUNTER_INTS = 96
# A ticket's four ints are its launch's offset in `words`, its first task, its end task, and the number of earlier
# tickets that must be done before it starts.
_WAIT_FOR_COLUMN = 3


def _encode_argument(parameter: Parameter, value: Argument) -> int:
    """Return the 64-bit word that holds an argument: an address, a float's bits, or an integer. None becomes 0."""
    if isinstance(value, Pointer):
        return value.address
    if parameter.declaration == "float":
        return int.from_bytes(struct.pack("<f", value), "little")
    return int(value or 0)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def cut_tickets(tasks: int, grain: int, workers: int) -> tuple[tuple[int, int], ...]:
    """Cut `tasks` into ranges (first, end) of at least `grain` tasks, or of one task each if `grain` is 0.

    As in OpenMP's guided schedule, long ranges come first, to stream memory, and short ones last, so that the workers
    finish together.
    """
    ranges = []
    first = 0
    while first < tasks:
        size = max(grain, (tasks - first) // (2 * workers)) if grain else 1
        ranges.append((first, min(first + size, tasks)))
        first += size
    return tuple(ranges)


class Tape:
    """A list of launches, encoded once, which can be submitted any number of times."""

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._launches = launches
        self._program = device.programs.containing(launch.kernel for launch in launches)
        n_cores = device.hardware.compute_units
        words: list[int] = []
        tickets: list[tuple[int, int, int, int]] = []
        self._first_tickets: list[int] = []
        wait_for = 0
        for launch in launches:
            if not launch.independent:
                wait_for = len(tickets)
            self._first_tickets.append(len(tickets))
            ranges = cut_tickets(launch.tasks, launch.grain, n_cores)
            tickets += [(len(words), first, end, wait_for) for first, end in ranges]
            words.append(self._program.numbers[launch.kernel])
            for parameter in launch.kernel.parameters:
                words.append(_encode_argument(parameter, launch.arguments[parameter.name]))

        # The CPU device shares this process's address space, so the tables stay in host arrays.
        self._counters = np.zeros(_COUNTER_INTS, np.int32)
        self._tickets = np.array(tickets, np.int32)
        self._words = np.array(words, np.int64)
        # While profiling, the kernel writes each ticket's cycles here, and after those the whole launch's.
        self._cycles = np.zeros(len(tickets) + 1, np.int64)
        self._n_workers = min(n_cores, len(tickets))
        values = [
            Scalar("ulong", self._counters.ctypes.data),
            Scalar("ulong", self._tickets.ctypes.data),
            Scalar("ulong", self._words.ctypes.data),
            Scalar("ulong", self._cycles.ctypes.data if device.profile else 0),
            Scalar("int", len(tickets)),
        ]
        invocation = Invocation(self._program.built, self._program.entry, values, self._n_workers, group_size=1)
        self._calls = [device.commands.bind(invocation)]

    def submit(self) -> Event:
        """Queue the tape. With a profile, also wait for it and record its times."""
        event = self._device.commands.submit(self._calls)
        if self._device.profile:
            self._add_to_profile(self._device.profile, event)
        return event

    def _add_to_profile(self, profile: Profile, event: Event) -> None:
        event.wait()
        ticket_cycles = self._cycles[:-1]
        profile.tickets.append((self._tickets[:, _WAIT_FOR_COLUMN], ticket_cycles.copy()))
        available_cycles = self._cycles[-1] * self._n_workers
        fractions = np.add.reduceat(ticket_cycles, self._first_tickets) / available_cycles
        names = [launch.kernel.name for launch in self._launches]
        profile.add_event(event, zip(names, fractions, strict=True))
