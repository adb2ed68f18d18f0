"""Checking candidates against the host, timing the right ones, and doing neither twice."""

import contextlib
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial

import numpy as np

from graphs.attention import MODES
from graphs.tuning.benchmark import PLAIN, Benchmark, Workload
from graphs.tuning.errors import why_wrong
from graphs.tuning.journal import Entry, Journal, Key
from graphs.tuning.results import Speed, TuningResults
from sycl_backend import CommandGraph, Device, DeviceFacts, Error, ExecutableGraph, TuningKey
from sycl_backend.errors import DeviceFault, OutOfMemory
from sycl_backend.locking import synchronized

Progress = Callable[[str, int, int], None]  # what, done, total
SECONDS = 60.0  # for one model. Only the trials of kernels that will be used can outlast it
_TIMING_SECONDS, _MOST_RUNS = 0.05, 10
_KILLED = "an earlier process hung or died while trying it"


def _mode() -> str:
    mode = os.environ.get("SYCLAMA_TUNE", "").strip().lower() or "auto"
    if mode not in ("auto", "on", "off"):
        raise Error(f"SYCLAMA_TUNE is {mode!r}, and may be auto, on or off")
    return mode


def _trial_key(benchmark: Benchmark, variant: str) -> Key:
    return "trial", repr(benchmark), variant


