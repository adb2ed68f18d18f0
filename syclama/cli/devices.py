"""syclama devices"""

import argparse

from sycl_backend import format_bytes
from sycl_backend.discovery import find_devices, select
from sycl_backend.system import GPU_DRIVER_ADVICE

HELP = "list the devices, best first"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> None:
    default = select(None).label
    for found in find_devices():
        facts = found.facts
        kind = "CPU" if facts.kind == "cpu" else "discrete GPU" if facts.discrete else "integrated GPU"
        print(f"{found.label}: {facts.describe()}, {kind}{', the default' if found.label == default else ''}")
        memory, largest = format_bytes(facts.memory_bytes), format_bytes(facts.max_allocation_bytes)
        print(f"  {memory} of memory, at most {largest} an allocation")
        print(f"  {facts.compute_units} compute units, driver {facts.driver}")
    if not any(found.facts.kind == "gpu" for found in find_devices()):
        print(f"No Intel GPU was found. If this machine has one, {GPU_DRIVER_ADVICE}.")
