"""syclama tune"""

import argparse
from collections.abc import Callable

from graphs.tuning import Contest, Findings, limits, tuner_of
from graphs.tuning.findings import Speed
from sycl_backend import Device, DeviceFacts
from syclama.cli import options
from syclama.cli.console import progress
from syclama.runtime.fit import contests_of
from syclama.runtime.memory_plan import MemoryPlan

HELP = "check and time the kernels that a model may use on this device, and remember the fastest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)


def _measure_limits(device: Device) -> Callable[[Speed], str]:
    """Prints them, and returns what sets a speed beside the one that binds it."""
    on_xmx = device.facts.kind == "gpu" and device.facts.xmx
    unit, flops = ("FP16 XMX", limits.xmx_flops(device)) if on_xmx else ("f32 FMA", limits.fma_flops(device))
    rate = limits.memory_bytes_per_second(device)
    print(f"measured limits: {flops / 1e9:,.0f} GFLOP/s of {unit}, {rate / 1e9:,.1f} GB/s of memory")

    def beside(speed: Speed) -> str:
        own_flops, own_rate = speed.flops / speed.seconds, speed.nbytes / speed.seconds
        if own_flops / flops >= own_rate / rate:
            return f"{own_flops / 1e9:,.0f} GFLOP/s, {own_flops / flops:.0%} of the {unit} limit"
        return f"{own_rate / 1e9:,.1f} GB/s, {own_rate / rate:.0%} of the memory limit"

    return beside


def _print(contest: Contest, facts: DeviceFacts, findings: Findings, beside: Callable[[Speed], str]) -> None:
    variants, speeds = contest.variants(facts), findings.speeds.get(contest.name, {})
    chosen = findings.applied(facts).pick(contest.name, variants)
    print(f"\n{contest.name}")
    for variant in variants:
        if variant in findings.faults:
            outcome = f"passed over: {findings.faults[variant]}"
        elif speed := speeds.get(variant):
            outcome = f"{1e3 * speed.seconds:.3f} ms, {beside(speed)}"
        else:
            outcome = "not timed"
        print(f"{'*' if variant == chosen else ' '} {variant}: {outcome}")


def run(arguments: argparse.Namespace) -> None:
    model = options.read_model(arguments)
    network, device, settings = model.network, model.device, options.read_settings(arguments, model)
    contests = [
        contest
        for contest in contests_of(MemoryPlan(network, device.facts, settings))
        if contest.variants(device.facts)
    ]
    with progress() as report:
        findings = tuner_of(device).redo(contests, report)
    print(f"{device.facts.describe()}, driver {device.facts.driver}; * marks what will be used")
    beside = _measure_limits(device)
    for contest in {contest.name: contest for contest in contests}.values():
        _print(contest, device.facts, findings, beside)
