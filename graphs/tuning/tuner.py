"""The autotuner's loop. It checks kernel variants against NumPy, times the correct ones, and does neither twice.

A *variant* is one kernel, or one oneDNN call, that can do an operation. A `Benchmark` lists an operation's variants.
It makes a small *trial* to check one, and a *workload* to time it. Outcomes are kept on disk, in a `Journal`.

SYCLAMA_TUNE may be auto (tune GPUs), on (tune CPUs too), or off (neither tune nor use earlier results).
"""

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
from graphs.tuning.journal import Entry, EntryKey, Journal
from graphs.tuning.limits import timed
from graphs.tuning.results import Speed, TuningResults
from sycl_backend import CommandGraph, Device, DeviceFacts, Error, ExecutableGraph, TuningKey
from sycl_backend.errors import DeviceFault, OutOfMemory
from sycl_backend.locking import synchronized

# This is called with a label, the number of steps that are done, and their total.
Progress = Callable[[str, int, int], None]

# Tuning one model may take this long. Only the trials of kernels that will be used can outlast it.
BUDGET_SECONDS = 60.0
# A workload is repeated until its runs have taken this long, or are this many.
_TIMING_SECONDS = 0.05
_MAX_RUNS = 10
_DIED = "an earlier process hung or died while trying it"


def _mode() -> str:
    mode = os.environ.get("SYCLAMA_TUNE", "").strip().lower() or "auto"
    if mode not in ("auto", "on", "off"):
        raise Error(f"SYCLAMA_TUNE is {mode!r}, and may be auto, on or off")
    return mode


def _trial_key(benchmark: Benchmark, variant: str) -> EntryKey:
    return EntryKey("trial", repr(benchmark), variant)


def _timing_key(benchmark: Benchmark, variant: str) -> EntryKey:
    return EntryKey("timing", benchmark.key, variant)


