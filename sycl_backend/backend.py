"""Finds the machine's devices, chooses one by name, and opens it.

A device's *facts* are plain data that describe its hardware and the kernels that it will use. Planning needs only them.
"""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import host_os
from sycl_backend import libraries
from sycl_backend.compiler import Compiler
from sycl_backend.device import Device
from sycl_backend.discovery import DiscoveredDevice, preference, read_facts, with_environment, with_kernels
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.locking import synchronized
from sycl_backend.profile import Profile

AnyDevice = TypeVar("AnyDevice", bound=Device)


class _Discovery(NamedTuple):
    devices: tuple[DiscoveredDevice, ...]
    problems: list[str]


def _with_threads(device: DiscoveredDevice, threads: int | None) -> DeviceFacts:
    """Return the device's facts, with the user's number of threads if it is a CPU."""
    if threads is None or threads <= 0 or device.facts.hardware.kind != "cpu":
        return device.facts
    return device.facts.with_hardware(compute_units=min(threads, device.handle.max_compute_units))


def _advice_for_missing_cpu() -> str:
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        return f"unset ONEAPI_DEVICE_SELECTOR, which is {selector!r}"
    hidden = host_os.why_runtime_is_hidden(libraries.location("cpu_runtime"))
    return hidden or "import syclama before dpctl or dpnp"


