"""A queue in a caller's Level Zero context, which only dpctl reaches, and which takes kernels as SPIR-V."""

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


class SyclEvent:
    def __init__(self, event: Any) -> None:
        self._event = event

    def wait(self) -> None:
        self._event.wait()

    def is_complete(self) -> bool:
        return bool(self._event.execution_status == dpctl.event_status_type.complete)

    def seconds(self) -> float:
        self.wait()
        return float(self._event.profiling_info_end - self._event.profiling_info_start) / 1e9


class SyclCommands:
    divides_exactly = True

    def __init__(self, queue: Any, name: str, chip: str) -> None:
        self._queue, self._name, self._chip = queue, name, chip
        self._word, self._n_finished = dpctl.memory.MemoryUSMDevice(8, queue=queue), 0

    def _fault(self, cause: object) -> DeviceFault:
        return DeviceFault(f"{self._name} was reset or lost ({cause}); start again")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (dpctl.SyclKernelSubmitError, RuntimeError) as failure:
            raise self._fault(failure) from None

    def compile(self, text: str, options: str) -> tuple[Any, bytes]:
        binary = compile_to_spirv(text, options, self._chip)
        return self.load(binary, options), binary

    def load(self, binary: bytes, options: str) -> Any:
        try:
            return dpctl.program.create_program_from_spirv(self._queue, binary, options)
        except dpctl.program.SyclProgramCompilationError:
            raise BuildFailure from None

    def _usm(self, place: Pointer, nbytes: int = 1) -> Any:
        interface: dict[str, Any] = {"data": (place.address, False), "shape": (nbytes,), "typestr": "|u1"}
        interface |= {"strides": None, "version": 1, "syclobj": self._queue}
        described = SimpleNamespace(__sycl_usm_array_interface__=interface, owner=place.buffer.allocation)
        return dpctl.memory.as_usm_memory(described)

    def _argument(self, value: Value) -> Any:
        if isinstance(value, Pointer):
            return self._usm(value) if value.offset < value.buffer.nbytes else self._word
        return self._word if value is None else value

    def bind(self, invocation: Invocation) -> Any:
        program, entry, values, work_items, group_size = invocation
        return program.get_sycl_kernel(entry), [*map(self._argument, values)], [work_items], [group_size]

    def submit(self, calls: Sequence[Any]) -> SyclEvent:
        with self._translated():
            return SyclEvent([self._queue.submit_async(*call) for call in calls][-1])

    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> SyclEvent:
        with self._translated():
            return SyclEvent(self._queue.memcpy_async(self._usm(target, nbytes), self._usm(source, nbytes), nbytes))

    def mark(self) -> SyclEvent:
        with self._translated():
            return SyclEvent(self._queue.submit_barrier())

    def finish(self) -> None:
        """dpctl's waits swallow faults, so a number must come back from the device to show that it still works."""
        self._n_finished += 1
        sent, returned = np.array([self._n_finished], np.int64), np.zeros(1, np.int64)
        with self._translated():
            self._queue.memcpy(self._word, sent.view(np.uint8), 8)
            self._queue.memcpy(returned.view(np.uint8), self._word, 8)
        if returned != sent:
            raise self._fault("it no longer answers")
