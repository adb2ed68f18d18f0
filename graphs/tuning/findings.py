"""What trials and timings found on a device."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphs.tuning.job import PLAIN, Job
from sycl_backend import DeviceFacts


class Speed(NamedTuple):
    seconds: float
    flops: float
    nbytes: float


@dataclass(frozen=True)
class Findings:
    faults: Mapping[str, str] = field(default_factory=dict)  # by variant
    speeds: Mapping[str, Mapping[str, Speed]] = field(default_factory=dict)  # by job and variant

    def ranking(self, job: str) -> list[str]:
        """The right variants that were timed, fastest first."""
        speeds = self.speeds.get(job, {})
        return sorted((variant for variant in speeds if variant not in self.faults), key=speeds.__getitem__)

    def applied(self, facts: DeviceFacts) -> DeviceFacts:
        winners = frozenset((job, variant) for job in self.speeds for variant in self.ranking(job)[:1])
        return replace(facts, rejected=facts.rejected.union(self.faults), fastest=facts.fastest | winners)

    def explain(self, jobs: Iterable[Job], facts: DeviceFacts) -> Iterator[str]:
        for name, job in {job.name: job for job in jobs}.items():
            variants = job.variants(replace(facts, matmul=None))
            faults = [f"; not {variant}: {self.faults[variant]}" for variant in variants if variant in self.faults]
            chosen, timed = facts.pick(name, job.variants(facts)) or PLAIN, self.ranking(name)
            if timed[:1] == [chosen] and timed[1:]:
                times = ", ".join(f"{1e3 * self.speeds[name][variant].seconds:.3f}" for variant in timed)
                yield f"choice for {name}: {chosen}, the fastest of {len(timed)} ({times} ms){''.join(faults)}"
            elif job.is_choice_of_kernels and (faults or (variants[1:] and (facts.family == "gpu" or facts.matmul))):
                forced = job.variants(facts) != variants
                why = f"as SYCLAMA_MATMUL={facts.matmul} asks" if forced else "the first candidate, untimed"
                yield f"choice for {name}: {chosen}, {why}{''.join(faults)}"
