"""The gpu family's way to run launches: one after another, with their arguments set once."""

import ctypes
from collections.abc import Sequence
from typing import Any

from sycl_backend.command_graph import Launch
from sycl_backend.commands import Event, Invocation
from sycl_backend.device import Device
from sycl_backend.memory import round_up
from sycl_backend.program import TASKS_IN_GROUP

_SCALARS: dict[str, Any] = {"int": ctypes.c_int32, "long": ctypes.c_int64, "float": ctypes.c_float}


def _invocation(device: Device, launch: Launch) -> Invocation:
    kernel, given = launch.kernel, launch.arguments
    built, entry, _ = device.programs.containing([kernel])
    values = [given[p.name] if p.is_pointer else _SCALARS[p.declaration](given[p.name]) for p in kernel.parameters]
    if kernel.group_size is not None:
        return Invocation(built, entry, values, launch.tasks * kernel.group_size, kernel.group_size)
    work_items = round_up(launch.tasks, TASKS_IN_GROUP)
    return Invocation(built, entry, [ctypes.c_int32(launch.tasks), *values], work_items, TASKS_IN_GROUP)


class Launcher:
    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._calls = [device.commands.bind(_invocation(device, launch)) for launch in launches]
        self._names = [launch.kernel.name for launch in launches]

    def submit(self) -> Event:
        commands = self._device.commands
        if not (profile := self._device.profile):
            return commands.submit(self._calls)
        events = [commands.submit([call]) for call in self._calls]
        for event, name in zip(events, self._names, strict=True):
            profile.add_event(event, [(name, 1.0)])
        return events[-1]
