"""syclama tune"""

import argparse
from collections.abc import Callable

from graphs.tuning import Benchmark, TuningResults, limits, tuner_of
from graphs.tuning.results import Speed
from sycl_backend import Device, DeviceFacts
from syclama.cli import options
from syclama.cli.console import progress
from syclama.runtime.fit import benchmarks_of
from syclama.runtime.memory_plan import MemoryPlan

HELP = "check and time the kernels that a model may use on this device, and remember the fastest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)


def _measure_limits(device: Device) -> Callable[[Speed], str]:
    """Prints them, and returns what sets a speed beside the one that binds it."""
    on_xmx = device.hardware.kind == "gpu" and device.hardware.xmx
    unit, flops = ("FP16 XMX", limits.xmx_flops(device)) if on_xmx else ("f32 FMA", limits.fma_flops(device))
    rate = limits.memory_bytes_per_second(device)
    print(f"measured limits: {flops / 1e9:,.0f} GFLOP/s of {unit}, {rate / 1e9:,.1f} GB/s of memory")

    def beside(speed: Speed) -> str:
        own_flops, own_rate = speed.flops / speed.seconds, speed.nbytes / speed.seconds
        if own_flops / flops >= own_rate / rate:
            return f"{own_flops / 1e9:,.0f} GFLOP/s, {own_flops / flops:.0%} of the {unit} limit"
        return f"{own_rate / 1e9:,.1f} GB/s, {own_rate / rate:.0%} of the memory limit"

    return beside


def _print(
    benchmark: Benchmark, facts: DeviceFacts, tuning_results: TuningResults, beside: Callable[[Speed], str]
) -> None:
    variants, speeds = benchmark.variants(facts), tuning_results.speeds.get(benchmark.key, {})
    chosen = tuning_results.applied_to(facts).pick(benchmark.key, variants)
    print(f"\n{benchmark.key}")
    for variant in variants:
        if variant in tuning_results.faults:
            outcome = f"passed over: {tuning_results.faults[variant]}"
        elif speed := speeds.get(variant):
            outcome = f"{1e3 * speed.seconds:.3f} ms, {beside(speed)}"
        else:
            outcome = "not timed"
        print(f"{'*' if variant == chosen else ' '} {variant}: {outcome}")


def run(arguments: argparse.Namespace) -> None:
    model = options.read_model(arguments)
    network, device, settings = model.network, model.device, options.read_settings(arguments, model)
    benchmarks = [
        benchmark
        for benchmark in benchmarks_of(MemoryPlan(network, device.facts, settings))
        if benchmark.variants(device.facts)
    ]
    with progress() as report:
        tuning_results = tuner_of(device).retune(benchmarks, report)
    print(f"{device.hardware.describe()}, driver {device.hardware.driver}; * marks what will be used")
    beside = _measure_limits(device)
    for benchmark in {benchmark.key: benchmark for benchmark in benchmarks}.values():
        _print(benchmark, device.facts, tuning_results, beside)
