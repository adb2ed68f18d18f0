"""Tries out the kernel variants that a driver may reject, before a graph that uses them runs."""

from sycl_backend import CommandGraph, Device, Error
from sycl_backend.errors import DeviceFault


def passes_probes(device: Device, graph: CommandGraph) -> bool:
    """Return whether all of the graph's probes pass. The first failure is recorded on the device."""
    for variants, probe in graph.probes:
        try:
            probe(device)
        except DeviceFault:
            raise
        except Error as failure:
            for variant in variants:
                device.record_failure(variant, str(failure))
            return False
    return True
