"""A list of kernel launches that is recorded once and run many times, like a CUDA graph.

Recording needs no device, so a graph's memory can be counted beforehand. `ExecutableGraph` runs a graph.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, NamedTuple

from sycl_backend.arena import Slot
from sycl_backend.device import Device
from sycl_backend.facts import DeviceFacts
from sycl_backend.memory import Place, Pointer, Scratch
from sycl_backend.source import Kernel

# None stands for a pointer that the kernel will not follow.
Argument = Place | int | float | None


@dataclass(frozen=True)
class Launch:
    """A step that launches one kernel."""

    kernel: Kernel
    tasks: int
    """The number of tasks of a TASK kernel, or of work-groups of an ordinary one."""
    arguments: Mapping[str, Argument]
    grain: int
    """The fewest tasks that are worth handing to another CPU core. With 0, tasks are handed out one by one."""
    independent: bool
    """The launch needs nothing from the step before it, so the two may overlap."""


@dataclass(frozen=True)
class HostStep:
    """A step that calls Python when its turn comes, for example to make a series of oneDNN calls."""

    name: str
    action: Callable[[Device, Any], None]
    """This is called with the device and `arguments`, in which each scratch buffer has been given real memory."""
    arguments: Mapping[str, Argument]
    kernels: tuple[Kernel, ...] = ()
    """The action will launch these kernels, so they are built with the graph's."""
    only_queues: bool = False
    """The action only gives the device commands, as a launch does, so the host need not wait before it."""


Step = Launch | HostStep


class Probe(NamedTuple):
    """A call that may fail on a device, such as creating a oneDNN primitive, and that can be tried before any step."""

    variants: tuple[str, ...]
    """These kernel variants must be avoided if `attempt` raises."""
    attempt: Callable[[Device], object]


class CommandGraph:
    """The steps that operations have recorded for a device with `facts`, in the order in which they will run."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.facts = facts
        self.steps: list[Step] = []
        # Operations describe themselves here for the tuner. The dict serves as an ordered set.
        self.tunable_ops: dict[Hashable, None] = {}
        self.probes: list[Probe] = []
        self.notes: list[Hashable] = []  # Operations say here what they decided, for whoever explains it to the user.
        self._reserved: dict[Slot, int] = {}

    def launch(
        self, kernel: Kernel, tasks: int, /, grain: int = 1, independent: bool = False, **arguments: Argument
    ) -> None:
        """Add a `Launch`, unless it has no tasks. `arguments` are the kernel's parameters, by name."""
        assert len(arguments) == len(kernel.parameters), f"{kernel.name} takes {kernel.parameters}"
        if tasks:
            # A padded count of rows refers to its context's memory, which a cache keyed by the count would keep alive.
            self.steps.append(Launch(kernel, int(tasks), arguments, grain, independent))

    def reserve(self, *scratches: Scratch) -> None:
        """Make `scratch_sizes` leave room for buffers that no step uses, but other kernels for the job would."""
        for scratch in scratches:
            slot = (scratch.kind, 0)
            self._reserved[slot] = max(self._reserved.get(slot, 0), scratch.nbytes)

    @property
    def kernels(self) -> list[Kernel]:
        """All kernels that the steps launch, with repeats."""
        kernels: list[Kernel] = []
        for step in self.steps:
            if isinstance(step, HostStep):
                kernels += step.kernels
            else:
                kernels.append(step.kernel)
        return kernels

    def scratches_by_phase(self) -> list[list[Scratch]]:
        """List the scratch buffers of each phase, which is a series of steps that may overlap."""
        phases: list[list[Scratch]] = []
        for step in self.steps:
            overlaps_previous = isinstance(step, Launch) and step.independent
            if not phases or not overlaps_previous:
                phases.append([])
            for argument in step.arguments.values():
                buffer = argument.buffer if isinstance(argument, Pointer) else argument
                if isinstance(buffer, Scratch):
                    phases[-1].append(buffer)
        return phases

    def assign_slots(self) -> dict[Scratch, Slot]:
        """Give each scratch buffer an arena slot. After its last use, the slot passes to another of the same kind.

        A buffer takes the lowest free slot, so that steps which repeat, as a model's layers do, take the same slots.
        """
        phases = self.scratches_by_phase()
        last_phase = {scratch: index for index, phase in enumerate(phases) for scratch in phase}
        slots: dict[Scratch, Slot] = {}
        free_indices: defaultdict[Hashable, list[int]] = defaultdict(list)
        n_slots = Counter[Hashable]()
        for index, phase in enumerate(phases):
            for scratch in phase:
                if scratch in slots:
                    continue
                if free_indices[scratch.kind]:
                    slots[scratch] = (scratch.kind, heappop(free_indices[scratch.kind]))
                else:
                    slots[scratch] = (scratch.kind, n_slots[scratch.kind])
                    n_slots[scratch.kind] += 1
            for scratch in dict.fromkeys(phase):
                if last_phase[scratch] == index:
                    heappush(free_indices[scratch.kind], slots[scratch][1])
        return slots

    def scratch_sizes(self) -> dict[Slot, int]:
        """Return the bytes that each slot of an arena must have to run this graph."""
        sizes = dict(self._reserved)
        for scratch, slot in self.assign_slots().items():
            sizes[slot] = max(sizes.get(slot, 0), scratch.nbytes)
        return sizes
