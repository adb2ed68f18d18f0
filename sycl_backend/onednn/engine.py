"""Creates oneDNN's engine and stream for a device."""

from functools import cache
from typing import Any

from sycl_backend.device import Device
from sycl_backend.onednn.library import library


@cache
def engine_and_stream(device: Device) -> tuple[Any, Any]:
    """Return oneDNN's handles for the device and its queue. On a GPU, sharing the queue keeps all work in order."""
    dnnl = library()
    queue = device.queue
    # These objects own the C++ objects whose addresses are passed, so they must outlive the call.
    sycl_device = queue.sycl_device
    sycl_context = queue.sycl_context
    engine = dnnl.create(
        "sycl_interop_engine", dnnl.pointer(sycl_device.addressof_ref()), dnnl.pointer(sycl_context.addressof_ref())
    )
    stream = dnnl.create("sycl_interop_stream", engine, dnnl.pointer(queue.addressof_ref()))
    return engine, stream
