"""The machine's devices, with the compiler that builds for them and the folder that keeps what they found."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import host_os
from sycl_backend import libraries
from sycl_backend.compiler import Compiler
from sycl_backend.device import Device
from sycl_backend.discovery import DiscoveredDevice, as_asked, preference, read_facts, with_kernels
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.locking import synchronized
from sycl_backend.profile import Profile

AnyDevice = TypeVar("AnyDevice", bound=Device)


def _with_threads(found: DiscoveredDevice, threads: int | None) -> DeviceFacts:
    if threads is None or threads <= 0 or found.facts.hardware.kind != "cpu":
        return found.facts
    return found.facts.with_hardware(compute_units=min(threads, found.handle.max_compute_units))


def _why_no_cpu() -> str:
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        return f"unset ONEAPI_DEVICE_SELECTOR, which is {selector!r}"
    hidden = host_os.why_runtime_is_hidden(libraries.location("cpu_runtime"))
    return hidden or "import syclama before dpctl or dpnp"


class Backend:
    """Making one starts nothing. The runtime starts when its devices are first asked for."""

    def __init__(
        self,
        compiler: Compiler | None = None,
        folder: Path | None = None,
        read_facts: Callable[[Any], DeviceFacts] = read_facts,
    ) -> None:
        self._folder, self._read_facts = folder, read_facts
        self.compiler = compiler or Compiler(self.folder / "kernels")
        self._opened: dict[Hashable, Device] = {}
        self._lock = threading.RLock()

    @property
    def folder(self) -> Path:
        return self._folder or host_os.cache_folder()

    @cached_property
    def _survey(self) -> tuple[tuple[DiscoveredDevice, ...], list[str]]:
        if obstacle := host_os.why_runtime_cannot_start(libraries.location("cpu_runtime")):
            raise Error(obstacle)
        with host_os.keeping_signal_handlers():
            from sycl_backend.runtime import dpctl

            handles = dpctl.get_devices(backend="opencl")
        usable, problems = [], []
        for handle in handles:
            try:
                if handle.is_cpu or (handle.is_gpu and "Intel" in handle.vendor):
                    usable.append((self._read_facts(handle), handle))
            except Exception as failure:  # whatever one driver does, the other devices work
                problems.append(f"a device is left out, since its driver does not describe it ({failure!r})")
        usable.sort(key=lambda pair: preference(pair[0]))
        addresses = [facts.hardware.pci_address for facts, _ in usable if facts.hardware.discrete]
        if all(addresses) and "ONEAPI_DEVICE_SELECTOR" not in os.environ:
            problems += host_os.missing_cards(addresses)
        return tuple(DiscoveredDevice(f"SYCL{index}", *pair) for index, pair in enumerate(usable)), problems

    @property
    def devices(self) -> tuple[DiscoveredDevice, ...]:
        """The usable ones, best first. They are OpenCL's, since only that builds kernels from source."""
        return self._survey[0]

    @property
    def problems(self) -> list[str]:
        """Why other devices are not among them."""
        return self._survey[1]

    def _find(self, name: str | None) -> DiscoveredDevice:
        wanted = "0" if name is None else str(name).strip().lower().removeprefix("opencl:").replace("none", "cpu")
        for index, found in enumerate(self.devices):
            if wanted in (str(index), found.label.lower(), found.facts.hardware.kind):
                return found
        if wanted == "gpu":
            raise Error(f"no Intel GPU was found; {'; '.join(self.problems) or host_os.GPU_DRIVER_ADVICE}")
        if wanted == "cpu" or not self.devices:
            raise Error(f"no SYCL device was found for the CPU; {'; '.join([_why_no_cpu(), *self.problems])}")
        listing = ", ".join(f"{found.label} ({found.facts.hardware.kind})" for found in self.devices)
        raise Error(f"there is no device {name!r}; this machine has {listing}")

    def select(self, name: str | None) -> DiscoveredDevice:
        """The device called `name`: SYCL0, 0, cpu or gpu in any letter case. `none` is llama.cpp's word for the CPU."""
        found = self._find(name)
        for problem in self.problems if name is None and not found.facts.hardware.discrete else ():
            warnings.warn(f"{found.facts.hardware.name} is used, as {problem}", stacklevel=1)
        return replace(found, facts=as_asked(found.facts))

    def create_device(
        self,
        handle: Any,
        facts: DeviceFacts,
        device_class: type[AnyDevice] = Device,  # type: ignore[assignment]
        profile: Profile | None = None,
    ) -> AnyDevice:
        """Make a device with a queue of its own, which nobody else is given."""
        return device_class(handle, facts, self.compiler, self._folder, None, profile)

    @synchronized
    def opened(self, handle: Any, facts: DeviceFacts, context: Any = None, chip: str | None = None) -> Device:
        if (key := (handle, facts, context)) not in self._opened:
            with host_os.keeping_signal_handlers():
                self._opened[key] = Device(handle, facts, self.compiler, self._folder, context, chip=chip)
        return self._opened[key]

    def open(self, name: str | None = None, threads: int | None = None) -> Device:
        """The device called `name`, or the best one, opened once. `threads` run a CPU's kernels."""
        found = self.select(name)
        return self.opened(found.handle, _with_threads(found, threads))

    def host_facts(self, threads: int | None = None) -> DeviceFacts:
        return with_kernels(_with_threads(self._find("cpu"), threads), "cpu")

    @cached_property
    def _host_context(self) -> Any:
        from sycl_backend.runtime import dpctl

        return dpctl.SyclContext([self._find("cpu").handle])  # with no list it is the default one

    def host(self, facts: DeviceFacts) -> Device:
        """The CPU, for what a card has no room for. Its context is its own, so that no pointer crosses by accident."""
        return self.opened(self._find("cpu").handle, facts, self._host_context)


_default: Backend | None = None
_making_default = threading.Lock()


def default_backend() -> Backend:
    """The one behind a device's name, where no opened device is handed in."""
    with _making_default:
        return _default or use_backend(Backend())


def use_backend(backend: Backend) -> Backend:
    global _default
    _default = backend
    return backend


def open_device(name: str | Device | None = None, threads: int | None = None) -> Device:
    return name if isinstance(name, Device) else default_backend().open(name, threads)
