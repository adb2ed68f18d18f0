"""An open device: its in-order queue, its memory, and the work that is still running on it."""

import atexit
import ctypes
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import host_os
from sycl_backend.commands import Commands, Event
from sycl_backend.compiler import Compiler, Programs
from sycl_backend.errors import Error, OutOfMemory
from sycl_backend.facts import DeviceFacts
from sycl_backend.hardware import Hardware
from sycl_backend.locking import synchronized
from sycl_backend.memory import Buffer, Place, footprint, format_bytes, pack, wrap_memory
from sycl_backend.opencl_commands import OpenClCommands
from sycl_backend.profile import Profile

TRANSFER_BYTES = 8 << 20


class _Allocation:
    def __init__(self, memory: Any) -> None:
        self.memory = memory


def _bytes_at(address: int, nbytes: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


def _context_for(handle: Any) -> Any:
    """The default one, in which dpnp's arrays live, unless another card shares it: oneDNN builds for them all."""
    from sycl_backend.runtime import dpctl

    usual = handle.sycl_platform.default_context
    return usual if usual.device_count == 1 else dpctl.SyclContext([handle])


class Device:
    guard_bytes = 0  # left free around each buffer, for a subclass that watches them
    allows_tuning = True  # and heeds those that were made before

    def __init__(
        self,
        handle: Any,
        facts: DeviceFacts,
        compiler: Compiler,
        cache_folder: Path | None,
        context: Any,
        profile: Profile | None = None,
        chip: str | None = None,
    ) -> None:
        """`handle` and `context` are dpctl's. With a `chip`, kernels come as SPIR-V made for it."""
        from sycl_backend.runtime import dpctl
        from sycl_backend.sycl_commands import SyclCommands

        self.handle, self.facts, self.profile = handle, facts, profile
        self._cache_folder = cache_folder
        properties = ("in_order", "enable_profiling") if profile else "in_order"
        try:
            self.queue = dpctl.SyclQueue(context or _context_for(handle), handle, property=properties)
        except (dpctl.SyclQueueCreationError, dpctl.SyclContextCreationError):
            raise Error(f"the driver could not open {facts.hardware.name}; restart it, or use -dev cpu") from None
        self.commands: Commands = (
            SyclCommands(self.queue, facts.hardware.name, chip)
            if chip
            else OpenClCommands(self.queue, facts.hardware.name)
        )
        self.programs = Programs(compiler, self.commands, facts)
        self.lock = self._lock = threading.RLock()  # for each use of the queue, so that threads may share it
        self.allocated_bytes = 0
        self.failures: dict[str, str] = {}  # variants that failed in use, each with its cause
        self._running: deque[tuple[Event, object]] = deque()
        atexit.register(self.queue.wait)

    @property
    def hardware(self) -> Hardware:
        return self.facts.hardware

    @property
    def cache_folder(self) -> Path:
        return self._cache_folder or host_os.cache_folder()

    def record_failure(self, variant: str, cause: str) -> None:
        """For the rest of this process."""
        if variant not in self.failures:
            self.failures[variant] = cause
            warnings.warn(
                f"on {self.facts.hardware.name}, {variant} gives way to our own kernel: {cause}", stacklevel=2
            )

    def free_bytes(self) -> int:
        free = self.facts.hardware.memory_bytes - self.allocated_bytes
        if self.facts.hardware.discrete:
            return max(0, free - host_os.vram_used_by_others(self.facts.hardware.pci_address))
        return min(free, host_os.available_memory())

    def out_of_memory(self, nbytes: int, free: int, purpose: str, remedy: str = "") -> OutOfMemory:
        needs = f"{purpose} needs {format_bytes(nbytes)}, and {self.facts.hardware.name} has {format_bytes(free)} free"
        return OutOfMemory(f"not enough memory: {needs}{remedy and '; ' + remedy}")

    def require_memory(self, nbytes: int, purpose: str, remedy: str = "") -> None:
        if nbytes > (free := self.free_bytes()):
            raise self.out_of_memory(nbytes, free, purpose, remedy)

    @synchronized
    def allocate(self, buffers: Sequence[Buffer], purpose: str = "this operation") -> None:
        """Back `buffers` with as few allocations as the device's limit allows."""
        limit = self.facts.hardware.max_allocation_bytes
        if (largest := max((footprint([buffer]) for buffer in buffers), default=0)) > limit:
            raise OutOfMemory(
                f"{purpose} needs {format_bytes(largest)} in one piece, and {self.facts.hardware.name} allocates at most "
                f"{format_bytes(limit)}; use a smaller batch or workspace"
            )
        if (total := footprint(buffers)) > host_os.HUGE_PAGE:
            self.require_memory(total, purpose)
        for size, members in pack(buffers, limit, self.guard_bytes):
            allocation = self._allocate(size, purpose)
            for buffer, offset in members:
                buffer.allocation, buffer.address = allocation, allocation.memory._pointer + offset

    def _allocate(self, size: int, purpose: str) -> _Allocation:
        from sycl_backend.runtime import dpctl

        try:
            memory = dpctl.memory.MemoryUSMDevice(max(size, 1), queue=self.queue, alignment=128)
        except dpctl.memory.USMAllocationError:
            raise OutOfMemory(
                f"not enough memory: {self.facts.hardware.name} refused {format_bytes(size)} for {purpose}"
            ) from None
        if self.facts.hardware.kind == "cpu" and size >= 2 * host_os.HUGE_PAGE:
            lead = -memory._pointer % host_os.HUGE_PAGE
            host_os.advise_huge_pages(memory._pointer + lead, size - lead)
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

    def _host_view(self, place: Place, nbytes: int) -> np.ndarray:
        """A CPU device's memory is this process's own. Copying it here saves the queue's 50 us a transfer."""
        self.wait()
        return _bytes_at(place.at(0).address, nbytes)

    @cached_property
    def _transit(self) -> Buffer:
        """Host memory that the driver knows. It would have to pin any other, such as a mapped file, for each copy."""
        from sycl_backend.runtime import dpctl

        try:
            memory = dpctl.memory.MemoryUSMHost(TRANSFER_BYTES, queue=self.queue)
        except dpctl.memory.USMAllocationError:
            raise OutOfMemory(f"not enough memory on the host for transfers to {self.facts.hardware.name}") from None
        return wrap_memory(memory._pointer, TRANSFER_BYTES, memory)

    def _pieces(self, array: np.ndarray, place: Place) -> Iterator[tuple[np.ndarray, np.ndarray, Place]]:
        """Each piece of `array`, the transit memory of its size, and its place on the device."""
        for first in range(0, array.size, TRANSFER_BYTES):
            piece = array[first : first + TRANSFER_BYTES]
            yield piece, _bytes_at(self._transit.address, piece.size), place.at(first)

    @synchronized
    def write(self, place: Place, array: np.ndarray) -> None:
        """Copy `array` in, after all queued work. It returns when done, so the caller may overwrite the array."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.facts.hardware.family == "cpu":
            self._host_view(place, source.size)[:] = source
            return
        for piece, transit, target in self._pieces(source, place):
            transit[:] = piece
            self._transfer(target, self._transit, piece.size)

    @synchronized
    def stage(self, array: np.ndarray, staging: Buffer) -> Buffer:
        """Memory from which the next launch can read `array`, which must not change until then. A CPU needs no copy."""
        if self.facts.hardware.family != "cpu":
            self.write(staging, array)
            return staging
        self.wait()  # so that lent arrays do not pile up
        source = np.ascontiguousarray(array)
        return wrap_memory(source.ctypes.data, source.nbytes, source)

    @synchronized
    def read_into(self, array: np.ndarray, place: Place) -> None:
        """Fill the contiguous `array`, after all queued work."""
        target = array.reshape(-1).view(np.uint8)
        if self.facts.hardware.family == "cpu":
            target[:] = self._host_view(place, target.size)
            return
        for piece, transit, source in self._pieces(target, place):
            transit[:] = 0  # a driver that executes nothing then gives zeros, and not the last upload
            self._transfer(self._transit, source, piece.size)
            piece[:] = transit

    def _transfer(self, target: Place, source: Place, nbytes: int) -> None:
        try:
            self.copy(target, source, nbytes)
        finally:  # even when interrupted, since the next transfer writes over the transit memory
            self.wait()

    def read(self, place: Place, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.read_into(array, place)
        return array

    @synchronized
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        if self.facts.hardware.family == "cpu":
            return self.write(target, self._host_view(source, nbytes))
        self.retain(self.commands.copy(target.at(0), source.at(0), nbytes), (target, source))

    @synchronized
    def retain(self, event: Event, owner: object) -> None:
        """Keep `owner`, and so all memory that it refers to, until `event` is complete."""
        self._running.append((event, owner))
        while len(self._running) > 1 and self._running[0][0].is_complete():
            self._running.popleft()

    @synchronized
    def wait(self) -> None:
        if self._running:
            self.commands.finish()
            while self._running:
                self._running.popleft()[0].wait()  # it has ended, but may have failed