class Tuner:
    def __init__(self, device: Device, seconds: float = SECONDS) -> None:
        self._device, self._seconds, self._lock = device, seconds, device.lock
        self._settled: set[tuple[Benchmark, bool]] = set()
        self._warned: set[str] = set()
        self._known: tuple[int, DeviceFacts] | None = None  # with the number of setbacks that they include

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._device)

    @property
    def _remembers(self) -> bool:
        return self._device.allows_tuning and _mode() != "off"

    @property
    def is_active(self) -> bool:
        """Whether it works unasked."""
        return self._remembers and (self._device.hardware.kind == "gpu" or _mode() == "on")

    @synchronized
    def tuning_results(self) -> TuningResults:
        faults, speeds = dict(self._device.failures), defaultdict[TuningKey, dict[str, Speed]](dict)
        for (_, name, variant), entry in self._journal.entries.items() if self._remembers else ():
            if "fault" in entry:
                # A path's name is the same for every contest, so its fault only keeps it from winning this one.
                faults |= {variant: entry["fault"]} if variant not in MODES else {}
            elif "speed" in entry and isinstance(name, TuningKey):
                speeds[name][variant] = Speed(*entry["speed"])
        return TuningResults(faults, dict(speeds))

    def facts(self) -> DeviceFacts:
        """The device's, with all that has been found."""
        if not self._device.failures and not (self._remembers and self._journal.entries):
            return self._device.facts
        if not self._known or self._known[0] != len(self._device.failures):
            self._known = len(self._device.failures), self.tuning_results().applied_to(self._device.facts)
        return self._known[1]

    @synchronized
    def tune(
        self, benchmarks: Sequence[Benchmark], progress: Progress | None = None, timing: bool = True
    ) -> TuningResults:
        """Check the variants that `benchmarks` will use, and with `timing` race all candidates, unless that was done."""
        if new := [benchmark for benchmark in benchmarks if (benchmark, timing) not in self._settled]:
            if any(self._to_check(benchmark) or (timing and self._to_time(benchmark)) for benchmark in new):
                with self._journal.alone():
                    self._work(new, progress, timing)
            self._warn(new)
            self._settled.update((benchmark, timing) for benchmark in new)
        return self.tuning_results()

    def retune(self, benchmarks: Sequence[Benchmark], progress: Progress | None = None) -> TuningResults:
        """Forget what was found for `benchmarks`, and time even those that have no choice."""
        if not self._remembers:
            raise Error("SYCLAMA_TUNE=off forbids tuning; unset it")
        with self._journal.alone():
            names, variants = (
                {benchmark.key for benchmark in benchmarks},
                {v for benchmark in benchmarks for v in benchmark.variants(self._device.facts)},
            )
            for key, entry in list(self._journal.entries.items()):
                stale = key[1] in names if key[0] == "timing" else key[2] in variants
                if "begun" not in entry and (stale or (key[2] in variants and "fault" in entry)):
                    self._journal.erase(key)
            self._work(benchmarks, progress, timing=True, lone_too=True)
        return self.tuning_results()

    def _done(self, key: Key) -> bool:
        return "begun" not in self._journal.entries.get(key, {"begun": True})

    def _to_check(self, benchmark: Benchmark) -> str | None:
        """The variant that `job` would use, if it has had no trial."""
        facts = self.facts()
        if not benchmark.is_choice_of_kernels or not (variants := benchmark.variants(facts)):
            return None
        variant = facts.pick(benchmark.key, variants) or (PLAIN if benchmark.has_plain_kernel(facts) else None)
        return variant if variant and not self._done(_trial_key(benchmark, variant)) else None

    def _to_time(self, benchmark: Benchmark, lone_too: bool = False) -> list[str]:
        facts = self.facts()
        allowed = list(filter(facts.allows, benchmark.variants(facts)))
        return [v for v in allowed if not self._done(("timing", benchmark.key, v))] if allowed[1:] or lone_too else []

    def _work(
        self, benchmarks: Sequence[Benchmark], progress: Progress | None, timing: bool, lone_too: bool = False
    ) -> None:
        began, total = time.monotonic(), len(benchmarks) * (1 + timing)
        report = partial(progress or (lambda *_: None), f"tuning for {self._device.hardware.name}")
        for key in [key for key, entry in self._journal.entries.items() if "begun" in entry]:
            self._journal.write(key, {"fault": _KILLED})
        self._known = None
        for number, benchmark in enumerate(benchmarks):
            report(number, total)
            self._check_choice(benchmark)
        longest = 0.0
        for number, benchmark in enumerate(benchmarks if timing else (), len(benchmarks)):
            report(number, total)
            workload = cache(partial(benchmark.workload, self._device))
            for variant in self._to_time(benchmark, lone_too):
                # A step builds kernels, which cannot be cut short, and each winner may need further trials.
                if (start := time.monotonic()) + 3 * longest >= began + 0.9 * self._seconds:
                    self._journal.write(("timing", benchmark.key, variant), {})
                    continue
                with contextlib.suppress(OutOfMemory):  # it is timed when there is room
                    if self._passes(benchmark, variant):
                        self._attempt(
                            ("timing", benchmark.key, variant), partial(self._time, benchmark, variant, workload)
                        )
                longest = max(longest, time.monotonic() - start)
            for sibling in (other for other in benchmarks if other.key == benchmark.key):
                self._check_choice(sibling)
        report(total, total)

    def _check_choice(self, benchmark: Benchmark) -> None:
        while variant := self._to_check(benchmark):
            if not self._passes(benchmark, variant) and variant == PLAIN:
                fault = self._journal.entries[_trial_key(benchmark, PLAIN)]["fault"]
                for innocent in (*benchmark.variants(self._device.facts), PLAIN):  # the fault lies with the device
                    self._journal.erase(_trial_key(benchmark, innocent))
                self._known = None
                raise Error(
                    f"no kernel for the {benchmark.key} works on {self._device.hardware.name}: {fault}; use -dev cpu"
                )

    def _passes(self, benchmark: Benchmark, variant: str) -> bool:
        if not benchmark.is_choice_of_kernels:
            return True
        if not self._done(key := _trial_key(benchmark, variant)):
            self._attempt(key, partial(self._check, benchmark, variant))
        return "fault" not in self._journal.entries[key]

    def _attempt(self, key: Key, action: Callable[[], Entry]) -> None:
        try:
            with self._journal.attempting(key):
                try:
                    self._journal.write(key, action())
                except OutOfMemory:
                    raise
                except Error as failure:
                    self._journal.write(key, {"fault": str(failure)})
                    if isinstance(failure, DeviceFault):
                        raise DeviceFault(f"{failure}. The next start leaves out {key[2]}") from None
        finally:
            self._known = None

    def _check(self, benchmark: Benchmark, variant: str) -> Entry:
        graph = CommandGraph(benchmark.forcing(self._device.facts, variant))
        expected = benchmark.trial(self._device, graph)
        ExecutableGraph(self._device, graph).run()
        for rows, right, limit in expected:
            found = self._device.read(rows.place, (rows.count, rows.stride))[:, : rows.width].astype(np.float64)
            if error := why_wrong(found, right, limit):
                return {"fault": f"its results are wrong, with {error}"}
        return {}

    def _time(self, benchmark: Benchmark, variant: str, make_workload: Callable[[], Workload | None]) -> Entry:
        if not (workload := make_workload()):
            return {}
        graph = CommandGraph(benchmark.forcing(self.facts(), variant))
        workload.record(graph, variant)
        executable, times = ExecutableGraph(self._device, graph), list[float]()
        # The first run also builds oneDNN's kernels and wakes the device.
        while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times[1:]) < _TIMING_SECONDS):
            self._device.wait()
            began = time.perf_counter()
            executable.run()
            self._device.wait()
            times.append(time.perf_counter() - began)
        return {"speed": [min(times), workload.flops, workload.nbytes]}

    def _warn(self, benchmarks: Sequence[Benchmark]) -> None:
        faults, facts = self.tuning_results().faults, self._device.facts
        for variant in dict.fromkeys(v for benchmark in benchmarks for v in benchmark.variants(facts) if v in faults):
            if variant not in self._warned and variant not in self._device.failures:
                self._warned.add(variant)
                warnings.warn(
                    f"on {facts.hardware.name}, {variant} is passed over: {faults[variant]}. Please report this with the file "
                    f"from 'syclama-test-ops --report FILE'. 'syclama tune' tries it again",
                    stacklevel=2,
                )


@cache
def tuner_of(device: Device) -> Tuner:
    return Tuner(device)
