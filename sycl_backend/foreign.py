"""Working in the context of a caller's queue, on memory that the caller owns."""

from dataclasses import replace
from functools import cache
from typing import Any

from sycl_backend.device import Device, open_device
from sycl_backend.discovery import find_devices, select
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.memory import Buffer
from sycl_backend.runtime import dpctl
from sycl_backend.spirv import find_ocloc


def borrowed(address: int, nbytes: int, owner: object) -> Buffer:
    buffer = Buffer(nbytes)
    buffer.address, buffer.allocation = address, owner
    return buffer


def is_queue(value: Any) -> bool:
    return isinstance(value, dpctl.SyclQueue)


def shares_context(device: Device, queue: dpctl.SyclQueue) -> bool:
    return bool(queue.sycl_context == device.queue.sycl_context and queue.sycl_device == device.handle)


def takes_source(handle: dpctl.SyclDevice) -> bool:
    return bool(handle.backend == dpctl.backend_type.opencl)


def chip_of(handle: dpctl.SyclDevice) -> str:
    import dpctl.utils

    if not (identity := dpctl.utils.intel_device_info(handle).get("device_id")):
        raise Error(f"the driver does not say which chip {handle.name} is, and ocloc needs to know")
    return hex(identity)


def device_beside(queue: dpctl.SyclQueue) -> Device:
    """A device whose kernels can reach the memory of `queue`."""
    handle = queue.sycl_device
    # A card's facts are read through OpenCL, whichever backend the caller uses.
    twins = sorted((f for f in find_devices() if f.handle.name == handle.name), key=lambda f: f.handle != handle)
    if not twins:
        raise Error(f"{handle.name} has no OpenCL driver here, or is not a device that syclama runs on")
    usual = open_device(twins[0].label)
    if shares_context(usual, queue):
        return usual
    return _open(handle, queue.sycl_context, select(twins[0].label).facts)


@cache
def _open(handle: dpctl.SyclDevice, context: dpctl.SyclContext, facts: DeviceFacts) -> Device:
    if takes_source(handle):
        return Device(handle, facts, context=context)
    find_ocloc()
    facts = replace(facts, driver=f"{facts.driver} through SPIR-V")
    return Device(handle, facts, context=context, chip=chip_of(handle))
