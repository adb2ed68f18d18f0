"""Builds and launches kernels through OpenCL's C API, on the queue that lies under a dpctl queue.

This is the usual implementation of `Commands` in commands.py. Each call has a kernel object of its own, with its
arguments already set, so submitting it again sets none.
"""

from collections.abc import Callable, Sequence
from typing import Any

from sycl_backend import opencl
from sycl_backend.commands import BuildFailure, Invocation, Scalar, Value
from sycl_backend.errors import DeviceFault, Error, OutOfMemory
from sycl_backend.memory import Pointer

_CL_PROGRAM_BINARY_SIZES = 0x1165
_CL_PROGRAM_BINARIES = 0x1166
_CL_PROGRAM_BUILD_LOG = 0x1183
_CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3
_CL_PROFILING_COMMAND_START = 0x1282
_CL_PROFILING_COMMAND_END = 0x1283
_CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL = 0x4201

_CL_SUCCESS = 0
_CL_COMPLETE = 0
_CL_MEM_OBJECT_ALLOCATION_FAILURE = -4
_CL_OUT_OF_RESOURCES = -5
_CL_OUT_OF_HOST_MEMORY = -6
# These are the CL_INVALID_... errors, which refuse a call and leave the device as it was.
_INVALID_CALL_ERRORS = range(-72, -29)

# This maps OpenCL C's scalar types to the host's.
_HOST_TYPES = {"int": "int32_t", "long": "int64_t", "ulong": "uint64_t", "float": "float"}


class _Resource:
    """An OpenCL handle that is released when this object is collected."""

    def __init__(self, handle: int, release: Callable[[int], int]) -> None:
        self.handle = handle
        self._release = release

    def __del__(self) -> None:
        if self.handle:
            self._release(self.handle)


class OpenClEvent(_Resource):
    """The completion of a queued command. Each method raises if the device has failed."""

    def __init__(self, commands: "OpenClCommands", handle: int) -> None:
        super().__init__(handle, opencl.api().clReleaseEvent)
        self._commands = commands

    def wait(self) -> None:
        self._commands.check(opencl.api().clWaitForEvents(1, [self.handle]), "running", ran=True)

    def is_complete(self) -> bool:
        ffi = opencl.ffi()
        state = ffi.new("int *")
        key = _CL_EVENT_COMMAND_EXECUTION_STATUS
        status = opencl.api().clGetEventInfo(self.handle, key, ffi.sizeof("int"), state, ffi.NULL)
        # A negative state is the error with which the command ended.
        self._commands.check(status or min(state[0], 0), "running", ran=True)
        return bool(state[0] == _CL_COMPLETE)

    def _nanoseconds(self, key: int) -> int:
        answer = opencl.query(opencl.api().clGetEventProfilingInfo, self.handle, key)
        return int.from_bytes(answer, "little", signed=True)

    def seconds(self) -> float:
        """Wait for the command, and return how long it ran."""
        self.wait()
        return (self._nanoseconds(_CL_PROFILING_COMMAND_END) - self._nanoseconds(_CL_PROFILING_COMMAND_START)) / 1e9


class _Call(_Resource):
    """A kernel object, with all arguments of clEnqueueNDRangeKernel except the last, which receives the event."""

    def __init__(self, kernel: int, queue: int, invocation: Invocation) -> None:
        super().__init__(kernel, opencl.api().clReleaseKernel)
        ffi = opencl.ffi()
        # The invocation keeps the program and the memory alive.
        self.invocation = invocation
        global_size = ffi.new("size_t *", invocation.work_items)
        local_size = ffi.new("size_t *", invocation.group_size)
        self.arguments = (queue, kernel, 1, ffi.NULL, global_size, local_size, 0, ffi.NULL)


