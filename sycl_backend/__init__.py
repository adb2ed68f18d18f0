"""The device: discovery, memory, building and launching kernels, and the oneDNN binding."""

from sycl_backend.arena import Arena
from sycl_backend.backend import Backend, default_backend, open_device
from sycl_backend.device import Device
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.memory import Buffer, Place, Pointer, Scratch, ceil_div, footprint, format_bytes, round_up
from sycl_backend.recording import Argument, HostStep, Recording
from sycl_backend.replay import Replay
from sycl_backend.source import Kernel, constants, read_cl, scoped, xmx_code
from sycl_backend.system import register_cpu_runtime

__all__ = [
    "Arena",
    "Argument",
    "Backend",
    "Buffer",
    "Device",
    "DeviceFacts",
    "Error",
    "HostStep",
    "Kernel",
    "Place",
    "Pointer",
    "Recording",
    "Replay",
    "Scratch",
    "ceil_div",
    "constants",
    "default_backend",
    "footprint",
    "format_bytes",
    "open_device",
    "read_cl",
    "round_up",
    "scoped",
    "xmx_code",
]

# No runtime starts here. But whoever starts one, dpnp perhaps, makes the OpenCL loader read its drivers for good.
register_cpu_runtime()
