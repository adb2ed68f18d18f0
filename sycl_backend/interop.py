"""Working in the context of a caller's queue."""

import sys
from typing import Any

from sycl_backend.backend import Backend
from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.spirv import find_ocloc


def is_queue(value: Any) -> bool:
    return "dpctl" in sys.modules and isinstance(value, sys.modules["dpctl"].SyclQueue)


def shares_context(device: Device, queue: Any) -> bool:
    return bool(queue.sycl_context == device.queue.sycl_context and queue.sycl_device == device.handle)


def takes_source(handle: Any) -> bool:
    return bool(handle.backend.name == "opencl")


def chip_of(handle: Any) -> str:
    import dpctl.utils

    if not (identity := dpctl.utils.intel_device_info(handle).get("device_id")):
        raise Error(f"the driver does not say which chip {handle.name} is, and ocloc needs to know")
    return hex(identity)


def device_for_queue(backend: Backend, queue: Any) -> Device:
    """A device whose kernels can reach the memory of `queue`."""
    handle = queue.sycl_device
    # A card's facts are read through OpenCL, whichever backend the caller uses.
    twins = sorted((f for f in backend.devices if f.handle.name == handle.name), key=lambda f: f.handle != handle)
    if not twins:
        raise Error(f"{handle.name} has no OpenCL driver here, or is not a device that syclama runs on")
    usual = backend.open(twins[0].label)
    if shares_context(usual, queue):
        return usual
    if takes_source(handle):
        return backend.opened(handle, usual.facts, queue.sycl_context)
    find_ocloc()
    facts = usual.facts.with_hardware(driver=f"{usual.facts.hardware.driver} through SPIR-V")
    return backend.opened(handle, facts, queue.sycl_context, chip_of(handle))
