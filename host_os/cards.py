"""Reads facts about Intel's discrete GPUs that their OpenCL driver does not give, from Linux's /proc and /sys."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path

GPU_DRIVER_ADVICE = (
    "install Intel's OpenCL driver (the intel-opencl-icd package on Debian and Ubuntu, intel-compute-runtime on "
    "Fedora and Arch) and add your user to the render group"
)
# Tests point this at a folder with a made-up /proc and /sys.
ROOT = Path("/")
# A display server is assumed to use this much VRAM. Its real use cannot be seen if it runs as another user.
DESKTOP_BYTES = 512 << 20

_INTEL_VENDOR_ID = 0x8086
_DISPLAY_CLASS = 3
# A card's VRAM is mapped through its PCI base address register (BAR) number 2. Without Resizable BAR, that is small.
_VRAM_BAR = 2
_SMALL_BAR_BYTES = 256 << 20

_UNIT_BYTES = {"KiB": 1 << 10, "MiB": 1 << 20}
# Scanning /proc is slow, so its result is reused for this long.
_CACHE_SECONDS = 2


def _read_fields(path: Path) -> dict[str, str]:
    """Read a file of `key: value` lines."""
    fields = {}
    for line in path.read_text().splitlines():
        key, _, value = line.partition(":")
        fields[key] = value.strip()
    return fields


def _gpu_clients(root: Path) -> Iterator[dict[str, str]]:
    """Yield the fields of each GPU file that another process has open, as the kernel's drm-usage-stats defines them."""
    for process in root.glob("proc/[0-9]*"):
        if process.name == str(os.getpid()):
            continue
        # The process may have ended, or be another user's. So may each of its files have been closed.
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(descriptor).startswith("/dev/dri/"):
                        yield _read_fields(process / "fdinfo" / descriptor.name)


def _resident_bytes(fields: dict[str, str]) -> int:
    """Add up one client's VRAM. The xe driver calls that memory vram, and i915 calls it local."""
    total = 0
    for key, value in fields.items():
        if key.startswith(("drm-resident-vram", "drm-resident-local")):
            number, *unit = value.split()
            total += int(number) * _UNIT_BYTES.get("".join(unit), 1)
    return total


def _drives_display(root: Path, address: str) -> bool:
    connectors = root.glob(f"sys/bus/pci/devices/{address}/drm/card*/card*-*/enabled")
    return any(connector.read_text().strip() == "enabled" for connector in connectors)


@lru_cache(maxsize=16)
def _measure_vram(root: Path, address: str, period: int) -> int:
    """Add up other processes' VRAM. `period` serves only to make the cached result expire."""
    # Several files can belong to one client, which must count once.
    bytes_by_client = {
        fields.get("drm-client-id"): _resident_bytes(fields)
        for fields in _gpu_clients(root)
        if fields.get("drm-pdev") == address
    }
    minimum = DESKTOP_BYTES if _drives_display(root, address) else 0
    return max(sum(bytes_by_client.values()), minimum)


def vram_used_by_others(address: str) -> int:
    """Return the bytes that other processes use on the card at a PCI `address`. OpenCL reports only the total."""
    if not address:
        return 0
    return _measure_vram(ROOT, address, int(time.monotonic() / _CACHE_SECONDS))


def _is_intel_card(device: Path) -> bool:
    # An integrated GPU is on bus 0.
    if device.name.split(":")[1] == "00":
        return False
    vendor = int((device / "vendor").read_text(), 16)
    device_class = int((device / "class").read_text(), 16) >> 16
    return vendor == _INTEL_VENDOR_ID and device_class == _DISPLAY_CLASS


def _has_small_bar(device: Path) -> bool:
    first, last, _ = (device / "resource").read_text().splitlines()[_VRAM_BAR].split()
    return int(last, 16) - int(first, 16) < _SMALL_BAR_BYTES


def missing_cards(offered: Collection[str]) -> list[str]:
    """Return a line of advice for each Intel card whose PCI address is not among those that the driver `offered`."""
    lines = []
    for device in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        if _is_intel_card(device) and device.name not in offered:
            remedy = GPU_DRIVER_ADVICE
            if _has_small_bar(device):
                remedy = "it needs Resizable BAR, so turn that and Above 4G Decoding on in the firmware's setup"
            lines.append(f"the driver does not offer the Intel card at {device.name}; {remedy}")
    return lines
