"""Working memory that is allocated once and lent out again and again."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from sycl_backend.commands import Event
from sycl_backend.device import Device
from sycl_backend.memory import Buffer

Slot = tuple[Hashable, int]  # a kind of scratch, and which of several that are in use at once


class Arena:
    def __init__(self, *demands: Mapping[Slot, int]) -> None:
        """Slots that are large enough for each of `demands` in turn. The caller allocates their `buffers`."""
        self.slots: dict[Slot, Buffer] = {}
        for demand in demands:
            for slot, nbytes in demand.items():
                if slot not in self.slots or self.slots[slot].nbytes < nbytes:
                    self.slots[slot] = Buffer(nbytes)
        self._last_use: Event | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.slots.values())

    def grow(self, device: Device, demand: Mapping[Slot, int]) -> "Arena":
        """Allocate the slots that `demand` lacks or outgrows. Work that is still running keeps its old ones alive."""
        outgrown = [slot for slot, size in demand.items() if slot not in self.slots or self.slots[slot].nbytes < size]
        for slot in outgrown:
            self.slots.pop(slot, None)
            self.slots[slot] = device.buffer(demand[slot])
        return self

    @contextmanager
    def acquire(self) -> Iterator[list[Event]]:
        """Hand the memory out once its last borrower's work is complete. The borrower lists the events it starts."""
        if self._last_use is not None:
            self._last_use.wait()
        events: list[Event] = []
        try:
            yield events
        finally:
            self._last_use = events[-1] if events else None


def demand_of(slots: Iterable[tuple[Slot, int]]) -> dict[Slot, int]:
    demand: dict[Slot, int] = {}
    for slot, nbytes in slots:
        demand[slot] = max(demand.get(slot, 0), nbytes)
    return demand
