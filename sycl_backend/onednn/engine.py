"""oneDNN's engine and stream over a device's own queue."""

from functools import cache
from typing import Any

from sycl_backend.device import Device
from sycl_backend.onednn.library import library


@cache
def engine_and_stream(device: Device) -> tuple[Any, Any]:
    dnnl, queue = library(), device.queue
    sycl_device, context = queue.sycl_device, queue.sycl_context
    engine = dnnl.create("sycl_interop_engine", *(dnnl.pointer(x.addressof_ref()) for x in (sycl_device, context)))
    return engine, dnnl.create("sycl_interop_stream", engine, dnnl.pointer(queue.addressof_ref()))