class Backend:
    """The machine's devices, together with the compiler and the cache folder that they share.

    Making a backend starts nothing. The SYCL runtime starts when the devices are first asked for. Throughout this
    class, a `handle` is a `dpctl.SyclDevice` and a `context` is a `dpctl.SyclContext`.
    """

    def __init__(
        self,
        compiler: Compiler | None = None,
        folder: Path | None = None,
        read_facts: Callable[[Any], DeviceFacts] = read_facts,
    ) -> None:
        """`folder` holds built kernels and tuning results. By default it is the user's cache folder."""
        self._folder = folder
        self._read_facts = read_facts
        self.compiler = compiler or Compiler(self.folder / "kernels")
        self._opened: dict[Hashable, Device] = {}
        self._contexts: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    @property
    def folder(self) -> Path:
        return self._folder or host_os.cache_folder()

    @cached_property
    def _discovery(self) -> _Discovery:
        if obstacle := host_os.why_runtime_cannot_start(libraries.location("cpu_runtime")):
            raise Error(obstacle)
        with host_os.keeping_signal_handlers():
            from sycl_backend.runtime import dpctl

            # Only OpenCL builds kernels from source, so Level Zero's devices are not listed.
            handles = dpctl.get_devices(backend="opencl")
        usable = []
        problems = []
        for handle in handles:
            try:
                if handle.is_cpu or (handle.is_gpu and "Intel" in handle.vendor):
                    usable.append((self._read_facts(handle), handle))
            except Exception as failure:  # Whatever one driver does, the other devices must work.
                problems.append(f"a device is left out, since its driver does not describe it ({failure!r})")
        usable.sort(key=lambda pair: preference(pair[0]))
        addresses = [facts.hardware.pci_address for facts, _ in usable if facts.hardware.discrete]
        # Report the cards that the machine has and no driver lists. That can be told only if each listed card has a
        # PCI address, and no selector hides cards on purpose.
        if all(addresses) and "ONEAPI_DEVICE_SELECTOR" not in os.environ:
            problems += host_os.missing_cards(addresses)
        devices = tuple(DiscoveredDevice(f"SYCL{index}", *pair) for index, pair in enumerate(usable))
        return _Discovery(devices, problems)

    @property
    def devices(self) -> tuple[DiscoveredDevice, ...]:
        """The usable devices, best first."""
        return self._discovery.devices

    @property
    def problems(self) -> list[str]:
        """One line for each device that is present but unusable, which says why."""
        return self._discovery.problems

    def why_no_gpu(self) -> str:
        """Give advice for the case that no GPU is among the devices."""
        if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
            return f"ONEAPI_DEVICE_SELECTOR is {selector!r} and may hide it, so unset that"
        return "; ".join(self.problems) or host_os.why_no_gpu()

    def _find(self, name: str | None) -> DiscoveredDevice:
        # `none` is llama.cpp's word for the CPU.
        normalized = "0" if name is None else str(name).strip().lower().removeprefix("opencl:").replace("none", "cpu")
        for index, device in enumerate(self.devices):
            if normalized in (str(index), device.label.lower(), device.facts.hardware.kind):
                return device
        if normalized == "gpu":
            raise Error(f"no Intel GPU was found; {self.why_no_gpu()}")
        if normalized == "cpu" or not self.devices:
            advice = "; ".join([_advice_for_missing_cpu(), *self.problems])
            raise Error(f"no SYCL device was found for the CPU; {advice}")
        listing = ", ".join(f"{device.label} ({device.facts.hardware.kind})" for device in self.devices)
        raise Error(f"there is no device {name!r}; this machine has {listing}")

    def select(self, name: str | None) -> DiscoveredDevice:
        """Find the device called `name` without opening it. None selects the best one.

        A name is SYCL0, 0, cpu or gpu, in any letter case. SYCLAMA_KERNELS and SYCLAMA_MATMUL apply to the result.
        """
        device = self._find(name)
        if name is None and not device.facts.hardware.discrete:
            for problem in self.problems:
                warnings.warn(f"{device.facts.hardware.name} is used, as {problem}", stacklevel=1)
        return replace(device, facts=with_environment(device.facts))

    def create_device(
        self,
        handle: Any,
        facts: DeviceFacts,
        device_class: type[AnyDevice] = Device,  # type: ignore[assignment]
        profile: Profile | None = None,
    ) -> AnyDevice:
        """Open a device that is not shared with other callers, for tests and benchmarks."""
        return device_class(handle, facts, self.compiler, self._folder, profile=profile)

    @synchronized
    def shared_device(self, handle: Any, facts: DeviceFacts, context: Any = None, chip: str | None = None) -> Device:
        """Open a device, or return the one that was opened with the same handle, facts and context."""
        key = (handle, facts, context)
        if key not in self._opened:
            with host_os.keeping_signal_handlers():
                self._opened[key] = Device(handle, facts, self.compiler, self._folder, context=context, chip=chip)
        return self._opened[key]

    def open(self, name: str | None = None, threads: int | None = None, context_number: int = 0) -> Device:
        """Open the device that `select` finds. On a CPU, kernels run on `threads` threads.

        Each `context_number` above 0 has a context of its own, so that one device can stand in for several.
        """
        device = self.select(name)
        context = self._separate_context(device.handle, context_number) if context_number else None
        return self.shared_device(device.handle, _with_threads(device, threads), context)

    @synchronized
    def trim(self) -> None:
        """Have every open device free what it keeps only to speed up later work."""
        from sycl_backend.onednn import clear_caches

        for device in self._opened.values():
            device.trim()
        clear_caches()

    def host_facts(self, threads: int | None = None) -> DeviceFacts:
        """Describe the CPU as it runs the layers that do not fit on a GPU."""
        return with_kernels(_with_threads(self._find("cpu"), threads), "cpu")

    @synchronized
    def _separate_context(self, handle: Any, name: Hashable) -> Any:
        from sycl_backend.runtime import dpctl

        if (handle, name) not in self._contexts:
            # Without the list, dpctl would return the default context.
            self._contexts[handle, name] = dpctl.SyclContext([handle])
        return self._contexts[handle, name]

    def host(self, facts: DeviceFacts) -> Device:
        """Open the CPU for the layers that do not fit on a GPU.

        It gets a context of its own, so that no pointer crosses between the two devices by accident.
        """
        handle = self._find("cpu").handle
        return self.shared_device(handle, facts, self._separate_context(handle, "host"))


_default: Backend | None = None
_default_lock = threading.Lock()


def default_backend() -> Backend:
    """Return the process's backend, which resolves device names."""
    with _default_lock:
        return _default or use_backend(Backend())


def use_backend(backend: Backend) -> Backend:
    """Make `backend` the default one. Tests use this to bring their own compiler and folder."""
    global _default
    _default = backend
    return backend


def open_device(name: str | Device | None = None, threads: int | None = None) -> Device:
    """Open a device of the default backend by name. A device that is already open is returned as it is."""
    return name if isinstance(name, Device) else default_backend().open(name, threads)
