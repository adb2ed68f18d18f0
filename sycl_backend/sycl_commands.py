"""Builds and launches kernels through dpctl, for a caller whose arrays live in a Level Zero context.

OpenCL cannot reach such a context, and it takes kernels only as SPIR-V. This implements `Commands` in commands.py.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from sycl_backend.commands import BuildFailure, Invocation, Value
from sycl_backend.errors import DeviceFault
from sycl_backend.memory import Pointer
from sycl_backend.runtime import dpctl
from sycl_backend.spirv import compile_to_spirv

# dpctl takes a kernel's scalar arguments only as ctypes objects.
_SCALAR_TYPES: dict[str, Any] = {
    "int": ctypes.c_int32,
    "long": ctypes.c_int64,
    "ulong": ctypes.c_uint64,
    "float": ctypes.c_float,
}


class SyclEvent:
    """The completion of a queued command, as a `dpctl.SyclEvent` reports it."""

    def __init__(self, event: Any) -> None:
        self.native = event

    def wait(self) -> None:
        self.native.wait()

    def is_complete(self) -> bool:
        return bool(self.native.execution_status == dpctl.event_status_type.complete)

    def seconds(self) -> float:
        """Wait for the command, and return how long it ran."""
        self.wait()
        return float(self.native.profiling_info_end - self.native.profiling_info_start) / 1e9


class SyclCommands:
    """An in-order `dpctl.SyclQueue`. `name` is the device's, for error messages, and SPIR-V is made for `chip`."""

    divides_exactly = True

    def __init__(self, queue: Any, name: str, chip: str) -> None:
        self._queue = queue
        self._name = name
        self._chip = chip
        # These 8 bytes stand in for null pointers, which dpctl cannot pass. `finish` also uses them.
        self._spare_memory = dpctl.memory.MemoryUSMDevice(8, queue=queue)
        self._n_finished = 0

    def _fault(self, cause: object) -> DeviceFault:
        return DeviceFault(f"{self._name} was reset or lost ({cause}); start again")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (dpctl.SyclKernelSubmitError, RuntimeError) as failure:
            raise self._fault(failure) from None

    def compile(self, text: str, options: str) -> tuple[Any, bytes]:
        """Build OpenCL C. Return the program, and the SPIR-V from which `load` makes it again."""
        binary = compile_to_spirv(text, options, self._chip)
        return self.load(binary, options), binary

    def load(self, binary: bytes, options: str) -> Any:
        try:
            return dpctl.program.create_program_from_spirv(self._queue, binary, options)
        except dpctl.program.SyclProgramCompilationError:
            raise BuildFailure from None

    def _as_usm_memory(self, pointer: Pointer, nbytes: int = 1) -> Any:
        """Wrap device memory in the object that dpctl takes for it. The object keeps the memory alive."""
        interface = {
            "data": (pointer.address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "strides": None,
            "version": 1,
            "syclobj": self._queue,
        }
        described = SimpleNamespace(__sycl_usm_array_interface__=interface, owner=pointer.buffer.allocation)
        return dpctl.memory.as_usm_memory(described)

    def _argument(self, value: Value) -> Any:
        if value is None:
            return self._spare_memory
        if isinstance(value, Pointer):
            # A driver refuses an address just past an allocation.
            is_inside = value.offset < value.buffer.nbytes
            return self._as_usm_memory(value) if is_inside else self._spare_memory
        return _SCALAR_TYPES[value.c_type](value.value)

    def bind(self, invocation: Invocation) -> Any:
        """Return the arguments of `SyclQueue.submit_async` for one launch."""
        kernel = invocation.program.get_sycl_kernel(invocation.entry)
        arguments = [self._argument(value) for value in invocation.values]
        return kernel, arguments, [invocation.work_items], [invocation.group_size]

    def submit(self, calls: Sequence[Any]) -> SyclEvent:
        """Queue the calls, and return the last one's event."""
        with self._translating_errors():
            events = [self._queue.submit_async(*call) for call in calls]
        return SyclEvent(events[-1])

    def copy(self, target: Pointer, source: Pointer, nbytes: int, after: Sequence[SyclEvent] = ()) -> SyclEvent:
        if after:
            self.wait_on_device(after)
        with self._translating_errors():
            target_memory = self._as_usm_memory(target, nbytes)
            source_memory = self._as_usm_memory(source, nbytes)
            return SyclEvent(self._queue.memcpy_async(target_memory, source_memory, nbytes))

    def wait_on_device(self, events: Sequence[SyclEvent]) -> SyclEvent:
        """Make all later commands wait for `events`, which may be another queue's. The host does not wait."""
        with self._translating_errors():
            return SyclEvent(self._queue.submit_barrier([event.native for event in events]))

    def touch(self, memory: Pointer) -> bool:
        """Copy a byte within an allocation, and wait. Return False if the device has no room to hold the allocation."""
        try:
            self.copy(memory.at(1), memory, 1).wait()
        except DeviceFault:
            return False
        return True

    def mark(self) -> SyclEvent:
        """Return an event for all that is queued so far, oneDNN's work included."""
        with self._translating_errors():
            return SyclEvent(self._queue.submit_barrier())

    def finish(self) -> None:
        """Wait until the queue is empty, and raise if the device has failed.

        dpctl's waits swallow faults. So a number is sent to the device, and must come back to show that it works.
        """
        self._n_finished += 1
        sent = np.array([self._n_finished], np.int64)
        returned = np.zeros(1, np.int64)
        with self._translating_errors():
            self._queue.memcpy(self._spare_memory, sent.view(np.uint8), sent.nbytes)
            self._queue.memcpy(returned.view(np.uint8), self._spare_memory, returned.nbytes)
        if returned != sent:
            raise self._fault("it no longer answers")
