"""A recording bound to a device and an arena, ready to run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

from sycl_backend.arena import Arena
from sycl_backend.command_graph import CommandGraph, HostStep, Launch, bind
from sycl_backend.commands import Event
from sycl_backend.device import Device
from sycl_backend.launcher import Launcher
from sycl_backend.memory import Buffer
from sycl_backend.tape import Tape


def _on_host(device: Device, step: HostStep) -> None:
    if device.hardware.kind == "cpu":  # there oneDNN runs on the host, which queued launches do not hold back
        device.wait()
    step.action(device, step.arguments)


class ExecutableGraph:
    def __init__(self, device: Device, graph: CommandGraph, arena: Arena | None = None) -> None:
        """Without an `arena`, it allocates one of its own."""
        self._device = device
        self._arena = arena or Arena().grow(device, graph.scratch_sizes())
        memory: dict[Buffer, Buffer] = {s: self._arena.slots[slot] for s, slot in graph.assign_slots().items()}
        assert all(scratch.nbytes <= slot.nbytes for scratch, slot in memory.items()), "the arena is too small"
        steps = [replace(step, arguments=bind(step.arguments, memory)) for step in graph.steps]
        self._programs = device.programs.prepare(graph.kernels) if graph.kernels else []
        player = Tape if device.hardware.family == "cpu" else Launcher
        self._stretches: list[Callable[[], Event | None]] = []
        for on_host, stretch in groupby(steps, lambda step: isinstance(step, HostStep)):
            if on_host:
                self._stretches += [partial(_on_host, device, s) for s in stretch if isinstance(s, HostStep)]
            else:
                self._stretches.append(player(device, [s for s in stretch if isinstance(s, Launch)]).submit)

    def run(self) -> None:
        """Queue the steps. They may still be running when this returns."""
        device, event = self._device, None
        with device.lock, self._arena.acquire() as events:
            try:
                for stretch in self._stretches:
                    event = None
                    if event := stretch():
                        device.retain(event, self)
            finally:
                # What a host step queued has no event, and nor has a stretch that was cut short.
                if event is None:
                    device.retain(event := device.commands.mark(), self)
                events.append(event)
