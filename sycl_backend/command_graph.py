"""A list of steps, written down without a device: it can be sized beforehand, and replayed many times."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sycl_backend.arena import Slot, demand_of
from sycl_backend.device import Device
from sycl_backend.facts import DeviceFacts
from sycl_backend.memory import Buffer, Place, Pointer, Scratch
from sycl_backend.source import Kernel

Argument = Place | int | float | None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    tasks: int  # or work-groups
    arguments: Mapping[str, Argument]
    grain: int  # the fewest tasks that are worth handing to another core; 0 hands them out one by one
    independent: bool  # it needs nothing from the step before it, so the two may overlap


@dataclass(frozen=True)
class HostStep:
    """Work that Python directs when its turn comes, such as a series of oneDNN calls."""

    name: str
    action: Callable[[Device, Any], None]  # gets `arguments` with real memory for each scratch
    arguments: Mapping[str, Argument]
    kernels: tuple[Kernel, ...] = ()  # those that it will launch


Step = Launch | HostStep


class Probe(NamedTuple):
    """Something that may fail on a device, and can be tried before any step runs."""

    variants: tuple[str, ...]  # that depend on it, and that others could stand in for
    attempt: Callable[[Device], object]


class CommandGraph:
    def __init__(self, facts: DeviceFacts) -> None:
        self.facts = facts
        self.steps: list[Step] = []
        self.tunable_ops: dict[Hashable, None] = {}  # what operations note for the tuner
        self.probes: list[Probe] = []

    def launch(
        self, kernel: Kernel, tasks: int, /, grain: int = 1, independent: bool = False, **arguments: Argument
    ) -> None:
        assert len(arguments) == len(kernel.parameters), f"{kernel.name} takes {[p.name for p in kernel.parameters]}"
        if tasks:
            self.steps.append(Launch(kernel, tasks, arguments, grain, independent))

    @property
    def kernels(self) -> list[Kernel]:
        return [k for step in self.steps for k in (step.kernels if isinstance(step, HostStep) else [step.kernel])]

    def assign_slots(self) -> dict[Scratch, Slot]:
        """Give each scratch a slot, which passes to another of its kind after the last step that names it."""
        phases: list[list[Scratch]] = []
        for step in self.steps:
            if not (phases and isinstance(step, Launch) and step.independent):
                phases.append([])
            buffers = (a.buffer if isinstance(a, Pointer) else a for a in step.arguments.values())
            phases[-1] += [buffer for buffer in buffers if isinstance(buffer, Scratch)]
        last_phase = {scratch: index for index, phase in enumerate(phases) for scratch in phase}
        slots: dict[Scratch, Slot] = {}
        free: defaultdict[Hashable, list[Slot]] = defaultdict(list)
        opened = Counter[Hashable]()
        for index, phase in enumerate(phases):
            for scratch in phase:
                if scratch not in slots:
                    if not free[scratch.kind]:
                        free[scratch.kind].append((scratch.kind, opened[scratch.kind]))
                        opened[scratch.kind] += 1
                    slots[scratch] = free[scratch.kind].pop()
            for scratch in dict.fromkeys(phase):
                if last_phase[scratch] == index:
                    free[scratch.kind].append(slots[scratch])
        return slots

    def scratch_sizes(self) -> dict[Slot, int]:
        """What an arena needs to hold for this recording."""
        return demand_of((slot, scratch.nbytes) for scratch, slot in self.assign_slots().items())


def bind(arguments: Mapping[str, Argument], memory: Mapping[Buffer, Buffer]) -> dict[str, Argument]:
    """`arguments` with each place as a pointer, and each scratch replaced by its `memory`."""
    bound = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Buffer | Pointer):
            buffer, offset = value.at(0)
            bound[name] = Pointer(memory.get(buffer, buffer), offset)
    return bound
