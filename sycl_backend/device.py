"""An open device: its in-order queue, its memory, and the work that is still running on it."""

import atexit
import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from sycl_backend import system
from sycl_backend.discovery import select, with_kernels
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.memory import ALIGNMENT, Buffer, Place, footprint, format_bytes, pack
from sycl_backend.profile import Profile
from sycl_backend.program import Programs
from sycl_backend.runtime import dpctl

Event: TypeAlias = Any  # a dpctl.SyclEvent
_REMEMBERED_PLACES = 64  # of one buffer


def is_complete(event: Event) -> bool:
    return bool(event.execution_status == dpctl.event_status_type.complete)


class _Allocation:
    def __init__(self, memory: Any) -> None:
        self.memory = memory


class Device:
    guard_bytes = 0  # left free around each buffer, for a subclass that watches them
    makes_trials = True  # of fast GPU kernels, before their first use

    def __init__(
        self,
        handle: dpctl.SyclDevice,
        facts: DeviceFacts,
        profile: Profile | None = None,
        context: dpctl.SyclContext | None = None,
        chip: str | None = None,
    ) -> None:
        """The `context` is the device's default one unless given. With a `chip`, kernels come as SPIR-V made for it."""
        self.profile, properties = profile, ("in_order", "enable_profiling") if profile else "in_order"
        self.handle, self.facts = handle, facts
        self.queue = dpctl.SyclQueue(*([context] if context else []), handle, property=properties)
        self.programs = Programs(self.queue, facts, chip)
        self.allocated_bytes = 0
        self.tried: set[str] = set()
        self._running: deque[tuple[Event, object]] = deque()
        atexit.register(self.queue.wait)

    def free_bytes(self) -> int:
        free = self.facts.memory_bytes - self.allocated_bytes
        return free if self.facts.discrete else min(free, system.available_memory())

    def shortage(self, nbytes: int, free: int, purpose: str, remedy: str = "") -> Error:
        needs = f"{purpose} needs {format_bytes(nbytes)}, and {self.facts.name} has {format_bytes(free)} free"
        return Error(f"not enough memory: {needs}{remedy and '; ' + remedy}")

    def require_memory(self, nbytes: int, purpose: str, remedy: str = "") -> None:
        if nbytes > (free := self.free_bytes()):
            raise self.shortage(nbytes, free, purpose, remedy)

    def allocate(self, buffers: Sequence[Buffer], purpose: str = "this operation") -> None:
        """Back `buffers` with as few allocations as the device's limit allows."""
        limit = self.facts.max_allocation_bytes
        if (largest := max((footprint([buffer]) for buffer in buffers), default=0)) > limit:
            raise Error(
                f"{purpose} needs {format_bytes(largest)} in one piece, and {self.facts.name} allocates at most "
                f"{format_bytes(limit)}; use a smaller batch or workspace"
            )
        if (total := footprint(buffers)) > system.HUGE_PAGE:
            self.require_memory(total, purpose)
        for size, members in pack(buffers, limit, self.guard_bytes):
            allocation = self._allocate(size, purpose)
            for buffer, offset in members:
                buffer.allocation, buffer.address = allocation, allocation.memory._pointer + offset

    def _allocate(self, size: int, purpose: str) -> _Allocation:
        try:
            memory = dpctl.memory.MemoryUSMDevice(max(size, 1), queue=self.queue, alignment=128)
        except dpctl.memory.USMAllocationError:
            raise Error(f"not enough memory: {self.facts.name} refused {format_bytes(size)} for {purpose}") from None
        if self.facts.kind == "cpu" and size >= 2 * system.HUGE_PAGE:
            lead = -memory._pointer % system.HUGE_PAGE
            system.advise_huge_pages(memory._pointer + lead, size - lead)
        allocation = _Allocation(memory)
        self._count(size)
        weakref.finalize(allocation, self._count, -size)
        return allocation

    def _count(self, nbytes: int) -> None:
        self.allocated_bytes += nbytes

    def buffer(self, nbytes: int) -> Buffer:
        buffer = Buffer(nbytes)
        self.allocate([buffer])
        return buffer

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.buffer(array.nbytes)
        self.write(buffer, array)
        return buffer

    def usm(self, place: Place, nbytes: int = 1) -> Any:
        """A dpctl object for the memory at `place`, which keeps that memory alive."""
        buffer, offset = place.at(0)
        assert -self.guard_bytes <= offset <= max(buffer.nbytes, ALIGNMENT) + self.guard_bytes
        interface: dict[str, Any] = {"data": (buffer.address + offset, False), "shape": (nbytes,), "typestr": "|u1"}
        interface |= {"strides": None, "version": 1, "syclobj": self.queue}
        described = SimpleNamespace(__sycl_usm_array_interface__=interface, owner=buffer.allocation)
        # A caller's array may be shared or host memory.
        own = isinstance(buffer.allocation, _Allocation)
        return dpctl.memory.MemoryUSMDevice(described) if own else dpctl.memory.as_usm_memory(described)

    def argument(self, place: Place) -> Any:
        """`usm`, remembered, since making one costs more than a launch."""
        buffer, offset = place.at(0)
        if offset not in buffer.arguments:
            if len(buffer.arguments) >= _REMEMBERED_PLACES:
                buffer.arguments.clear()
            buffer.arguments[offset] = self.usm(place)
        return buffer.arguments[offset]

    @cached_property
    def null_argument(self) -> Any:
        """Stands in for a pointer that a kernel will not follow."""
        return dpctl.memory.MemoryUSMDevice(1, queue=self.queue)

    def _host_view(self, place: Place, nbytes: int) -> np.ndarray:
        """A CPU device's memory is this process's own. Copying it here saves the queue's 50 us a transfer."""
        self.wait()
        return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(place.at(0).address)), np.uint8)

    def write(self, place: Place, array: np.ndarray) -> None:
        """Copy `array` in, after all queued work. It returns when done, so the caller may overwrite the array."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.facts.family == "cpu":
            self._host_view(place, source.size)[:] = source
        elif source.size:
            self.queue.memcpy(self.usm(place, source.size), source, source.size)

    def read_into(self, array: np.ndarray, place: Place) -> None:
        """Fill the contiguous `array`, after all queued work."""
        target = array.reshape(-1).view(np.uint8)
        if self.facts.family == "cpu":
            target[:] = self._host_view(place, target.size)
        elif target.size:
            self.queue.memcpy(target, self.usm(place, target.size), target.size)

    def read(self, place: Place, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.read_into(array, place)
        return array

    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        if self.facts.family == "cpu":
            return self.write(target, self._host_view(source, nbytes))
        pair = self.usm(target, nbytes), self.usm(source, nbytes)
        self.retain(self.queue.memcpy_async(*pair, nbytes), pair)

    def retain(self, event: Event, owner: object) -> None:
        """Keep `owner`, and so all memory that it refers to, until `event` is complete."""
        while self._running and is_complete(self._running[0][0]):
            self._running.popleft()
        self._running.append((event, owner))

    def wait(self) -> None:
        if self._running:
            self._running[-1][0].wait()
            self._running.clear()


@cache
def _open(handle: dpctl.SyclDevice, facts: DeviceFacts) -> Device:
    return Device(handle, facts)


@cache
def host_device(facts: DeviceFacts) -> Device:
    """The CPU, for what a card has no room for. Its context is its own, so that no pointer crosses by accident."""
    handle = select("cpu").handle
    return Device(handle, facts, context=dpctl.SyclContext([handle]))  # with no list it is the default one


def host_facts(threads: int | None = None) -> DeviceFacts:
    return _limited(with_kernels(select("cpu").facts, "cpu"), threads)


def _limited(facts: DeviceFacts, threads: int | None) -> DeviceFacts:
    limits = threads is not None and threads > 0 and facts.kind == "cpu"
    return replace(facts, compute_units=min(threads or 0, facts.compute_units)) if limits else facts


def open_device(name: "str | Device | None" = None, threads: int | None = None) -> Device:
    """The device called `name`, or the best one, opened once a process. `threads` limits a CPU's kernels."""
    if isinstance(name, Device):
        return name
    found = select(name)
    return _open(found.handle, _limited(found.facts, threads))
