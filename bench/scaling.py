"""Estimate the speed-up on more CPU cores than this machine has: `python -m bench.scaling`.

On a CPU, a forward pass is one launch, in which worker threads draw numbered pieces of work ("tickets") in order. A
ticket may have to wait until a number of earlier tickets have finished. This program measures the cycles of each
ticket, and then simulates more workers. It ignores memory bandwidth.
"""

import argparse
import heapq
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.speed import synthetic
from bench.speed.contexts import SpeedTest, SyclamaContext
from sycl_backend import default_backend
from sycl_backend.profile import Profile
from syclama.cli.console import Parser, bounded, guarded
from syclama.devices import Devices
from syclama.files import open_model_file
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings

_TESTS = SpeedTest(512, 0, 0), SpeedTest(512, 0, 8192), SpeedTest(0, 1, 0), SpeedTest(0, 1, 8192)
_N_RUNS = 5


def finishing_time(n_awaited: Sequence[int], costs: Sequence[float], speeds: Sequence[float]) -> float:
    """Return the time at which workers with these `speeds` finish all tickets.

    The first worker to be free draws the next ticket. Ticket i starts once the first `n_awaited[i]` tickets have
    finished, and takes `costs[i]` divided by its worker's speed.
    """
    workers = [(0.0, speed) for speed in sorted(speeds)]  # This is a heap, ordered by the time when each is free.
    first_n_done_at = [0.0]
    for n, cost in zip(n_awaited, costs, strict=True):
        free_at, speed = heapq.heappop(workers)
        end = max(free_at, first_n_done_at[n]) + cost / speed
        heapq.heappush(workers, (end, speed))
        first_n_done_at.append(max(first_n_done_at[-1], end))
    return first_n_done_at[-1]


def _speed_ups(context: SyclamaContext, profile: Profile, n_cores: int) -> tuple[float, float]:
    """Return the speed-up over one core, with equal cores and with every other core at half the speed."""
    context.prepare(warm_up=True)
    profile.tickets.clear()
    for _ in range(_N_RUNS):
        context.time_once()

    equal_speeds = [1.0] * n_cores
    mixed_speeds = [0.5 if core % 2 else 1.0 for core in range(n_cores)]
    one_core_time = 0.0
    equal_time = 0.0
    mixed_time = 0.0
    launches_per_run = len(profile.tickets) // _N_RUNS
    for launch in range(launches_per_run):
        runs = profile.tickets[launch::launches_per_run]
        n_awaited = runs[0][0].tolist()
        costs = np.median([cycles for _, cycles in runs], axis=0).tolist()
        one_core_time += sum(costs)
        equal_time += finishing_time(n_awaited, costs, equal_speeds)
        mixed_time += finishing_time(n_awaited, costs, mixed_speeds)
    return one_core_time / equal_time, one_core_time / mixed_time


def _run(arguments: argparse.Namespace) -> None:
    print("Computed from each ticket's cycles, not measured: memory and the traffic between cores are left out.")
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        file = open_model_file(synthetic.build(arguments.model, Path(folder)))
        for n_cores in arguments.cores:
            # The device claims that many cores, so the work is divided for them. The real threads then do all of it.
            devices = Devices(Placement(("cpu",)))
            profile = Profile()
            facts = devices.device.facts.with_hardware(compute_units=n_cores)
            devices.device = default_backend().create_device(devices.device.handle, facts, profile=profile)
            network = devices.describe(file)
            devices.upload(network)
            for test in _TESTS:
                settings = ContextSettings.parse(n_ctx=test.n_ctx, type_k="q8_0", type_v="q8_0", kv_exact=0)
                memory_plan = plan_memory(devices.device, network, settings)
                equal, mixed = _speed_ups(SyclamaContext(test, devices.executor(memory_plan)), profile, n_cores)
                print(f"{n_cores} cores, {test}: {equal:.1f}x, and {mixed:.1f}x with half of them at half the speed")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m bench.scaling", description="Compute the speed-up on many cores.")
    parser.add_argument("-m", "--model", default="synthetic:llama-3.1-8b:q4_k_m:8", help="a synthetic model")
    parser.add_argument("--cores", type=bounded(int, 1, 1024), nargs="+", default=[16, 64])
    arguments = parser.parse_args(argv)
    return guarded(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
