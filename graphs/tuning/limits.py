"""Measures a device's peak arithmetic and memory bandwidth. Every speed that we show stands beside these limits."""

import time
from functools import cache

import numpy as np

from sycl_backend import CommandGraph, Device, ExecutableGraph, Kernel, Scratch, constants, read_cl, xmx_code

# Each task has this many independent accumulators.
_CHAINS = 12
# This is far more than any cache holds.
_STREAMED_BYTES = 512 << 20
_LINE_BYTES = 64
# A limit is the best of as many runs as fit in this time.
_MEASURING_SECONDS = 1.0


@cache
def _kernel(name: str, family: str) -> Kernel:
    with_xmx = name == "multiply_matrices"
    sizes = constants(CPU_FAMILY=family == "cpu", CHAINS=_CHAINS, WITH_XMX=with_xmx)
    return Kernel(name, sizes, xmx_code(True) if with_xmx else "", read_cl(__file__, "limits"))


def timed(device: Device, executable: ExecutableGraph) -> float:
    """Run a graph to its end, and return the seconds that it took."""
    start = time.perf_counter()
    executable.run()
    device.wait()
    return time.perf_counter() - start


def _best_seconds(device: Device, graph: CommandGraph) -> float:
    executable = ExecutableGraph(device, graph)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _MEASURING_SECONDS:
        times.append(timed(device, executable))
    return min(times)


@cache
def fma_flops(device: Device) -> float:
    """Measure the FLOP/s of f32 multiply-adds."""
    hardware = device.hardware
    rounds = 20_000
    if hardware.family == "cpu":
        floats_per_task = hardware.lanes
        tasks = 256 * hardware.compute_units
    else:
        floats_per_task = 1
        tasks = 1024 * hardware.compute_units
    graph = CommandGraph(device.facts)
    out = Scratch("out", 4 * floats_per_task * tasks)
    graph.launch(_kernel("multiply_add", hardware.family), tasks, rounds=rounds, factor=0.5, out=out)
    return 2 * floats_per_task * _CHAINS * rounds * tasks / _best_seconds(device, graph)


@cache
def xmx_flops(device: Device) -> float:
    """Measure the FLOP/s of FP16 products on XMX, a GPU's matrix unit."""
    tasks = 1024 * device.hardware.compute_units
    rounds = 2000
    graph = CommandGraph(device.facts)
    graph.launch(_kernel("multiply_matrices", "gpu"), tasks, rounds=rounds, out=Scratch("out", 4 * tasks))
    # Each task's share of one product is a column of 8 sums of 16 terms.
    return 2 * 8 * 16 * _CHAINS * rounds * tasks / _best_seconds(device, graph)


@cache
def memory_bytes_per_second(device: Device) -> float:
    """Measure how fast kernels read the device's memory."""
    hardware = device.hardware
    largest_power_of_two = 1 << (hardware.max_allocation_bytes.bit_length() - 1)
    nbytes = min(_STREAMED_BYTES, largest_power_of_two)
    lines_per_task = 4096 if hardware.kind == "cpu" else 64
    tasks = nbytes // (_LINE_BYTES * lines_per_task)

    # Pages that were never written would all be mapped to one page of zeros.
    data = device.buffer(nbytes)
    ones = np.ones(1 << 20, np.uint8)
    for offset in range(0, nbytes, ones.size):
        device.write(data.at(offset), ones)

    graph = CommandGraph(device.facts)
    out = Scratch("out", _LINE_BYTES * tasks)
    graph.launch(_kernel("stream", hardware.family), tasks, task_count=tasks, count=lines_per_task, data=data, out=out)
    return nbytes / _best_seconds(device, graph)