class _TimeBudget:
    """Decides whether there is time left for another variant."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + 0.9 * seconds
        self._longest_step = 0.0

    def allows_step(self) -> bool:
        # A step builds kernels, which cannot be cut short, and each winner may need further trials.
        return time.monotonic() + 3 * self._longest_step < self._deadline

    def note_step(self, seconds: float) -> None:
        self._longest_step = max(self._longest_step, seconds)


class Tuner:
    """Tunes one device, and gives planning its results. Get the device's tuner from `tuner_of`."""

    def __init__(self, device: Device, seconds: float = BUDGET_SECONDS) -> None:
        self._device = device
        self._seconds = seconds
        self._lock = device.lock
        # `tune` has dealt with these benchmarks, with or without timing.
        self._tuned: set[tuple[Benchmark, bool]] = set()
        self._warned: set[str] = set()
        # `facts` is cached until the journal changes, or another variant fails on the device.
        self._cached_facts: DeviceFacts | None = None
        self._n_cached_failures = 0

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._device)

    @property
    def _is_enabled(self) -> bool:
        """Whether the journal is read and written at all."""
        return self._device.allows_tuning and _mode() != "off"

    @property
    def is_active(self) -> bool:
        """Whether models are tuned as they load, without the user running `syclama tune`."""
        return self._is_enabled and (self._device.hardware.kind == "gpu" or _mode() == "on")

    @synchronized
    def tuning_results(self) -> TuningResults:
        """Collect the journal's outcomes, and the variants that have failed in this process."""
        faults = dict(self._device.failures)
        speeds = defaultdict[TuningKey, dict[str, Speed]](dict)
        entries = self._journal.entries if self._is_enabled else {}
        for key, entry in entries.items():
            if "fault" in entry:
                # An attention path has the same name at every shape, so its fault only keeps it from winning here.
                if key.variant not in MODES:
                    faults[key.variant] = entry["fault"]
            elif "speed" in entry and isinstance(key.subject, TuningKey):
                speeds[key.subject][key.variant] = Speed(*entry["speed"])
        return TuningResults(faults, dict(speeds))

    def facts(self) -> DeviceFacts:
        """Return the device's facts, with all results so far applied."""
        n_failures = len(self._device.failures)
        if n_failures == 0 and not (self._is_enabled and self._journal.entries):
            return self._device.facts
        facts = self._cached_facts
        if facts is None or self._n_cached_failures != n_failures:
            facts = self.tuning_results().applied_to(self._device.facts)
            self._cached_facts = facts
            self._n_cached_failures = n_failures
        return facts

    @synchronized
    def tune(
        self, benchmarks: Sequence[Benchmark], progress: Progress | None = None, timing: bool = True
    ) -> TuningResults:
        """Check the variants that `benchmarks` will use, and with `timing` time all others too. Skip what is known."""
        new = [benchmark for benchmark in benchmarks if (benchmark, timing) not in self._tuned]
        if new:
            if any(self._has_work(benchmark, timing) for benchmark in new):
                with self._journal.exclusive():
                    self._run(new, progress, timing)
            self._warn_of_faults(new)
            self._tuned.update((benchmark, timing) for benchmark in new)
        return self.tuning_results()

    def retune(self, benchmarks: Sequence[Benchmark], progress: Progress | None = None) -> TuningResults:
        """Forget what was found for `benchmarks`, and tune them again. Even a lone variant is timed."""
        if not self._is_enabled:
            raise Error("SYCLAMA_TUNE=off forbids tuning; unset it")
        with self._journal.exclusive():
            self._forget(benchmarks)
            self._run(benchmarks, progress, timing=True, time_lone_variants=True)
        return self.tuning_results()

    def _forget(self, benchmarks: Sequence[Benchmark]) -> None:
        """Erase the benchmarks' timings, and their variants' trials and faults. A dead process's mark stays."""
        tuning_keys = {benchmark.key for benchmark in benchmarks}
        variants = {variant for benchmark in benchmarks for variant in benchmark.variants(self._device.facts)}
        for key, entry in list(self._journal.entries.items()):
            is_their_timing = key.kind == "timing" and key.subject in tuning_keys
            is_their_verdict = key.variant in variants and (key.kind == "trial" or "fault" in entry)
            if "begun" not in entry and (is_their_timing or is_their_verdict):
                self._journal.erase(key)

    def _has_work(self, benchmark: Benchmark, timing: bool) -> bool:
        return bool(self._unchecked_choice(benchmark) or (timing and self._untimed_variants(benchmark)))

    def _unchecked_choice(self, benchmark: Benchmark) -> str | None:
        """Return the variant that the operation would use now, if that has had no trial."""
        facts = self.facts()
        variants = benchmark.variants(facts) if benchmark.is_choice_of_kernels else []
        if not variants:
            return None
        choice = facts.pick(benchmark.key, variants)
        if choice is None and benchmark.has_plain_kernel(facts):
            choice = PLAIN
        if choice is None or self._journal.is_finished(_trial_key(benchmark, choice)):
            return None
        return choice

    def _untimed_variants(self, benchmark: Benchmark, time_lone_variants: bool = False) -> list[str]:
        facts = self.facts()
        allowed = [variant for variant in benchmark.variants(facts) if facts.allows(variant)]
        if len(allowed) < 2 and not time_lone_variants:
            return []
        return [variant for variant in allowed if not self._journal.is_finished(_timing_key(benchmark, variant))]

    def _run(
        self, benchmarks: Sequence[Benchmark], progress: Progress | None, timing: bool, time_lone_variants: bool = False
    ) -> None:
        """Check each benchmark's present choice, and then time the variants. The caller holds the journal's lock."""
        budget = _TimeBudget(self._seconds)
        n_steps = 2 * len(benchmarks) if timing else len(benchmarks)

        def report(n_done: int) -> None:
            if progress:
                progress(f"tuning for {self._device.hardware.name}", n_done, n_steps)

        self._blame_unfinished_attempts()
        for index, benchmark in enumerate(benchmarks):
            report(index)
            self._check_choice(benchmark)
        if timing:
            for index, benchmark in enumerate(benchmarks):
                report(len(benchmarks) + index)
                self._time_variants(benchmark, budget, time_lone_variants)
                # All benchmarks with this key now choose the winner, which needs a trial with each of them.
                for other in benchmarks:
                    if other.key == benchmark.key:
                        self._check_choice(other)
        report(n_steps)

    def _blame_unfinished_attempts(self) -> None:
        """Record a fault for each attempt that an earlier process began and never ended."""
        for key, entry in list(self._journal.entries.items()):
            if "begun" in entry:
                self._journal.write(key, {"fault": _DIED})
        self._cached_facts = None

    def _time_variants(self, benchmark: Benchmark, budget: _TimeBudget, time_lone_variants: bool) -> None:
        # The workload is made once, and only if a variant is really timed.
        make_workload = cache(partial(benchmark.workload, self._device))
        for variant in self._untimed_variants(benchmark, time_lone_variants):
            key = _timing_key(benchmark, variant)
            if not budget.allows_step():
                # An empty entry keeps the next start from taking this up again.
                self._journal.write(key, {})
                continue
            start = time.monotonic()
            # Without memory nothing is recorded, so the variant is timed later, when there is room.
            with contextlib.suppress(OutOfMemory):
                if self._passes_trial(benchmark, variant):
                    self._attempt(key, partial(self._measure, benchmark, variant, make_workload))
            budget.note_step(time.monotonic() - start)

    def _check_choice(self, benchmark: Benchmark) -> None:
        """Try the variant that the operation would use, and its successors, until one passes."""
        while variant := self._unchecked_choice(benchmark):
            if self._passes_trial(benchmark, variant) or variant != PLAIN:
                continue
            fault = self._journal.entries[_trial_key(benchmark, PLAIN)]["fault"]
            # Even the plain kernel failed, so the fault lies with the device, and no variant is blamed.
            for tried in (*benchmark.variants(self._device.facts), PLAIN):
                self._journal.erase(_trial_key(benchmark, tried))
            self._cached_facts = None
            raise Error(
                f"no kernel for the {benchmark.key} works on {self._device.hardware.name}: {fault}; use -dev cpu"
            )

    def _passes_trial(self, benchmark: Benchmark, variant: str) -> bool:
        if not benchmark.is_choice_of_kernels:
            return True
        key = _trial_key(benchmark, variant)
        if not self._journal.is_finished(key):
            self._attempt(key, partial(self._run_trial, benchmark, variant))
        return "fault" not in self._journal.entries[key]

    def _attempt(self, key: EntryKey, action: Callable[[], Entry]) -> None:
        """Run a trial or a timing, and write its outcome to the journal. An error becomes the variant's fault."""
        try:
            with self._journal.attempting(key):
                try:
                    self._journal.write(key, action())
                except OutOfMemory:
                    raise
                except Error as failure:
                    self._journal.write(key, {"fault": str(failure)})
                    if isinstance(failure, DeviceFault):
                        raise DeviceFault(f"{failure}. The next start leaves out {key.variant}") from None
        finally:
            self._cached_facts = None

    def _run_trial(self, benchmark: Benchmark, variant: str) -> Entry:
        graph = CommandGraph(benchmark.facts_forcing(self._device.facts, variant))
        outputs = benchmark.trial(self._device, graph)
        ExecutableGraph(self._device, graph).run()
        for rows, expected, limit in outputs:
            padded = self._device.read(rows.place, (rows.count, rows.stride))
            if error := why_wrong(padded[:, : rows.width].astype(np.float64), expected, limit):
                return {"fault": f"its results are wrong, with {error}"}
        return {}

    def _measure(self, benchmark: Benchmark, variant: str, make_workload: Callable[[], Workload | None]) -> Entry:
        workload = make_workload()
        if workload is None:
            return {}
        graph = CommandGraph(benchmark.facts_forcing(self.facts(), variant))
        workload.record(graph, variant)
        executable = ExecutableGraph(self._device, graph)
        self._device.wait()
        times: list[float] = []
        # The first run also builds oneDNN's kernels and wakes the device, so it does not count towards the limit.
        while len(times) < 2 or (len(times) < _MAX_RUNS and sum(times[1:]) < _TIMING_SECONDS):
            times.append(timed(self._device, executable))
        return {"speed": [min(times), workload.flops, workload.nbytes]}

    def _warn_of_faults(self, benchmarks: Sequence[Benchmark]) -> None:
        faults = self.tuning_results().faults
        for benchmark in benchmarks:
            for variant in benchmark.variants(self._device.facts):
                # The device has already warned of its own failures.
                if variant in faults and variant not in self._warned and variant not in self._device.failures:
                    self._warned.add(variant)
                    warnings.warn(
                        f"on {self._device.hardware.name}, {variant} is passed over: {faults[variant]}. Please report "
                        "this with the file from 'syclama-test-ops --report FILE'. 'syclama tune' tries it again",
                        stacklevel=2,
                    )


@cache
def tuner_of(device: Device) -> Tuner:
    return Tuner(device)
