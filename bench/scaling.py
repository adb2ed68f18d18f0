"""The speed-up that the tape's dependencies allow on more cores than this machine has: `python -m bench.scaling`."""

import argparse
import heapq
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench.speed import synthetic
from bench.speed.contender import Ours, Test
from sycl_backend import default_backend
from sycl_backend.profile import Profile
from syclama.cli.console import Parser, bounded, guarded
from syclama.devices import Devices
from syclama.files import open_model_file
from syclama.placement import Placement
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings

_TESTS = Test(512, 0, 0), Test(512, 0, 8192), Test(0, 1, 0), Test(0, 1, 8192)
_RUNS = 5


def finishing_time(after: Sequence[int], costs: Sequence[float], speeds: Sequence[float]) -> float:
    """When workers of these `speeds` end, if they draw tickets as tape.cl does."""
    workers, latest_ends = [(0.0, speed) for speed in sorted(speeds)], [0.0]
    for n_awaited, cost in zip(after, costs, strict=True):
        free_at, speed = heapq.heappop(workers)
        end = max(free_at, latest_ends[n_awaited]) + cost / speed
        heapq.heappush(workers, (end, speed))
        latest_ends.append(max(latest_ends[-1], end))
    return latest_ends[-1]


def _speed_ups(contender: Ours, profile: Profile, n_cores: int) -> tuple[float, float]:
    """On equal cores, and where every other one runs at half the speed."""
    contender.prepare(warm_up=True)
    profile.tickets.clear()
    for _ in range(_RUNS):
        contender.time_once()
    n_tapes, work, times = len(profile.tickets) // _RUNS, 0.0, np.zeros(2)
    for index in range(n_tapes):
        plays = profile.tickets[index::n_tapes]
        costs = np.median([cycles for _, cycles in plays], axis=0).tolist()
        work += sum(costs)
        times += [
            finishing_time(plays[0][0].tolist(), costs, np.resize(mix, n_cores).tolist()) for mix in (1, (1, 0.5))
        ]
    return work / times[0], work / times[1]


def _run(arguments: argparse.Namespace) -> None:
    print("Computed from each ticket's cycles, not measured: memory and the traffic between cores are left out.")
    with tempfile.TemporaryDirectory(prefix="syclama-bench-", ignore_cleanup_errors=True) as folder:
        file = open_model_file(synthetic.build(arguments.model, Path(folder)))
        for n_cores in arguments.cores:
            # The work is cut for that many workers, and the threads that exist do all of it.
            devices, profile = Devices(Placement(("cpu",))), Profile()
            facts = devices.device.facts.with_hardware(compute_units=n_cores)
            devices.device = default_backend().create_device(devices.device.handle, facts, profile=profile)
            devices.upload(network := devices.describe(file))
            for test in _TESTS:
                settings = ContextSettings.parse(n_ctx=test.n_ctx, type_k="q8_0", type_v="q8_0", kv_exact=0)
                memory_plan = plan_memory(devices.device, network, settings)
                equal, mixed = _speed_ups(Ours(test, devices.executor(memory_plan)), profile, n_cores)
                print(f"{n_cores} cores, {test}: {equal:.1f}x, and {mixed:.1f}x with half of them at half the speed")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m bench.scaling", description="Compute the speed-up on many cores.")
    parser.add_argument("-m", "--model", default="synthetic:llama-3.1-8b:q4_k_m:8", help="a synthetic one")
    parser.add_argument("--cores", type=bounded(int, 1, 1024), nargs="+", default=[16, 64])
    arguments = parser.parse_args(argv)
    return guarded(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
