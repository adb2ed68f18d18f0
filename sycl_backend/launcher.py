"""The gpu family's way to run launches: one after another, with their arguments made ready once."""

import ctypes
from collections.abc import Sequence
from itertools import starmap
from typing import Any

from sycl_backend.device import Device, Event
from sycl_backend.memory import Pointer, round_up
from sycl_backend.program import TASKS_IN_GROUP
from sycl_backend.recording import Argument, Launch
from sycl_backend.source import Parameter

_SCALARS: dict[str, Any] = {"int": ctypes.c_int, "long": ctypes.c_longlong, "float": ctypes.c_float}


class Launcher:
    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._calls = [self._prepare(launch) for launch in launches]
        self._names = [launch.kernel.name for launch in launches]

    def _argument(self, parameter: Parameter, value: Argument) -> Any:
        if isinstance(value, Pointer):
            return self._device.argument(value)
        if parameter.is_pointer:
            return self._device.null_argument
        return _SCALARS[parameter.declaration](value)

    def _prepare(self, launch: Launch) -> tuple[Any, list[Any], list[int], list[int]]:
        kernel = launch.kernel
        entry = self._device.programs.containing([kernel]).entry
        arguments = [self._argument(p, launch.arguments[p.name]) for p in kernel.parameters]
        if kernel.group_size is not None:
            return entry, arguments, [launch.tasks * kernel.group_size], [kernel.group_size]
        work_items = round_up(launch.tasks, TASKS_IN_GROUP)
        return entry, [ctypes.c_int(launch.tasks), *arguments], [work_items], [TASKS_IN_GROUP]

    def submit(self) -> Event:
        events = list(starmap(self._device.queue.submit_async, self._calls))
        if profile := self._device.profile:
            for event, name in zip(events, self._names, strict=True):
                profile.add_event(event, [(name, 1.0)])
        return events[-1]
