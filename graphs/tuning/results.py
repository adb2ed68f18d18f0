"""What trials and timings found on a device."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from graphs.tuning.benchmark import PLAIN, Benchmark
from sycl_backend import DeviceFacts, TuningKey


class Speed(NamedTuple):
    seconds: float
    flops: float
    nbytes: float


@dataclass(frozen=True)
class TuningResults:
    faults: Mapping[str, str] = field(default_factory=dict)  # by variant
    speeds: Mapping[TuningKey, Mapping[str, Speed]] = field(default_factory=dict)  # by contest and variant

    def ranking(self, benchmark: TuningKey) -> list[str]:
        """The right variants that were timed, fastest first."""
        speeds = self.speeds.get(benchmark, {})
        return sorted((variant for variant in speeds if variant not in self.faults), key=speeds.__getitem__)

    def applied_to(self, facts: DeviceFacts) -> DeviceFacts:
        winners = frozenset(
            (benchmark, variant) for benchmark in self.speeds for variant in self.ranking(benchmark)[:1]
        )
        return facts.with_tuning(
            rejected=facts.tuning.rejected.union(self.faults), fastest=facts.tuning.fastest | winners
        )

    def explain(self, benchmarks: Iterable[Benchmark], facts: DeviceFacts) -> Iterator[str]:
        for name, benchmark in {benchmark.key: benchmark for benchmark in benchmarks}.items():
            variants = benchmark.variants(facts.with_overrides(matmul=None))
            faults = [f"; not {variant}: {self.faults[variant]}" for variant in variants if variant in self.faults]
            chosen, timed = facts.pick(name, benchmark.variants(facts)) or PLAIN, self.ranking(name)
            if timed[:1] == [chosen] and timed[1:]:
                times = ", ".join(f"{1e3 * self.speeds[name][variant].seconds:.3f}" for variant in timed)
                yield f"choice for {name}: {chosen}, the fastest of {len(timed)} ({times} ms){''.join(faults)}"
            elif benchmark.is_choice_of_kernels and (
                faults or (variants[1:] and (facts.hardware.family == "gpu" or facts.overrides.matmul))
            ):
                forced = benchmark.variants(facts) != variants
                why = f"as SYCLAMA_MATMUL={facts.overrides.matmul} asks" if forced else "the first candidate, untimed"
                yield f"choice for {name}: {chosen}, {why}{''.join(faults)}"
