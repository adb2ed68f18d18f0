"""Runs a list of launches of GPU kernels, each as one OpenCL launch. tape.py does the same job for CPU kernels."""

from collections.abc import Sequence

from sycl_backend.command_graph import Argument, Launch
from sycl_backend.commands import Event, Invocation, Scalar, Value
from sycl_backend.device import Device
from sycl_backend.memory import Pointer, round_up
from sycl_backend.program import TASKS_IN_GROUP
from sycl_backend.source import Parameter


def _value(parameter: Parameter, argument: Argument) -> Value:
    if not parameter.is_pointer:
        return Scalar(parameter.declaration, argument)
    assert argument is None or isinstance(argument, Pointer), f"{parameter.name} must be a pointer"
    return argument


def _invocation(device: Device, launch: Launch) -> Invocation:
    kernel = launch.kernel
    program = device.programs.containing([kernel])
    values = [_value(parameter, launch.arguments[parameter.name]) for parameter in kernel.parameters]
    if kernel.group_size is not None:
        return Invocation(program.built, program.entry, values, launch.tasks * kernel.group_size, kernel.group_size)
    # A TASK kernel gets one work-item for each task. Its entry point takes their number, to idle the spare ones.
    work_items = round_up(launch.tasks, TASKS_IN_GROUP)
    return Invocation(program.built, program.entry, [Scalar("int", launch.tasks), *values], work_items, TASKS_IN_GROUP)


class Launcher:
    """A list of launches whose arguments are set once, so that submitting them again costs little."""

    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        self._device = device
        self._calls = [device.commands.bind(_invocation(device, launch)) for launch in launches]
        self._names = [launch.kernel.name for launch in launches]

    def submit(self) -> Event:
        """Queue the launches, and return the last one's event. With a profile, also wait for each and time it."""
        commands = self._device.commands
        profile = self._device.profile
        if not profile:
            return commands.submit(self._calls)
        events = [commands.submit([call]) for call in self._calls]
        for event, name in zip(events, self._names, strict=True):
            profile.add_event(event, [(name, 1.0)])
        return events[-1]
