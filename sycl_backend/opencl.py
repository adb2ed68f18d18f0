"""OpenCL's C API, on the objects that lie under dpctl's. Unlike dpctl it reports every fault, and gives binaries."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

from host_os import NATIVE_HANDLE_SYMBOLS
from sycl_backend.libraries import library_path

_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "z": c_size_t, "s": c_char_p}
# The result's type, and then the parameters'.
_FUNCTIONS = {
    "BuildProgram": "ipupspp",
    "CreateKernel": "ppsp",
    "CreateProgramWithBinary": "ppuppppp",
    "CreateProgramWithSource": "ppuppp",
    "EnqueueMarkerWithWaitList": "ipupp",
    "EnqueueNDRangeKernel": "ippupppupp",
    "Finish": "ip",
    "Flush": "ip",
    "GetDeviceInfo": "ipuzpp",
    "GetEventInfo": "ipuzpp",
    "GetEventProfilingInfo": "ipuzpp",
    "GetExtensionFunctionAddressForPlatform": "pps",
    "GetProgramBuildInfo": "ippuzpp",
    "GetProgramInfo": "ipuzpp",
    "ReleaseEvent": "ip",
    "ReleaseKernel": "ip",
    "ReleaseProgram": "ip",
    "SetKernelArg": "ipuzp",
    "SetKernelExecInfo": "ipuzp",
    "WaitForEvents": "iup",
}
_EXTENSION_FUNCTIONS = {"EnqueueMemcpyINTEL": "ipuppzupp", "SetKernelArgMemPointerINTEL": "ipup"}
_SINGLE_FP_CONFIG, _EXTENSIONS, _PLATFORM, _HOST_UNIFIED_MEMORY = 0x101B, 0x1030, 0x1031, 0x1035
_PCI_BUS_INFO, _IP_VERSION_INTEL = 0x410F, 0x4250
_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7


def _declared(signatures: dict[str, str], find: Callable[[str], Any]) -> SimpleNamespace:
    kinds = {name: ctypes.CFUNCTYPE(*map(_TYPES.__getitem__, letters)) for name, letters in signatures.items()}
    return SimpleNamespace(**{name: kind(find(f"cl{name}")) for name, kind in kinds.items()})


@cache
def api() -> SimpleNamespace:
    loader = ctypes.CDLL(library_path("opencl"))
    return _declared(_FUNCTIONS, lambda name: (name, loader))


def usm_api(device: Any) -> SimpleNamespace:
    platform, find = _number(device, _PLATFORM), api().GetExtensionFunctionAddressForPlatform
    return _declared(_EXTENSION_FUNCTIONS, lambda name: find(platform, name.encode()))


def native(sycl_object: Any) -> int:
    """The OpenCL handle under a dpctl device, context or queue."""
    symbol = NATIVE_HANDLE_SYMBOLS[type(sycl_object).__name__.removeprefix("Sycl").lower()]
    function = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)((symbol, ctypes.CDLL(library_path("sycl"))))
    return int(function(sycl_object.addressof_ref(), byref(c_int())))


def query(function: Any, *arguments: Any) -> bytes:
    """The answer to a clGet...Info call; empty where the driver does not know the question."""
    size = c_size_t()
    if function(*arguments, 0, None, byref(size)):
        return b""
    answer = ctypes.create_string_buffer(size.value)
    function(*arguments, size.value, answer, None)
    return answer.raw


def _info(device: Any, key: int) -> bytes:
    return query(api().GetDeviceInfo, native(device), key)


def _number(device: Any, key: int) -> int:
    return int.from_bytes(_info(device, key), "little")


def extensions(device: Any) -> frozenset[str]:
    return frozenset(_info(device, _EXTENSIONS).rstrip(b"\0").decode().split())


def shares_host_memory(device: Any) -> bool:
    return bool(_number(device, _HOST_UNIFIED_MEMORY))


def divides_exactly(device: Any) -> bool:
    return bool(_number(device, _SINGLE_FP_CONFIG) & _CORRECTLY_ROUNDED_DIVIDE_SQRT)


def ip_version(device: Any) -> int:
    return _number(device, _IP_VERSION_INTEL)


def pci_address(device: Any) -> str:
    """Such as 0000:03:00.0, or empty."""
    numbers = memoryview(_info(device, _PCI_BUS_INFO)).cast("I")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers) if numbers else ""
