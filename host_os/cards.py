"""What Linux knows of Intel's cards, and their OpenCL driver does not say."""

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
ROOT = Path("/")
DESKTOP_BYTES = 512 << 20  # an estimate for a display server, whose use we cannot see if it runs as another user
_INTEL, _DISPLAY_CLASS, _MEMORY_BAR, _SMALL_BAR_BYTES = 0x8086, 3, 2, 256 << 20
_SHIFTS = {"KiB": 10, "MiB": 20}
_FRESH_SECONDS = 2


def _clients(root: Path) -> Iterator[dict[str, str]]:
    """The fields of each open GPU file of other processes, as the kernel's drm-usage-stats defines them."""
    for process in root.glob("proc/[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for file in (process / "fd").iterdir() if process.name != str(os.getpid()) else ():
                with contextlib.suppress(OSError):
                    if os.readlink(file).startswith("/dev/dri/"):
                        lines = (process / "fdinfo" / file.name).read_text().splitlines()
                        yield {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _resident_bytes(fields: dict[str, str]) -> int:
    """The xe driver calls a card's memory vram, and i915 calls it local."""
    amounts = (
        value.split() for key, value in fields.items() if key.startswith(("drm-resident-vram", "drm-resident-local"))
    )
    return sum(int(number) << _SHIFTS.get("".join(unit), 0) for number, *unit in amounts)


@lru_cache(maxsize=16)
def _held(root: Path, address: str, moment: int) -> int:
    held = {c.get("drm-client-id"): _resident_bytes(c) for c in _clients(root) if c.get("drm-pdev") == address}
    connectors = root.glob(f"sys/bus/pci/devices/{address}/drm/card*/card*-*/enabled")
    return max(sum(held.values()), DESKTOP_BYTES * any(file.read_text().strip() == "enabled" for file in connectors))


def vram_used_by_others(address: str) -> int:
    """Of the card at a PCI `address`. The driver reports all of a card's memory, whoever holds it."""
    return _held(ROOT, address, int(time.monotonic() / _FRESH_SECONDS)) if address else 0


def _has_small_bar(device: Path) -> bool:
    first, last, _ = (int(word, 16) for word in (device / "resource").read_text().splitlines()[_MEMORY_BAR].split())
    return last - first < _SMALL_BAR_BYTES


def missing_cards(offered: Collection[str]) -> list[str]:
    """A line for each Intel card in this machine whose PCI address is not among those that the driver `offered`."""
    lines = []
    # An integrated GPU is on bus 0.
    for device in sorted(d for d in ROOT.glob("sys/bus/pci/devices/*") if d.name.split(":")[1] != "00"):
        vendor, kind = (int((device / name).read_text(), 16) for name in ("vendor", "class"))
        if (vendor, kind >> 16) == (_INTEL, _DISPLAY_CLASS) and device.name not in offered:
            remedy = GPU_DRIVER_ADVICE
            if _has_small_bar(device):
                remedy = "it needs Resizable BAR, so turn that and Above 4G Decoding on in the firmware's setup"
            lines.append(f"the driver does not offer the Intel card at {device.name}; {remedy}")
    return lines
