"""syclama devices"""

import argparse

from host_os import GPU_DRIVER_ADVICE, vram_used_by_others
from sycl_backend import default_backend, format_bytes

HELP = "list the devices, best first"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace | None = None) -> None:
    backend = default_backend()
    default = backend.select("0").label
    for found in backend.devices:
        facts = found.facts
        kind = (
            "CPU" if facts.hardware.kind == "cpu" else "discrete GPU" if facts.hardware.discrete else "integrated GPU"
        )
        print(f"{found.label}: {facts.hardware.describe()}, {kind}{', the default' if found.label == default else ''}")
        memory, largest = format_bytes(facts.hardware.memory_bytes), format_bytes(facts.hardware.max_allocation_bytes)
        held = vram_used_by_others(facts.hardware.pci_address) if facts.hardware.discrete else 0
        others = f", of which other programs hold {format_bytes(held)}" if held else ""
        print(f"  {memory} of memory{others}, at most {largest} an allocation")
        print(f"  {facts.hardware.compute_units} compute units, driver {facts.hardware.driver}")
    for problem in backend.problems:
        print(f"{problem[0].upper()}{problem[1:]}.")
    if not backend.problems and not any(found.facts.hardware.kind == "gpu" for found in backend.devices):
        print(f"No Intel GPU was found. If this machine has one, {GPU_DRIVER_ADVICE}.")
