"""Measuring a device's arithmetic and memory limits, which every speed is shown beside."""

import time
from functools import cache

import numpy as np

from sycl_backend import CommandGraph, Device, ExecutableGraph, Kernel, Scratch, constants, read_cl, xmx_code

_CHAINS = 12
_STREAMED_BYTES = 512 << 20  # well past any cache
_SECONDS = 1.0  # a limit is the best of as many runs as fit


@cache
def _kernel(name: str, family: str) -> Kernel:
    with_xmx = name == "multiply_matrices"
    sizes = constants(CPU_FAMILY=family == "cpu", CHAINS=_CHAINS, WITH_XMX=with_xmx)
    return Kernel(name, sizes, xmx_code(True) * with_xmx, read_cl(__file__, "limits"))


def timed(device: Device, executable: ExecutableGraph) -> float:
    began = time.perf_counter()
    executable.run()
    device.wait()
    return time.perf_counter() - began


def _best_seconds(device: Device, graph: CommandGraph) -> float:
    executable = ExecutableGraph(device, graph)
    times = [timed(device, executable)]
    while len(times) < 3 or sum(times) < _SECONDS:
        times.append(timed(device, executable))
    return min(times)


@cache
def fma_flops(device: Device) -> float:
    """FLOP/s of f32 multiply-adds."""
    facts, rounds = device.facts, 20_000
    lanes, tasks = (
        (facts.hardware.lanes, 256 * facts.hardware.compute_units)
        if facts.hardware.family == "cpu"
        else (1, 1024 * facts.hardware.compute_units)
    )
    graph, out = CommandGraph(facts), Scratch("out", 4 * lanes * tasks)
    graph.launch(_kernel("multiply_add", facts.hardware.family), tasks, rounds=rounds, factor=0.5, out=out)
    return 2 * lanes * _CHAINS * rounds * tasks / _best_seconds(device, graph)


@cache
def xmx_flops(device: Device) -> float:
    """FLOP/s of FP16 products on a GPU's matrix units."""
    tasks, rounds = 1024 * device.hardware.compute_units, 2000
    graph = CommandGraph(device.facts)
    graph.launch(_kernel("multiply_matrices", "gpu"), tasks, rounds=rounds, out=Scratch("out", 4 * tasks))
    return 2 * 8 * 16 * _CHAINS * rounds * tasks / _best_seconds(device, graph)


@cache
def memory_bytes_per_second(device: Device) -> float:
    facts = device.facts
    nbytes = min(_STREAMED_BYTES, 1 << facts.hardware.max_allocation_bytes.bit_length() - 1)
    count = 4096 if facts.hardware.kind == "cpu" else 64
    tasks, data, piece = nbytes // (64 * count), device.buffer(nbytes), np.ones(1 << 20, np.uint8)
    for offset in range(0, nbytes, piece.size):  # untouched pages would all be one page of zeros
        device.write(data.at(offset), piece)
    graph, out = CommandGraph(facts), Scratch("out", 64 * tasks)
    graph.launch(_kernel("stream", facts.hardware.family), tasks, n_tasks_in_all=tasks, count=count, data=data, out=out)
    return nbytes / _best_seconds(device, graph)
