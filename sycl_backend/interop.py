"""Runs kernels on a caller's device arrays, such as dpnp's, by opening a device in the caller's SYCL context.

In this file a `queue` is a `dpctl.SyclQueue`, and a `handle` is a `dpctl.SyclDevice`.
"""

import sys
from typing import Any

from sycl_backend.backend import Backend
from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.spirv import find_ocloc


def is_queue(value: Any) -> bool:
    """Tell whether `value` is a SYCL queue, without importing dpctl, which would start the runtime."""
    return "dpctl" in sys.modules and isinstance(value, sys.modules["dpctl"].SyclQueue)


def shares_context(device: Device, queue: Any) -> bool:
    """Tell whether kernels on `device` can reach the memory of `queue`."""
    return bool(queue.sycl_context == device.queue.sycl_context and queue.sycl_device == device.handle)


def takes_source(handle: Any) -> bool:
    """Tell whether the device builds OpenCL C. A Level Zero device takes only SPIR-V."""
    return bool(handle.backend.name == "opencl")


def chip_of(handle: Any) -> str:
    """Return the GPU's PCI device id, by which Intel's offline compiler, ocloc, knows it."""
    import dpctl.utils

    device_id = dpctl.utils.intel_device_info(handle).get("device_id")
    if not device_id:
        raise Error(f"the driver does not say which chip {handle.name} is, and ocloc needs to know")
    return hex(device_id)


def device_for_queue(backend: Backend, queue: Any) -> Device:
    """Open a device whose kernels can reach the memory of `queue`."""
    handle = queue.sycl_device
    # A GPU's facts are read through OpenCL, whichever API the caller uses. So look for an OpenCL device of its name.
    same_name = [device for device in backend.devices if device.handle.name == handle.name]
    if not same_name:
        raise Error(f"{handle.name} has no OpenCL driver here, or is not a device that syclama runs on")
    match = next((device for device in same_name if device.handle == handle), same_name[0])
    opencl_device = backend.open(match.label)
    if shares_context(opencl_device, queue):
        return opencl_device
    if takes_source(handle):
        return backend.shared_device(handle, opencl_device.facts, queue.sycl_context)
    # Fail now if ocloc is missing, and not at the first kernel.
    find_ocloc()
    # The driver's name is part of the cache keys, so this keeps SPIR-V apart from OpenCL's binaries.
    facts = opencl_device.facts.with_hardware(driver=f"{opencl_device.hardware.driver} through SPIR-V")
    return backend.shared_device(handle, facts, queue.sycl_context, chip_of(handle))
