"""Timing a case beside the device's limits, and beside PyTorch."""

import time
from collections.abc import Callable

from bench.ops.attention import Attention
from bench.ops.case import Case
from bench.ops.peers import PEERS, peer_attention
from bench.ops.suite import Result
from graphs.tuning import limits
from sycl_backend import Device, Error

_SECONDS = 1.0  # of runs at the least, for quick cases


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def measure(case: Case, device: Device, repetitions: int, peer: str | None) -> Result:
    if reason := case.why_unsupported(device):
        return Result(case, False, False, reason)
    try:
        return _measure(case, device, repetitions, peer)
    except Error as failure:
        return Result(case, True, False, str(failure))


def _measure(case: Case, device: Device, repetitions: int, peer: str | None) -> Result:
    work = case.workload(device)
    runs = [work.run, *([peer_attention(peer, case, device)] if peer and isinstance(case, Attention) else [])]
    rounds: list[list[float]] = []
    while len(rounds) <= repetitions or sum(ours for ours, *_ in rounds[1:]) < _SECONDS:
        rounds.append([_seconds(run) for run in runs])
    # The best run counts, as it does for the limits. The first round builds kernels.
    seconds, *others = (min(times) for times in zip(*rounds[1:], strict=True))
    flops, rate = work.flops / seconds, work.nbytes / seconds
    figures = {"time_us": seconds * 1e6, "n_runs": len(rounds) - 1, "flops": flops, "bandwidth_gb_s": rate / 1e9}
    figures |= {
        "fma_share": flops / limits.fma_flops(device),
        "memory_share": rate / limits.memory_bytes_per_second(device),
    }
    message = (
        f"{seconds * 1e3:.2f} ms, {flops / 1e9:.0f} GFLOP/s ({figures['fma_share']:.0%} of the f32 FMA limit), "
        f"{rate / 1e9:.1f} GB/s ({figures['memory_share']:.0%} of the memory limit)"
    )
    for theirs in others:
        figures |= {"peer_time_us": theirs * 1e6, "peer_ratio": theirs / seconds}
        message += f", {theirs / seconds:.2f}x {PEERS[peer or '']}"
    return Result(case, True, True, message, figures)