class OpenClCommands:
    """The in-order OpenCL queue under `sycl_queue`. `name` is the device's, for error messages."""

    def __init__(self, sycl_queue: Any, name: str) -> None:
        device = sycl_queue.sycl_device
        self._name = name
        self._ffi = opencl.ffi()
        self._cl = opencl.api()
        self._usm = opencl.usm_api(device)
        self.handle = opencl.native(sycl_queue)
        self.context = opencl.native(sycl_queue.sycl_context)
        self._device = opencl.native(device)
        self._fault = ""
        self.divides_exactly = device.is_cpu or opencl.divides_exactly(device)

    def check(self, status: int, doing: str, ran: bool = False) -> None:
        """Raise if `status` is an OpenCL error. With `ran`, it comes from work that had started, so it is a fault.

        After a fault every later call fails too, since a driver may go on as if nothing had happened.
        """
        if status and not self._fault:
            cause = f"while {doing} (OpenCL error {status})"
            if status in (_CL_MEM_OBJECT_ALLOCATION_FAILURE, _CL_OUT_OF_HOST_MEMORY) and not ran:
                raise OutOfMemory(f"not enough memory: {self._name} ran out {cause}")
            if status in _INVALID_CALL_ERRORS and not ran:
                raise Error(f"the driver of {self._name} refused a call {cause}")
            self._fault = f"{self._name} was reset, lost or out of resources {cause}; start again, or use -dev cpu"
        if self._fault:
            raise DeviceFault(self._fault)

    def _build(self, handle: int, creation_status: int, options: str) -> _Resource:
        """Build a program that was just created, and take ownership of its handle."""
        program = _Resource(handle, self._cl.clReleaseProgram)
        null = self._ffi.NULL
        status = creation_status or self._cl.clBuildProgram(handle, 1, [self._device], options.encode(), null, null)
        if status == _CL_SUCCESS:
            return program
        # A lack of memory, or an earlier fault of the device, is not the program's doing.
        self.check(status if status == _CL_OUT_OF_HOST_MEMORY else _CL_SUCCESS, "building a kernel")
        log = b""
        if handle:
            log = opencl.query(self._cl.clGetProgramBuildInfo, handle, self._device, _CL_PROGRAM_BUILD_LOG)
        raise BuildFailure(log.rstrip(b"\0").decode(errors="replace"))

    def _binary_of(self, program: _Resource) -> bytes:
        """Return a built program's binary, or nothing if the driver withholds it."""
        ffi = self._ffi
        sizes = memoryview(opencl.query(self._cl.clGetProgramInfo, program.handle, _CL_PROGRAM_BINARY_SIZES)).cast("Q")
        binaries = [ffi.new("char[]", size) for size in sizes]
        pointers = ffi.new("char *[]", binaries)
        if self._cl.clGetProgramInfo(program.handle, _CL_PROGRAM_BINARIES, ffi.sizeof(pointers), pointers, ffi.NULL):
            return b""
        # There is an entry for each device of the context, and all but ours are empty.
        return bytes(ffi.buffer(max(binaries, key=len)))

    def compile(self, text: str, options: str) -> tuple[_Resource, bytes]:
        """Build OpenCL C. Return the program, and a binary from which `load` makes it again."""
        source = self._ffi.new("char[]", text.encode())
        status = self._ffi.new("int *")
        handle = self._cl.clCreateProgramWithSource(self.context, 1, [source], self._ffi.NULL, status)
        program = self._build(handle, status[0], options)
        return program, self._binary_of(program)

    def load(self, binary: bytes, options: str) -> _Resource:
        data = self._ffi.from_buffer(binary)
        status = self._ffi.new("int *")
        handle = self._cl.clCreateProgramWithBinary(
            self.context, 1, [self._device], [len(binary)], [data], self._ffi.NULL, status
        )
        return self._build(handle, status[0], options)

    def _set_pointer(self, kernel: int, index: int, pointer: Pointer) -> int:
        # A driver refuses an address just past an allocation, so that becomes null.
        address = pointer.address if pointer.offset < pointer.buffer.nbytes else 0
        status: int = self._usm.clSetKernelArgMemPointerINTEL(kernel, index, address)
        if status == _CL_SUCCESS and pointer.buffer.holds_addresses:
            enabled = self._ffi.new("int *", 1)
            key = _CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL
            status = self._cl.clSetKernelExecInfo(kernel, key, self._ffi.sizeof("int"), enabled)
        return status

    def _set_scalar(self, kernel: int, index: int, scalar: Scalar) -> int:
        host_type = _HOST_TYPES[scalar.c_type]
        # The cast wraps around as C does, so a bit mask such as 0x80000000 fits an int.
        value = self._ffi.new(f"{host_type} *", self._ffi.cast(host_type, scalar.value))
        return int(self._cl.clSetKernelArg(kernel, index, self._ffi.sizeof(host_type), value))

    def _set_argument(self, kernel: int, index: int, value: Value) -> int:
        """Set one argument of a kernel object, and return OpenCL's status."""
        if isinstance(value, Pointer):
            return self._set_pointer(kernel, index, value)
        if value is None:
            return int(self._usm.clSetKernelArgMemPointerINTEL(kernel, index, 0))
        return self._set_scalar(kernel, index, value)

    def bind(self, invocation: Invocation) -> _Call:
        """Create a kernel object and set its arguments. The result can be submitted any number of times."""
        doing = f"preparing {invocation.entry}"
        creation_status = self._ffi.new("int *")
        kernel = self._cl.clCreateKernel(invocation.program.handle, invocation.entry.encode(), creation_status)
        self.check(creation_status[0], doing)
        call = _Call(kernel, self.handle, invocation)
        for index, value in enumerate(invocation.values):
            self.check(self._set_argument(kernel, index, value), doing)
        return call

    def _enqueue_and_flush(self, doing: str, enqueue: Callable[..., int], *arguments: Any) -> OpenClEvent:
        """Call a clEnqueue... function, whose last argument receives the event, and make the device start."""
        event = self._ffi.new("handle *")
        self.check(enqueue(*arguments, event) or self._cl.clFlush(self.handle), doing)
        return OpenClEvent(self, event[0])

    def submit(self, calls: Sequence[_Call]) -> OpenClEvent:
        """Queue the calls, and return the last one's event."""
        enqueue = self._cl.clEnqueueNDRangeKernel
        no_event = self._ffi.NULL
        for call in calls[:-1]:
            if status := enqueue(*call.arguments, no_event):
                self.check(status, f"launching {call.invocation.entry}")
        last = calls[-1]
        return self._enqueue_and_flush(f"launching {last.invocation.entry}", enqueue, *last.arguments)

    def _wait_list(self, events: Sequence[OpenClEvent]) -> tuple[int, Any]:
        return len(events), [event.handle for event in events] or self._ffi.NULL

    def copy(self, target: Pointer, source: Pointer, nbytes: int, after: Sequence[OpenClEvent] = ()) -> OpenClEvent:
        blocking = False
        arguments = (self.handle, blocking, target.address, source.address, nbytes, *self._wait_list(after))
        return self._enqueue_and_flush("copying", self._usm.clEnqueueMemcpyINTEL, *arguments)

    def wait_on_device(self, events: Sequence[OpenClEvent]) -> OpenClEvent:
        """Make all later commands wait for `events`, which may be another queue's. The host does not wait."""
        barrier = self._cl.clEnqueueBarrierWithWaitList
        return self._enqueue_and_flush("running", barrier, self.handle, *self._wait_list(events))

    def touch(self, memory: Pointer) -> bool:
        """Copy a byte within an allocation, and wait. Return False if the device has no room to hold the allocation."""
        blocking = True
        null = self._ffi.NULL
        target = memory.at(1).address
        status = self._usm.clEnqueueMemcpyINTEL(self.handle, blocking, target, memory.address, 1, 0, null, null)
        is_full = status == _CL_OUT_OF_RESOURCES
        self.check(_CL_SUCCESS if is_full else status, "allocating")
        return not is_full

    def mark(self) -> OpenClEvent:
        """Return an event for all that is queued so far, oneDNN's work included."""
        return self._enqueue_and_flush("running", self._cl.clEnqueueMarkerWithWaitList, self.handle, 0, self._ffi.NULL)

    def finish(self) -> None:
        self.check(self._cl.clFinish(self.handle), "running", ran=True)
