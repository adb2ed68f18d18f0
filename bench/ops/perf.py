"""The perf mode: timing a case, and comparing it with the device's measured limits and with PyTorch."""

import time
from collections.abc import Callable, Sequence

from bench.ops.attention import Attention
from bench.ops.case import Case
from bench.ops.peers import PEERS, peer_attention
from bench.ops.suite import Result
from graphs.tuning import limits
from sycl_backend import Device, Error

# A quick case is repeated until its runs add up to this.
_MIN_SECONDS = 1.0


def measure(case: Case, device: Device, repetitions: int, peer: str | None) -> Result:
    """Time a case at least `repetitions` times. `peer` is a key of `PEERS`, and applies only to attention."""
    if reason := case.why_unsupported(device):
        return Result(case, supported=False, passed=False, message=reason)
    try:
        return _measure(case, device, repetitions, peer)
    except Error as failure:
        return Result(case, supported=True, passed=False, message=str(failure))


def _time_in_turns(runs: Sequence[Callable[[], object]], repetitions: int) -> list[list[float]]:
    """Return the seconds of each call of each function. The first function's total decides when to stop."""
    for run in runs:
        run()  # The first call builds kernels, so it is not timed.
    samples: list[list[float]] = [[] for _ in runs]
    while len(samples[0]) < repetitions or sum(samples[0]) < _MIN_SECONDS:
        for run, seconds in zip(runs, samples, strict=True):
            began = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - began)
    return samples


def _measure(case: Case, device: Device, repetitions: int, peer: str | None) -> Result:
    workload = case.workload(device)
    runs = [workload.run]
    if peer and isinstance(case, Attention):
        runs.append(peer_attention(peer, case, device))
    samples = _time_in_turns(runs, repetitions)

    # The best run counts, as it does when the limits are measured.
    seconds = min(samples[0])
    flops = workload.flops / seconds
    bandwidth = workload.nbytes / seconds
    fma_share = flops / limits.fma_flops(device)
    memory_share = bandwidth / limits.memory_bytes_per_second(device)
    figures = {
        "time_us": seconds * 1e6,
        "n_runs": len(samples[0]),
        "flops": flops,
        "bandwidth_gb_s": bandwidth / 1e9,
        "fma_share": fma_share,
        "memory_share": memory_share,
    }
    message = (
        f"{seconds * 1e3:.2f} ms, {flops / 1e9:.0f} GFLOP/s ({fma_share:.0%} of the f32 FMA limit), "
        f"{bandwidth / 1e9:.1f} GB/s ({memory_share:.0%} of the memory limit)"
    )
    if peer and len(samples) > 1:
        peer_seconds = min(samples[1])
        figures["peer_time_us"] = peer_seconds * 1e6
        figures["peer_ratio"] = peer_seconds / seconds
        message += f", {peer_seconds / seconds:.2f}x {PEERS[peer]}"
    return Result(case, supported=True, passed=True, message=message, figures=figures)
