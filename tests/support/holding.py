"""Holds an OpenCL queue open, so that whatever fails to wait for it runs early."""

import threading
from contextlib import contextmanager

import cffi

from sycl_backend.libraries import library_path
from sycl_backend.opencl_commands import OpenClEvent

_CL_COMPLETE = 0


@contextmanager
def held_queue(commands, seconds=0.3):
    """Keep the commands that are queued next from starting for `seconds`. Yield an event that is set as they may."""
    ffi = cffi.FFI()
    ffi.cdef("uintptr_t clCreateUserEvent(uintptr_t, int *); int clSetUserEventStatus(uintptr_t, int);")
    opencl = ffi.dlopen(library_path("opencl"))
    gate = OpenClEvent(commands, opencl.clCreateUserEvent(commands.context, ffi.NULL))
    released = threading.Event()

    def release():
        released.set()
        opencl.clSetUserEventStatus(gate.handle, _CL_COMPLETE)

    commands.wait_on_device([gate])
    timer = threading.Timer(seconds, release)
    timer.start()
    try:
        yield released
    finally:
        timer.join()
