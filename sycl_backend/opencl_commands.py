"""The OpenCL queue under a dpctl queue. Each call has a kernel object of its own, so a launch sets no argument."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from sycl_backend import opencl
from sycl_backend.commands import BuildFailure, Invocation
from sycl_backend.errors import DeviceFault, Error, OutOfMemory
from sycl_backend.memory import Pointer

_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_EXECUTION_STATUS, _STARTED, _ENDED = 0x11D3, 0x1282, 0x1283
_INDIRECT_DEVICE_ACCESS = 0x4201
_NO_DEVICE_MEMORY, _NO_HOST_MEMORY = -4, -6
_REFUSALS = range(-72, -29)  # of an invalid call, which leave the device as it was


class _Owned:
    """A handle that is released with this object."""

    def __init__(self, handle: int | None, release: Any) -> None:
        self.handle, self._release = handle, release

    def __del__(self) -> None:
        if self.handle:
            self._release(self.handle)


class OpenClEvent(_Owned):
    def __init__(self, commands: "OpenClCommands", handle: int | None) -> None:
        super().__init__(handle, opencl.api().ReleaseEvent)
        self._commands = commands

    def _number(self, function: Any, key: int) -> int:
        return int.from_bytes(opencl.query(function, self.handle, key), "little", signed=True)

    def wait(self) -> None:
        self._commands.check(opencl.api().WaitForEvents(1, byref(c_void_p(self.handle))), "running", ran=True)

    def is_complete(self) -> bool:
        status = c_int()
        refusal = opencl.api().GetEventInfo(self.handle, _EXECUTION_STATUS, 4, byref(status), None)
        self._commands.check(refusal or min(status.value, 0), "running", ran=True)
        return not status.value

    def seconds(self) -> float:
        self.wait()
        started, ended = (self._number(opencl.api().GetEventProfilingInfo, key) for key in (_STARTED, _ENDED))
        return (ended - started) / 1e9


class _Call(_Owned):
    def __init__(self, handle: int | None, queue: int, invocation: Invocation) -> None:
        super().__init__(handle, opencl.api().ReleaseKernel)
        self.invocation = invocation  # keeps the program and the memory
        sizes = (byref(c_size_t(size)) for size in (invocation.work_items, invocation.group_size))
        self.arguments = c_void_p(queue), c_void_p(handle), 1, None, *sizes, 0, None


class OpenClCommands:
    def __init__(self, sycl_queue: Any, name: str) -> None:
        device = sycl_queue.sycl_device
        self._name, self._cl, self._usm = name, opencl.api(), opencl.usm_api(device)
        self.handle, self.context = opencl.native(sycl_queue), opencl.native(sycl_queue.sycl_context)
        self._device = c_void_p(opencl.native(device))
        self._fault = ""
        self.divides_exactly = device.is_cpu or opencl.divides_exactly(device)

    def check(self, status: int, doing: str, ran: bool = False) -> None:
        """After a fault every later call fails too, since a driver may go on as if nothing had happened."""
        if status and not self._fault:
            cause = f"while {doing} (OpenCL error {status})"
            if status in (_NO_DEVICE_MEMORY, _NO_HOST_MEMORY) and not ran:
                raise OutOfMemory(f"not enough memory: {self._name} ran out {cause}")
            if status in _REFUSALS and not ran:
                raise Error(f"the driver of {self._name} refused a call {cause}")
            self._fault = f"{self._name} was reset, lost or out of resources {cause}; start again, or use -dev cpu"
        if self._fault:
            raise DeviceFault(self._fault)

    def _build(self, handle: int | None, status: c_int, options: str) -> _Owned:
        program = _Owned(handle, self._cl.ReleaseProgram)
        if failure := status.value or self._cl.BuildProgram(
            handle, 1, byref(self._device), options.encode(), None, None
        ):
            self.check(failure * (failure == _NO_HOST_MEMORY), "building a kernel")
            log = opencl.query(self._cl.GetProgramBuildInfo, handle, self._device, _BUILD_LOG) if handle else b""
            raise BuildFailure(log.rstrip(b"\0").decode(errors="replace"))
        return program

    def compile(self, text: str, options: str) -> tuple[_Owned, bytes]:
        source, status = c_char_p(text.encode()), c_int()
        handle = self._cl.CreateProgramWithSource(self.context, 1, byref(source), None, byref(status))
        program = self._build(handle, status, options)
        # There is an entry for each device of the context, and only ours was built for.
        sizes = memoryview(opencl.query(self._cl.GetProgramInfo, handle, _BINARY_SIZES)).cast("Q")
        binaries = [ctypes.create_string_buffer(size) for size in sizes]
        places = (c_void_p * len(sizes))(*map(ctypes.addressof, binaries))
        refused = self._cl.GetProgramInfo(handle, _BINARIES, ctypes.sizeof(places), places, None)
        return program, b"" if refused else max(binaries, key=len).raw

    def load(self, binary: bytes, options: str) -> _Owned:
        given, status = (byref(c_size_t(len(binary))), byref(c_char_p(binary))), c_int()
        handle = self._cl.CreateProgramWithBinary(self.context, 1, byref(self._device), *given, None, byref(status))
        return self._build(handle, status, options)

    def bind(self, invocation: Invocation) -> _Call:
        status, doing = c_int(), f"preparing {invocation.entry}"
        kernel = self._cl.CreateKernel(invocation.program.handle, invocation.entry.encode(), byref(status))
        self.check(status.value, doing)
        call, failure = _Call(kernel, self.handle, invocation), 0
        for index, value in enumerate(invocation.values):
            if isinstance(value, Pointer):
                # A driver refuses an address just past an allocation.
                address = value.address if value.offset < value.buffer.nbytes else None
                failure = self._usm.SetKernelArgMemPointerINTEL(kernel, index, address)
                if value.buffer.holds_addresses and not failure:
                    failure = self._cl.SetKernelExecInfo(kernel, _INDIRECT_DEVICE_ACCESS, 4, byref(c_int(1)))
            elif value is None:
                failure = self._usm.SetKernelArgMemPointerINTEL(kernel, index, None)
            else:
                failure = self._cl.SetKernelArg(kernel, index, ctypes.sizeof(value), byref(value))
            if failure:
                self.check(failure, doing)
        return call

    def _started(self, doing: str, enqueue: Any, *arguments: Any) -> OpenClEvent:
        handle = c_void_p()
        self.check(enqueue(*arguments, byref(handle)) or self._cl.Flush(self.handle), doing)
        return OpenClEvent(self, handle.value)

    def submit(self, calls: Sequence[_Call]) -> OpenClEvent:
        enqueue = self._cl.EnqueueNDRangeKernel
        for call in calls[:-1]:
            if status := enqueue(*call.arguments, None):
                self.check(status, f"launching {call.invocation.entry}")
        return self._started(f"launching {calls[-1].invocation.entry}", enqueue, *calls[-1].arguments)

    def copy(self, target: Pointer, source: Pointer, nbytes: int) -> OpenClEvent:
        arguments = self.handle, False, target.address, source.address, nbytes, 0, None
        return self._started("copying", self._usm.EnqueueMemcpyINTEL, *arguments)

    def mark(self) -> OpenClEvent:
        return self._started("running", self._cl.EnqueueMarkerWithWaitList, self.handle, 0, None)

    def finish(self) -> None:
        self.check(self._cl.Finish(self.handle), "running", ran=True)
