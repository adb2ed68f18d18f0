"""What the tuner has found on a device: which kernel variants are faulty, and how fast the others are."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from graphs.tuning.benchmark import PLAIN, Benchmark
from graphs.tuning.streaming import RATE_OPERATIONS
from sycl_backend import DeviceFacts, TuningKey


class Speed(NamedTuple):
    """The best time of a workload that does `flops` operations and reads `nbytes`."""

    seconds: float
    flops: float
    nbytes: float


@dataclass(frozen=True)
class TuningResults:
    """The outcome of all trials and timings so far. A variant is one kernel, or oneDNN call, known by its name."""

    faults: Mapping[str, str] = field(default_factory=dict)
    """This maps each variant that failed to the reason."""
    speeds: Mapping[TuningKey, Mapping[str, Speed]] = field(default_factory=dict)
    """For each operation and shape that was timed, this has the speed of each variant that is not faulty."""

    def ranking(self, key: TuningKey) -> list[str]:
        """List the variants that were timed for `key`, fastest first."""
        speeds = self.speeds.get(key, {})
        # Rates are compared, since tuning may have been resumed with a larger batch.
        rates = {variant: speed.flops / speed.seconds for variant, speed in speeds.items()}
        return sorted(rates, key=rates.__getitem__, reverse=True)

    def applied_to(self, facts: DeviceFacts) -> DeviceFacts:
        """Return facts with which planning avoids the faulty variants, and picks the fastest ones."""
        fastest = set(facts.tuning.fastest)
        rates = dict(facts.tuning.rates)
        for key, speeds in self.speeds.items():
            if not (ranking := self.ranking(key)):
                continue
            if key.operation in RATE_OPERATIONS:
                rates[key] = speeds[ranking[0]].flops / speeds[ranking[0]].seconds
            else:
                fastest.add((key, ranking[0]))
        rejected = facts.tuning.rejected.union(self.faults)
        return facts.with_tuning(rejected=rejected, fastest=frozenset(fastest), rates=frozenset(rates.items()))

    def explain(self, benchmarks: Iterable[Benchmark], facts: DeviceFacts) -> Iterator[str]:
        """Yield a line for each operation that had a choice, which says what was chosen and why."""
        by_key = {benchmark.key: benchmark for benchmark in benchmarks}
        for key, benchmark in by_key.items():
            if explanation := self._explain_choice(benchmark, facts):
                yield f"choice for {key}: {explanation}"

    def _explain_choice(self, benchmark: Benchmark, facts: DeviceFacts) -> str | None:
        key = benchmark.key
        variants = benchmark.variants(facts)
        all_variants = benchmark.variants(facts.with_overrides(matmul=None))
        chosen = facts.pick(key, variants) or PLAIN
        faults = "".join(f"; not {name}: {self.faults[name]}" for name in all_variants if name in self.faults)

        ranking = self.ranking(key)
        if len(ranking) > 1 and ranking[0] == chosen:
            times = ", ".join(f"{1e3 * self.speeds[key][variant].seconds:.3f}" for variant in ranking)
            return f"{chosen}, the fastest of {len(ranking)} ({times} ms){faults}"

        # A CPU's untimed default is not worth a line.
        is_notable = len(all_variants) > 1 and (facts.hardware.family == "gpu" or facts.overrides.matmul)
        if not benchmark.is_choice_of_kernels or not (faults or is_notable):
            return None
        if variants != all_variants:
            return f"{chosen}, as SYCLAMA_MATMUL={facts.overrides.matmul} asks{faults}"
        return f"{chosen}, the first candidate, untimed{faults}"
