"""Everything that touches a device: discovery, memory, building and launching kernels, oneDNN and oneCCL.

Operations record their kernel launches in a `CommandGraph`, which needs only a device's `DeviceFacts`. An
`ExecutableGraph` then runs that graph on an open `Device`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sycl_backend.libraries import register_cpu_runtime

if TYPE_CHECKING:
    from sycl_backend.arena import Arena
    from sycl_backend.backend import Backend, default_backend, open_device
    from sycl_backend.command_graph import Argument, CommandGraph, HostStep
    from sycl_backend.device import Device
    from sycl_backend.errors import Error
    from sycl_backend.executable_graph import ExecutableGraph
    from sycl_backend.facts import DeviceFacts, TuningKey
    from sycl_backend.hardware import Hardware
    from sycl_backend.memory import (
        Buffer,
        MappedBuffer,
        Place,
        Pointer,
        Scratch,
        ceil_div,
        footprint,
        format_bytes,
        round_up,
    )
    from sycl_backend.source import Kernel, constants, read_cl, scoped, xmx_code

__all__ = [
    "Arena",
    "Argument",
    "Backend",
    "Buffer",
    "CommandGraph",
    "Device",
    "DeviceFacts",
    "Error",
    "ExecutableGraph",
    "Hardware",
    "HostStep",
    "Kernel",
    "MappedBuffer",
    "Place",
    "Pointer",
    "Scratch",
    "TuningKey",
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

# Each module is imported when one of its names is first used, since `import syclama` needs none of them.
_NAMES_BY_MODULE = {
    "arena": "Arena",
    "backend": "Backend default_backend open_device",
    "device": "Device",
    "errors": "Error",
    "facts": "DeviceFacts TuningKey",
    "hardware": "Hardware",
    "memory": "Buffer MappedBuffer Place Pointer Scratch ceil_div footprint format_bytes round_up",
    "command_graph": "Argument CommandGraph HostStep",
    "executable_graph": "ExecutableGraph",
    "source": "Kernel constants read_cl scoped xmx_code",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"sycl_backend.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'sycl_backend' has no attribute {name!r}")


# The OpenCL loader reads its list of drivers only once, and another library, such as dpnp, may start it first. So the
# CPU driver is registered at import. That starts no runtime yet.
register_cpu_runtime()
