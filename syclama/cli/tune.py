"""`syclama tune` checks and times a model's candidate kernels again, and prints each beside the device's limit.

It then runs the first-run check again, which compares the model's layers with the CPU device.

A `Benchmark` is one operation at one shape, and its variants are the kernels or oneDNN calls that can do it.
"""

import argparse
from dataclasses import dataclass

from graphs.tuning import Benchmark, TuningResults, limits, tuner_of
from graphs.tuning.results import Speed
from sycl_backend import Device, DeviceFacts
from sycl_backend.errors import OutOfMemory
from syclama.cli import flags, loading
from syclama.cli.progress import progress
from syclama.model import Model
from syclama.runtime.first_run import explain_check, run_check
from syclama.runtime.fit import benchmarks_of
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from syclama.runtime.stages import device_of

HELP = "check and time the kernels that a model may use on this device, and remember the fastest"


@dataclass(frozen=True)
class _Roofline:
    """A device's measured peak rates of arithmetic and of memory."""

    unit: str
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls, device: Device) -> "_Roofline":
        if device.hardware.kind == "gpu" and device.hardware.xmx:
            return cls("FP16 XMX", limits.xmx_flops(device), limits.memory_bytes_per_second(device))
        return cls("f32 FMA", limits.fma_flops(device), limits.memory_bytes_per_second(device))

    def __str__(self) -> str:
        return f"{self.flops / 1e9:,.0f} GFLOP/s of {self.unit}, {self.bytes_per_second / 1e9:,.1f} GB/s of memory"

    def compare(self, speed: Speed) -> str:
        """Describe a kernel's speed as a share of the limit that it comes closest to."""
        flops = speed.flops / speed.seconds
        bytes_per_second = speed.nbytes / speed.seconds
        share_of_flops = flops / self.flops
        share_of_memory = bytes_per_second / self.bytes_per_second
        if share_of_flops >= share_of_memory:
            return f"{flops / 1e9:,.0f} GFLOP/s, {share_of_flops:.0%} of the {self.unit} limit"
        return f"{bytes_per_second / 1e9:,.1f} GB/s, {share_of_memory:.0%} of the memory limit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    model = loading.read_model(arguments)
    settings = loading.read_settings(arguments, model)
    cards = _cards_of(model, MemoryPlan(model.network, model.device.facts, settings))
    for index, (device, memory_plan) in enumerate(cards):
        if index:
            print()
        _retune(device, memory_plan)
    if tuner_of(model.device).is_active:
        print("", *_check_again(model, settings), sep="\n")


def _cards_of(model: Model, memory_plan: MemoryPlan) -> list[tuple[Device, MemoryPlan]]:
    """Pair each device that has layers of its own with its plan. The CPU's part beside a card is never tuned."""
    return [(device_of(plan.network, model.device), plan) for plan in (*memory_plan.earlier_cards, memory_plan)]


def _retune(device: Device, memory_plan: MemoryPlan) -> None:
    benchmarks = [benchmark for benchmark in benchmarks_of(memory_plan) if benchmark.variants(device.facts)]
    with progress() as report:
        results = tuner_of(device).retune(benchmarks, report)
    print(f"{device.hardware.describe()}, driver {device.hardware.driver}; * marks what will be used")
    roofline = _Roofline.measure(device)
    print(f"measured limits: {roofline}")
    for benchmark in {benchmark.key: benchmark for benchmark in benchmarks}.values():
        _print_variants(benchmark, device.facts, results, roofline)


def _check_again(model: Model, settings: ContextSettings) -> list[str]:
    """Load the model, run the first-run check, and return its outcome on each card."""
    memory_plan = model.plan_memory(settings)
    try:
        model.devices.upload_for(memory_plan)
    except OutOfMemory as error:
        return [f"first-run check: not run: {error}"]
    cards = _cards_of(model, memory_plan)
    return [line for device, plan in cards for line in explain_check(device, run_check(device, plan))]


def _print_variants(benchmark: Benchmark, facts: DeviceFacts, results: TuningResults, roofline: _Roofline) -> None:
    variants = benchmark.variants(facts)
    speeds = results.speeds.get(benchmark.key, {})
    chosen = results.applied_to(facts).pick(benchmark.key, variants)
    print(f"\n{benchmark.key}")
    for variant in variants:
        if variant in results.faults:
            outcome = f"passed over: {results.faults[variant]}"
        elif speed := speeds.get(variant):
            outcome = f"{1e3 * speed.seconds:.3f} ms, {roofline.compare(speed)}"
        else:
            outcome = "not timed"
        mark = "*" if variant == chosen else " "
        print(f"{mark} {variant}: {outcome}")
