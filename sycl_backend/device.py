"""An open device: its in-order queue, its memory, and the work that is still running on it.

The cpu family of kernels shares this process's address space, so its transfers are plain memory copies. The gpu family
copies through the queue, even when tests run it on a CPU.
"""

import atexit
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import host_os
from sycl_backend.commands import Commands, Event
from sycl_backend.compiler import Compiler, Programs
from sycl_backend.copy_queue import CopyQueue
from sycl_backend.errors import Error, OutOfMemory
from sycl_backend.facts import DeviceFacts
from sycl_backend.hardware import Hardware
from sycl_backend.locking import synchronized
from sycl_backend.memory import ALIGNMENT, Buffer, Place, footprint, format_bytes, pack, wrap_memory
from sycl_backend.opencl_commands import OpenClCommands
from sycl_backend.profile import Profile
from sycl_backend.transfer_queue import HALF_BYTES, Transfer, TransferQueue

# Transfers pass through a pinned host buffer of this size.
TRANSFER_BYTES = 8 << 20
# Weights are pinned in pieces of about this size, so that a driver that has a limit still takes most of what it can.
_PINNED_PIECE_BYTES = 1 << 30


class _Allocation:
    """Owns one block of unified shared memory (USM). The block counts as free once this object is collected."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.address = _address_of(memory)


def _address_of(usm_memory: Any) -> int:
    return int(usm_memory.__sycl_usm_array_interface__["data"][0])


def _bytes_at(address: int, nbytes: int) -> np.ndarray:
    """View host memory as a writable array of bytes."""
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _create_queue(handle: Any, context: Any, profiling: bool, name: str) -> Any:
    from sycl_backend.runtime import dpctl

    properties = ("in_order", "enable_profiling") if profiling else "in_order"
    try:
        if context is None:
            # dpnp's arrays live in the default context. But oneDNN builds its kernels for every device of a context,
            # so a context that another card shares is not used.
            default = handle.sycl_platform.default_context
            context = default if default.device_count == 1 else dpctl.SyclContext([handle])
        return dpctl.SyclQueue(context, handle, property=properties)
    except (dpctl.SyclQueueCreationError, dpctl.SyclContextCreationError):
        raise Error(f"the driver could not open {name}; restart it, or use -dev cpu") from None


class Device:
    """An open CPU or GPU. Threads may share it, and get one from `open_device`."""

    guard_bytes = 0
    """So many bytes are left free around each buffer, for a subclass that checks them for stray writes."""
    allows_tuning = True
    """The tuner may try kernels on this device, and may apply what it found earlier."""

    def __init__(
        self,
        handle: Any,
        facts: DeviceFacts,
        compiler: Compiler,
        cache_folder: Path | None = None,
        context: Any = None,
        profile: Profile | None = None,
        chip: str | None = None,
    ) -> None:
        """Open the `dpctl.SyclDevice` `handle`, in the `dpctl.SyclContext` `context` if one is given.

        A Level Zero context takes no source code. For one, `chip` names the GPU for which SPIR-V must be made.
        """
        self.handle = handle
        self.facts = facts
        self.profile = profile
        self._cache_folder = cache_folder
        self._chip = chip
        self.queue, self.commands = self._open_queue(context)
        self._copy_queue: CopyQueue | None = None
        self.programs = Programs(compiler, self.commands, facts)
        self.lock = threading.RLock()
        """This must be held for each use of the queue."""
        self._lock = self.lock  # `synchronized` looks for this name.
        self.allocated_bytes = 0
        self.failures: dict[str, str] = {}
        """This maps each kernel variant that failed in this process to the cause."""
        self._running: deque[tuple[Event, object]] = deque()

    def _open_queue(self, context: Any) -> tuple[Any, Commands]:
        from sycl_backend.sycl_commands import SyclCommands

        name = self.hardware.name
        queue = _create_queue(self.handle, context, self.profile is not None, name)
        atexit.register(queue.wait)
        return queue, SyclCommands(queue, name, self._chip) if self._chip else OpenClCommands(queue, name)

    @property
    @synchronized
    def copy_queue(self) -> CopyQueue:
        """The second queue, which copies from host memory beside the kernels. It is opened at its first use."""
        if self._copy_queue is None:
            _, commands = self._open_queue(self.queue.sycl_context)
            self._copy_queue = CopyQueue(commands, self.commands, self.lock, self.retain, self.pinned_buffer)
        return self._copy_queue

    @property
    def hardware(self) -> Hardware:
        return self.facts.hardware

    @property
    def cache_folder(self) -> Path:
        """The folder under which the tuner keeps its results."""
        return self._cache_folder or host_os.cache_folder()

    def record_failure(self, variant: str, cause: str) -> None:
        """Note that a oneDNN variant failed, so that it is avoided for the rest of this process, and warn once."""
        if variant not in self.failures:
            self.failures[variant] = cause
            warnings.warn(f"on {self.hardware.name}, {variant} gives way to our own kernel: {cause}", stacklevel=2)

    def free_bytes(self) -> int:
        free = self.hardware.memory_bytes - self.allocated_bytes
        if self.hardware.discrete:
            return max(0, free - host_os.vram_used_by_others(self.hardware, self.allocated_bytes))
        return min(free, host_os.available_memory())

    def out_of_memory(self, nbytes: int, free: int, purpose: str, remedy: str = "") -> OutOfMemory:
        """Make the error that says that `purpose` needs `nbytes`, where only `free` bytes are left."""
        message = (
            f"not enough memory: {purpose} needs {format_bytes(nbytes)}, "
            f"and {self.hardware.name} has {format_bytes(free)} free"
        )
        return OutOfMemory(f"{message}; {remedy}" if remedy else message)

    def require_memory(self, nbytes: int, purpose: str, remedy: str = "") -> None:
        """Raise `OutOfMemory` unless `nbytes` are free."""
        free = self.free_bytes()
        if nbytes > free:
            raise self.out_of_memory(nbytes, free, purpose, remedy)

    @synchronized
    def allocate(self, buffers: Sequence[Buffer], purpose: str = "this operation") -> None:
        """Give each of `buffers` an address, with as few allocations as the device's limit allows."""
        limit = self.hardware.max_allocation_bytes
        largest = max((footprint([buffer]) for buffer in buffers), default=0)
        if largest > limit:
            raise OutOfMemory(
                f"{purpose} needs {format_bytes(largest)} in one piece, and {self.hardware.name} allocates at most "
                f"{format_bytes(limit)}; use a smaller batch or workspace"
            )
        total = footprint(buffers)
        # A small allocation is not worth asking the system how much memory is free.
        if total > host_os.HUGE_PAGE:
            self.require_memory(total, purpose)
        for size, members in pack(buffers, limit, self.guard_bytes):
            allocation = self._allocate(size, purpose)
            for buffer, offset in members:
                buffer.allocation = allocation
                buffer.address = allocation.address + offset

    @synchronized
    def allocate_pinned(self, buffers: Sequence[Buffer], card: "Device") -> list[Buffer]:
        """Give this CPU's `buffers` memory that `card` copies from at full speed. Return those that were refused it."""
        limit = card.hardware.max_allocation_bytes
        refused = [buffer for buffer in buffers if footprint([buffer]) > limit]
        fitting = [buffer for buffer in buffers if footprint([buffer]) <= limit]
        for size, members in pack(fitting, min(limit, _PINNED_PIECE_BYTES), gap=0):
            allocation = card.try_to_pin(max(size, ALIGNMENT))
            if allocation is None:
                refused += [buffer for buffer, _ in members]
                continue
            self._adopt(allocation, size)
            for buffer, offset in members:
                buffer.allocation = allocation
                buffer.address = allocation.address + offset
        return refused

    @synchronized
    def try_to_pin(self, nbytes: int) -> Buffer | None:
        """Return pinned memory, or None if the driver refuses it. It may do so only at the memory's first use."""
        self.wait()
        try:
            memory = self.pinned_buffer(nbytes)
            if self.hardware.discrete and not self.commands.touch(memory.at(0)):
                return None
        except OutOfMemory:
            return None
        return memory

    def _allocate(self, size: int, purpose: str) -> _Allocation:
        from sycl_backend.runtime import dpctl

        refusal = f"not enough memory: {self.hardware.name} refused {format_bytes(size)} for {purpose}"
        try:
            allocation = _Allocation(dpctl.memory.MemoryUSMDevice(max(size, 1), queue=self.queue, alignment=128))
        except dpctl.memory.USMAllocationError:
            raise OutOfMemory(refusal) from None
        if self.hardware.discrete and size > host_os.HUGE_PAGE and not self._touch(allocation, size):
            raise OutOfMemory(refusal)
        self._adopt(allocation, size)
        return allocation

    def _adopt(self, allocation: _Allocation | Buffer, size: int) -> None:
        """Count a new allocation as this device's until it is collected."""
        if self.hardware.kind == "cpu" and size >= 2 * host_os.HUGE_PAGE:
            padding = -allocation.address % host_os.HUGE_PAGE
            host_os.advise_huge_pages(allocation.address + padding, size - padding)
        self._count_bytes(size)
        weakref.finalize(allocation, self._count_bytes, -size)

    def _touch(self, allocation: _Allocation, size: int) -> bool:
        """Use a new allocation once, and tell whether the card had room for it.

        Battlemage gives an allocation its memory only at its first use, and the driver then reports a full card with
        the code for a hang. Here, with no other work running, the two can be told apart.
        """
        self.wait()
        return self.commands.touch(wrap_memory(allocation.address, size, allocation).at(0))

    def _count_bytes(self, nbytes: int) -> None:
        self.allocated_bytes += nbytes

    def buffer(self, nbytes: int) -> Buffer:
        """Allocate one buffer. Its memory is freed when nothing refers to it any more."""
        buffer = Buffer(nbytes)
        self.allocate([buffer])
        return buffer

    def upload(self, array: np.ndarray) -> Buffer:
        """Allocate a buffer, and copy `array` into it."""
        buffer = self.buffer(array.nbytes)
        self.write(buffer, array)
        return buffer

    def _host_view(self, place: Place, nbytes: int) -> np.ndarray:
        """Wait for queued work, and view a CPU device's memory directly. That saves the queue's 50 us a transfer."""
        self.wait()
        return _bytes_at(place.at(0).address, nbytes)

    def pinned_buffer(self, nbytes: int) -> Buffer:
        """Allocate host memory that the driver knows. It would have to pin any other for each copy."""
        from sycl_backend.runtime import dpctl

        try:
            memory = dpctl.memory.MemoryUSMHost(nbytes, queue=self.queue)
        except dpctl.memory.USMAllocationError:
            raise OutOfMemory(f"not enough memory on the host for transfers to {self.hardware.name}") from None
        return wrap_memory(_address_of(memory), nbytes, memory)

    @cached_property
    def _pinned(self) -> Buffer:
        return self.pinned_buffer(TRANSFER_BYTES)

    @cached_property
    def _transfer_queue(self) -> TransferQueue:
        pinned = self.pinned_buffer(2 * HALF_BYTES)
        view = _bytes_at(pinned.address, pinned.nbytes)
        return TransferQueue(pinned, view, self.lock, self._queue_copy, self._wait_for)

    def _transfer_chunks(self, array: np.ndarray, place: Place) -> Iterator[tuple[np.ndarray, np.ndarray, Place]]:
        """Yield each chunk of the byte array `array`, pinned memory of its size, and its place on the device."""
        for first in range(0, array.size, TRANSFER_BYTES):
            chunk = array[first : first + TRANSFER_BYTES]
            yield chunk, _bytes_at(self._pinned.address, chunk.size), place.at(first)

    @synchronized
    def write(self, place: Place, array: np.ndarray) -> None:
        """Copy `array` to the device, after all queued work. The caller may overwrite the array once this returns."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if self.hardware.family == "cpu":
            self._host_view(place, source.size)[:] = source
            return
        for chunk, pinned, target in self._transfer_chunks(source, place):
            pinned[:] = chunk
            self._copy_and_wait(target, self._pinned, chunk.size)

    @synchronized
    def queue_write(self, place: Place, array: np.ndarray) -> None:
        """Do as `write` does, but let a GPU's copy of a small array end later. Only this queue is sure to see it."""
        if self.hardware.family == "cpu" or not 0 < array.nbytes <= HALF_BYTES:
            self.write(place, array)
            return
        self._transfer_queue.write(place, np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    @synchronized
    def queue_read(self, place: Place, nbytes: int) -> Transfer:
        """Queue a small copy from a GPU. Its result can be awaited while work that was queued later is running."""
        return self._transfer_queue.read(place, nbytes)

    @synchronized
    def stage(self, array: np.ndarray, staging: Buffer) -> Buffer:
        """Return a buffer from which the next launch can read `array`, which must not change until then.

        A GPU gets a copy in `staging`. A CPU reads the array where it is.
        """
        if self.hardware.family != "cpu":
            self.write(staging, array)
            return staging
        # Waiting releases the arrays that were staged before, so that they do not pile up.
        self.wait()
        source = np.ascontiguousarray(array)
        return wrap_memory(source.ctypes.data, source.nbytes, source)

    @synchronized
    def read_into(self, array: np.ndarray, place: Place) -> None:
        """Fill the contiguous `array` from the device, after all queued work."""
        target = array.reshape(-1).view(np.uint8)
        if self.hardware.family == "cpu":
            target[:] = self._host_view(place, target.size)
            return
        for chunk, pinned, source in self._transfer_chunks(target, place):
            # A driver that executes nothing then gives zeros, and not the last upload.
            pinned[:] = 0
            self._copy_and_wait(self._pinned, source, chunk.size)
            chunk[:] = pinned

    def _copy_and_wait(self, target: Place, source: Place, nbytes: int) -> None:
        try:
            self.copy(target, source, nbytes)
        finally:
            # Wait even after Ctrl-C, since the next transfer overwrites the pinned memory.
            self.wait()

    def read(self, place: Place, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        """Copy from the device into a new array, after all queued work."""
        array = np.empty(shape, dtype)
        self.read_into(array, place)
        return array

    @synchronized
    def copy(self, target: Place, source: Place, nbytes: int) -> None:
        """Copy within the device, after all queued work. The copy may still be running when this returns."""
        if self.hardware.family == "cpu":
            self.write(target, self._host_view(source, nbytes))
            return
        self._queue_copy(target, source, nbytes)

    def _queue_copy(self, target: Place, source: Place, nbytes: int) -> Event:
        event = self.commands.copy(target.at(0), source.at(0), nbytes)
        self.retain(event, (target, source))
        return event

    @synchronized
    def retain(self, event: Event, owner: object) -> None:
        """Keep `owner` alive, and so all memory that it refers to, until `event` is complete."""
        self._running.append((event, owner))
        self._release_completed()

    def _release_completed(self) -> None:
        """Let go of the work that has ended, other than the latest, and raise if any of it failed."""
        while len(self._running) > 1:
            oldest_event, _ = self._running[0]
            if not oldest_event.is_complete():
                break
            self._running.popleft()

    def _wait_for(self, event: Event) -> None:
        """Wait for `event`, and raise if any work up to it failed."""
        event.wait()
        self._release_completed()

    @synchronized
    def trim(self) -> None:
        """Free the programs and the pinned memory that are kept for later work. They return when they are needed."""
        self.wait()
        if self._copy_queue:
            self._copy_queue.trim()
        self.programs.clear()
        vars(self).pop("_pinned", None)
        vars(self).pop("_transfer_queue", None)

    @synchronized
    def wait(self) -> None:
        """Wait for all queued work, and raise if any of it failed. Copies that nothing has acquired may go on."""
        if self._running:
            self.commands.finish()
        while self._running:
            event, _ = self._running.popleft()
            # The command has ended, but only its event tells whether it failed.
            event.wait()
        if self._copy_queue:
            self._copy_queue.release_completed()
