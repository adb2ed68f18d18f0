"""OpenCL's C API through cffi, and queries of a device that dpctl does not offer.

We call OpenCL on the handles that lie under dpctl's objects, because OpenCL reports every fault and returns a built
program's binary, and dpctl does neither. In this file a `device` is a `dpctl.SyclDevice`.
"""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

from host_os import NATIVE_HANDLE_SYMBOLS
from sycl_backend.libraries import library_path, symbol_address

# Handles and device addresses are declared as integers, which is how Python holds them.
_DECLARATIONS = """
typedef uintptr_t handle;
handle clCreateProgramWithSource(handle context, unsigned count, char **texts, size_t *lengths, int *status);
handle clCreateProgramWithBinary(handle context, unsigned n_devices, handle *devices, size_t *lengths, char **binaries,
                                 int *binary_status, int *status);
int clBuildProgram(handle program, unsigned n_devices, handle *devices, const char *options, void *notify, void *data);
handle clCreateKernel(handle program, const char *name, int *status);
int clSetKernelArg(handle kernel, unsigned index, size_t size, void *value);
int clSetKernelExecInfo(handle kernel, unsigned key, size_t size, void *value);
int clEnqueueNDRangeKernel(handle queue, handle kernel, unsigned n_dims, size_t *offset, size_t *global_size,
                           size_t *local_size, unsigned n_waits, handle *waits, handle *event);
int clEnqueueMarkerWithWaitList(handle queue, unsigned n_waits, handle *waits, handle *event);
int clEnqueueBarrierWithWaitList(handle queue, unsigned n_waits, handle *waits, handle *event);
int clFlush(handle queue);
int clFinish(handle queue);
int clWaitForEvents(unsigned count, handle *events);
int clGetDeviceInfo(handle device, unsigned key, size_t size, void *value, size_t *size_needed);
int clGetEventInfo(handle event, unsigned key, size_t size, void *value, size_t *size_needed);
int clGetEventProfilingInfo(handle event, unsigned key, size_t size, void *value, size_t *size_needed);
int clGetProgramInfo(handle program, unsigned key, size_t size, void *value, size_t *size_needed);
int clGetProgramBuildInfo(handle program, handle device, unsigned key, size_t size, void *value, size_t *size_needed);
void *clGetExtensionFunctionAddressForPlatform(handle platform, const char *name);
int clReleaseEvent(handle event);
int clReleaseKernel(handle kernel);
int clReleaseProgram(handle program);

typedef int (*clSetKernelArgMemPointerINTEL_fn)(handle kernel, unsigned index, uintptr_t address);
typedef int (*clEnqueueMemcpyINTEL_fn)(handle queue, unsigned blocking, uintptr_t target, uintptr_t source, size_t size,
                                       unsigned n_waits, handle *waits, handle *event);
typedef handle (*get_native_fn)(uintptr_t sycl_object, int *unused);
"""
_USM_FUNCTIONS = ("clSetKernelArgMemPointerINTEL", "clEnqueueMemcpyINTEL")

_CL_DEVICE_SINGLE_FP_CONFIG = 0x101B
_CL_DEVICE_EXTENSIONS = 0x1030
_CL_DEVICE_PLATFORM = 0x1031
_CL_DEVICE_HOST_UNIFIED_MEMORY = 0x1035
_CL_DEVICE_LUID_VALID_KHR = 0x106C
_CL_DEVICE_LUID_KHR = 0x106D
_CL_DEVICE_PCI_BUS_INFO_KHR = 0x410F
_CL_DEVICE_IP_VERSION_INTEL = 0x4250
_CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7


@cache
def ffi() -> Any:
    """Return the `cffi.FFI` that knows OpenCL's types."""
    import cffi

    interface = cffi.FFI()
    interface.cdef(_DECLARATIONS)
    return interface


@cache
def api() -> SimpleNamespace:
    """Return the core functions, by their C names."""
    loader = ffi().dlopen(library_path("opencl"))
    return SimpleNamespace(**{name: getattr(loader, name) for name in dir(loader)})


def usm_api(device: Any) -> SimpleNamespace:
    """Return the functions of Intel's extension for unified shared memory (USM), which each driver has for itself."""
    platform = _integer_info(device, _CL_DEVICE_PLATFORM)
    functions = {}
    for name in _USM_FUNCTIONS:
        address = api().clGetExtensionFunctionAddressForPlatform(platform, name.encode())
        functions[name] = ffi().cast(f"{name}_fn", address)
    return SimpleNamespace(**functions)


def native(sycl_object: Any) -> int:
    """Return the OpenCL handle under a dpctl device, context or queue, by calling SYCL's C++ method getNative."""
    kind = type(sycl_object).__name__.removeprefix("Sycl").lower()
    get_native = ffi().cast("get_native_fn", symbol_address("sycl", NATIVE_HANDLE_SYMBOLS[kind]))
    # Only a queue's method takes the second argument. The others ignore it.
    return int(get_native(sycl_object.addressof_ref(), ffi().new("int *")))


def query(function: Callable[..., int], *arguments: int) -> bytes:
    """Call a clGet...Info function, and return its answer. That is empty if the driver does not know the key."""
    size = ffi().new("size_t *")
    status = function(*arguments, 0, ffi().NULL, size)
    if status:
        return b""
    answer = ffi().new("char[]", size[0])
    function(*arguments, size[0], answer, ffi().NULL)
    return bytes(ffi().buffer(answer))


def _info(device: Any, key: int) -> bytes:
    return query(api().clGetDeviceInfo, native(device), key)


def _integer_info(device: Any, key: int) -> int:
    return int.from_bytes(_info(device, key), "little")


def extensions(device: Any) -> frozenset[str]:
    return frozenset(_info(device, _CL_DEVICE_EXTENSIONS).rstrip(b"\0").decode().split())


def shares_host_memory(device: Any) -> bool:
    return bool(_integer_info(device, _CL_DEVICE_HOST_UNIFIED_MEMORY))


def divides_exactly(device: Any) -> bool:
    """Tell whether the device can round f32 division and square roots correctly."""
    return bool(_integer_info(device, _CL_DEVICE_SINGLE_FP_CONFIG) & _CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT)


def ip_version(device: Any) -> int:
    """Return the number that encodes an Intel GPU's architecture, or 0 if the driver does not tell."""
    return _integer_info(device, _CL_DEVICE_IP_VERSION_INTEL)


def luid(device: Any) -> int:
    """Return the locally unique identifier by which Windows knows a GPU, or 0 if there is none."""
    return _integer_info(device, _CL_DEVICE_LUID_KHR) if _integer_info(device, _CL_DEVICE_LUID_VALID_KHR) else 0


def pci_address(device: Any) -> str:
    """Return an address such as 0000:03:00.0, or an empty string if the driver does not tell."""
    numbers = memoryview(_info(device, _CL_DEVICE_PCI_BUS_INFO_KHR)).cast("I")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers) if numbers else ""
