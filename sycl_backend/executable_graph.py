"""A command graph that is bound to a device and to scratch memory, and is ready to run, like a cudaGraphExec."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby

from sycl_backend.arena import Arena
from sycl_backend.command_graph import Argument, CommandGraph, HostStep, Launch, Step
from sycl_backend.commands import Event
from sycl_backend.device import Device
from sycl_backend.launcher import Launcher
from sycl_backend.memory import Buffer, Pointer
from sycl_backend.tape import Tape

# A segment is one host step, or all launches between two host steps. A call submits it. Only launches give an event.
_Segment = Callable[[], Event | None]


def _bind(arguments: Mapping[str, Argument], memory: Mapping[Buffer, Buffer]) -> dict[str, Argument]:
    """Turn each buffer among `arguments` into a pointer, and replace each scratch buffer by its `memory`."""
    bound = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Buffer | Pointer):
            buffer, offset = value.at(0)
            bound[name] = Pointer(memory.get(buffer, buffer), offset)
    return bound


def _run_host_step(device: Device, step: HostStep) -> None:
    # On a CPU, oneDNN runs on the host, and does not wait for the launches that are queued.
    if device.hardware.kind == "cpu" and not step.only_queues:
        device.wait()
    step.action(device, step.arguments)


def _split_into_segments(device: Device, steps: list[Step]) -> list[_Segment]:
    # A tape runs all its launches in one OpenCL launch. A launcher submits them one by one.
    runner_class = Tape if device.hardware.family == "cpu" else Launcher
    segments: list[_Segment] = []
    for on_host, group in groupby(steps, lambda step: isinstance(step, HostStep)):
        if on_host:
            segments += [partial(_run_host_step, device, step) for step in group if isinstance(step, HostStep)]
        else:
            launches = [step for step in group if isinstance(step, Launch)]
            segments.append(runner_class(device, launches).submit)
    return segments


class ExecutableGraph:
    """Builds a graph's kernels and sets their arguments once, so that `run` only has to submit them."""

    def __init__(self, device: Device, graph: CommandGraph, arena: Arena | None = None) -> None:
        """Take the scratch buffers from `arena`, or else allocate them."""
        self._device = device
        self._arena = arena or Arena().grow(device, graph.scratch_sizes())
        memory: dict[Buffer, Buffer] = {}
        for scratch, slot in graph.assign_slots().items():
            memory[scratch] = self._arena.slots[slot]
            assert scratch.nbytes <= memory[scratch].nbytes, "the arena is too small"
        steps = [replace(step, arguments=_bind(step.arguments, memory)) for step in graph.steps]
        kernels = graph.kernels
        # These references keep the programs loaded, even if the device's cache drops them.
        self._programs = device.programs.prepare(kernels) if kernels else []
        self._segments = _split_into_segments(device, steps)
        # The host itself writes to a CPU's tape, and most host steps may do anything.
        all_queue = all(isinstance(step, Launch) or step.only_queues for step in steps)
        self._only_queues = device.hardware.family == "gpu" and all_queue

    def run(self) -> None:
        """Queue the steps. They may still be running when this returns."""
        device = self._device
        event = None
        with device.lock, self._arena.acquire(self._only_queues) as events:
            try:
                for submit in self._segments:
                    # If `submit` raises, the previous segment's event must not pass for the last one.
                    event = None
                    event = submit()
                    if event:
                        device.retain(event, self)
            finally:
                # What a host step queued has no event, and nor has a segment that was interrupted.
                if event is None:
                    event = device.commands.mark()
                    device.retain(event, self)
                events.append(event)
