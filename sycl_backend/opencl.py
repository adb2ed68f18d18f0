"""The few OpenCL queries that dpctl does not pass on: a device's extensions and version, and a compiler's log."""

from functools import cache
from typing import Any

from sycl_backend.runtime import dpctl
from sycl_backend.system import library_path

_DECLARATIONS = """
void *_ZNK4sycl3_V16device9getNativeEv(void *);
void *_ZNK4sycl3_V17context9getNativeEv(void *);
int clGetDeviceInfo(void *, unsigned, size_t, void *, size_t *);
void *clCreateProgramWithSource(void *, unsigned, const char **, const size_t *, int *);
int clBuildProgram(void *, unsigned, void **, const char *, void *, void *);
int clGetProgramBuildInfo(void *, void *, unsigned, size_t, void *, size_t *);
int clReleaseProgram(void *);
"""
_SINGLE_FP_CONFIG, _EXTENSIONS, _HOST_UNIFIED_MEMORY, _BUILD_LOG = 0x101B, 0x1030, 0x1035, 0x1183
_IP_VERSION_INTEL = 0x4250
_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7


@cache
def _libraries() -> tuple[Any, Any, Any]:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi, ffi.dlopen(library_path("sycl")), ffi.dlopen(library_path("opencl"))


def _native_device(device: dpctl.SyclDevice) -> Any:
    ffi, sycl, _ = _libraries()
    return sycl._ZNK4sycl3_V16device9getNativeEv(ffi.cast("void *", device.addressof_ref()))


def _query(function: Any, *arguments: Any) -> bytes:
    """The answer to a clGet...Info call; empty where the driver does not know the question."""
    ffi = _libraries()[0]
    size = ffi.new("size_t *")
    if function(*arguments, 0, ffi.NULL, size):
        return b""
    answer = ffi.new("char[]", size[0])
    function(*arguments, size[0], answer, ffi.NULL)
    return bytes(ffi.buffer(answer))


def _device_info(device: dpctl.SyclDevice, key: int) -> bytes:
    return _query(_libraries()[2].clGetDeviceInfo, _native_device(device), key)


def extensions(device: dpctl.SyclDevice) -> frozenset[str]:
    return frozenset(_device_info(device, _EXTENSIONS).rstrip(b"\0").decode().split())


def shares_host_memory(device: dpctl.SyclDevice) -> bool:
    return any(_device_info(device, _HOST_UNIFIED_MEMORY))


def divides_exactly(device: dpctl.SyclDevice) -> bool:
    return bool(int.from_bytes(_device_info(device, _SINGLE_FP_CONFIG), "little") & _CORRECTLY_ROUNDED_DIVIDE_SQRT)


def ip_version(device: dpctl.SyclDevice) -> tuple[int, int]:
    """An Intel GPU's architecture and release numbers, such as (20, 1) for the B580."""
    version = int.from_bytes(_device_info(device, _IP_VERSION_INTEL), "little")
    return version >> 22, version >> 14 & 0xFF


def build_log(queue: dpctl.SyclQueue, text: str, options: str) -> str:
    """Build `text` again to learn why it failed."""
    ffi, sycl, opencl = _libraries()
    device = _native_device(queue.sycl_device)
    context = sycl._ZNK4sycl3_V17context9getNativeEv(ffi.cast("void *", queue.sycl_context.addressof_ref()))
    program = opencl.clCreateProgramWithSource(context, 1, [ffi.new("char[]", text.encode())], ffi.NULL, ffi.NULL)
    opencl.clBuildProgram(program, 1, [device], options.encode(), ffi.NULL, ffi.NULL)
    log = _query(opencl.clGetProgramBuildInfo, program, device, _BUILD_LOG)
    opencl.clReleaseProgram(program)
    return log.rstrip(b"\0").decode(errors="replace")
