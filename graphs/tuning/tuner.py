"""The autotuner's loop. It checks kernel variants against NumPy, times the correct ones, and does neither twice.

A *variant* is one kernel, or one oneDNN call, that can do an operation. A `Benchmark` lists an operation's variants.
It makes a small *trial* to check one, and a *workload* of the real size to check and time it.
Outcomes are kept on disk, in a `Journal`.

SYCLAMA_TUNE may be auto (tune GPUs), on (tune CPUs too), or off (neither tune nor use earlier results).
"""

import contextlib
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from graphs.tuning.benchmark import PLAIN, Benchmark, Workload
from graphs.tuning.checker import Checker
from graphs.tuning.journal import Entry, EntryKey, Journal
from graphs.tuning.limits import timed
from graphs.tuning.results import Speed, TuningResults
from sycl_backend import CommandGraph, Device, DeviceFacts, Error, ExecutableGraph, TuningKey
from sycl_backend.errors import DeviceFault, OutOfMemory
from sycl_backend.locking import synchronized

# This is called with a label, the number of steps that are done, and their total.
Progress = Callable[[str, int, int], None]

# Tuning one model may take this long. Only the checks of kernels that will be used can outlast it.
# What is left over is done at the next start.
BUDGET_SECONDS = 60.0
# A workload is repeated until its runs have taken this long, or are this many.
_TIMING_SECONDS = 0.05
_MAX_RUNS = 10
_DIED = "two earlier processes hung or died while trying it"


def _mode() -> str:
    mode = os.environ.get("SYCLAMA_TUNE", "").strip().lower() or "auto"
    if mode not in ("auto", "on", "off"):
        raise Error(f"SYCLAMA_TUNE is {mode!r}, and may be auto, on or off")
    return mode


def _trial_key(benchmark: Benchmark, variant: str) -> EntryKey:
    return EntryKey("trial", repr(benchmark), variant)


def _workload_key(benchmark: Benchmark, variant: str, facts: DeviceFacts) -> EntryKey:
    return EntryKey("workload", f"{variant} in {benchmark!r}", benchmark.kernel_of(facts, variant))


def _timing_key(benchmark: Benchmark, variant: str) -> EntryKey:
    return EntryKey("timing", benchmark.key, variant)


class _CheckedWorkload(NamedTuple):
    workload: Workload
    checker: Checker


class _TimeBudget:
    """Decides whether there is time left for another variant. There is always time for one, so each start gets on."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + 0.9 * seconds
        self._longest_step: float | None = None

    def allows_step(self) -> bool:
        if self._longest_step is None:
            return True
        # A step builds kernels, which cannot be cut short, and each winner may need further trials.
        return time.monotonic() + 3 * self._longest_step < self._deadline

    def note_step(self, seconds: float) -> None:
        self._longest_step = max(self._longest_step or 0, seconds)


class Tuner:
    """Tunes one device, and gives planning its results. Get the device's tuner from `tuner_of`."""

    def __init__(self, device: Device, seconds: float = BUDGET_SECONDS) -> None:
        self._device = device
        self._seconds = seconds
        self._lock = device.lock
        # `tune` has dealt with these benchmarks, with or without timing.
        self._tuned: set[tuple[Benchmark, bool]] = set()
        self._warned: set[str] = set()
        # There was no memory for these workloads, so the next start tries them again.
        self._postponed: set[EntryKey] = set()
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
        entries = self._journal.entries if self._is_enabled else {}
        faults = self._device.failures | {
            key.variant: entry["fault"] for key, entry in entries.items() if "fault" in entry
        }
        speeds = defaultdict[TuningKey, dict[str, Speed]](dict)
        for key, entry in entries.items():
            if isinstance(key.subject, TuningKey) and entry["speed"] and entry["kernel"] not in faults:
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

    @synchronized
    def reject(self, variant: str, reason: str) -> None:
        """Leave out a variant that a check of the caller's found wrong, until `retune`. The caller warns of it."""
        if self._is_enabled:
            self._journal.write(EntryKey("trial", "a whole model", variant), {"fault": reason})
        else:
            self._device.failures[variant] = reason
        self._warned.add(variant)
        self._cached_facts = None

    def _forget(self, benchmarks: Sequence[Benchmark]) -> None:
        """Erase the benchmarks' timings, and the outcomes of their variants. A crash still counts."""
        tuning_keys = {benchmark.key for benchmark in benchmarks}
        variants = {variant for benchmark in benchmarks for variant in benchmark.variants(self._device.facts)}
        for key in list(self._journal.entries):
            is_their_timing = key.kind == "timing" and key.subject in tuning_keys
            is_their_verdict = key.kind != "timing" and key.variant in variants
            if self._journal.is_finished(key) and (is_their_timing or is_their_verdict):
                self._journal.erase(key)

    def _has_work(self, benchmark: Benchmark, timing: bool) -> bool:
        return bool(self._unchecked_choice(benchmark) or (timing and self._untimed_variants(benchmark)))

    def _unchecked_choice(self, benchmark: Benchmark) -> str | None:
        """Return the variant that the operation would use now, if that has yet to pass its checks."""
        facts = self.facts()
        variants = benchmark.variants(facts) if benchmark.is_choice_of_kernels else []
        if not variants:
            return None
        choice = facts.pick(benchmark.key, variants)
        if choice is None and benchmark.has_plain_kernel(facts):
            choice = PLAIN
        if choice is None:
            return None
        if not self._journal.is_finished(_trial_key(benchmark, choice)) or self._needs_workload(benchmark, choice):
            return choice
        return None

    def _needs_workload(self, benchmark: Benchmark, variant: str) -> bool:
        key = _workload_key(benchmark, variant, self.facts())
        return benchmark.depends_on_size and not self._journal.is_finished(key) and key not in self._postponed

    def _untimed_variants(self, benchmark: Benchmark, time_lone_variants: bool = False) -> list[str]:
        facts = self.facts()
        allowed = [
            variant for variant in benchmark.variants(facts) if facts.allows(benchmark.kernel_of(facts, variant))
        ]
        if len(allowed) < 2 and not (time_lone_variants or benchmark.is_always_timed):
            return []
        return [variant for variant in allowed if not self._is_timed(benchmark, variant)]

    def _is_timed(self, benchmark: Benchmark, variant: str) -> bool:
        entry = self._journal.entries.get(_timing_key(benchmark, variant))
        if entry is None:
            return False
        kernel = benchmark.kernel_of(self.facts(), variant)
        return bool(entry["kernel"] == kernel and entry["tokens"] >= benchmark.timed_tokens)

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
            # The timing of an attention path may have found fault with a kernel that another benchmark had chosen.
            for benchmark in benchmarks:
                self._check_choice(benchmark)
        report(n_steps)

    def _blame_unfinished_attempts(self) -> None:
        """Record a crash for each attempt that an earlier process began and never ended."""
        for key, entry in list(self._journal.entries.items()):
            if "begun" in entry:
                self._journal.write_crash(key, _DIED)
        self._cached_facts = None

    def _time_variants(self, benchmark: Benchmark, budget: _TimeBudget, time_lone_variants: bool) -> None:
        # The workload is made once, and only if a variant is really timed.
        make_workload = cache(partial(self._make_workload, benchmark))
        for variant in self._untimed_variants(benchmark, time_lone_variants):
            if not budget.allows_step():
                return
            start = time.monotonic()
            # Without memory nothing is recorded, so the variant is timed later, when there is room.
            with contextlib.suppress(OutOfMemory):
                if self._passes_trial(benchmark, variant):
                    key = _workload_key(benchmark, variant, self.facts())
                    self._attempt(key, partial(self._time_workload, benchmark, variant, make_workload))
                budget.note_step(time.monotonic() - start)

    def _check_choice(self, benchmark: Benchmark) -> None:
        """Try the variant that the operation would use, and its successors, until one passes."""
        while variant := self._unchecked_choice(benchmark):
            if self._passes_trial(benchmark, variant) and self._needs_workload(benchmark, variant):
                self._check_workload(benchmark, variant)
            if variant == PLAIN and (fault := self.tuning_results().faults.get(PLAIN)):
                self._acquit_variants(benchmark)
                name = self._device.hardware.name
                raise Error(f"no kernel for the {benchmark.key} works on {name}: {fault}; use -dev cpu")

    def _acquit_variants(self, benchmark: Benchmark) -> None:
        """Even the plain kernel failed, so the fault lies with the device, and no variant is blamed."""
        for variant in benchmark.variants(self._device.facts):
            self._journal.erase(_trial_key(benchmark, variant))
            self._journal.erase(_workload_key(benchmark, variant, self._device.facts))
        for key in [key for key in self._journal.entries if key.variant == PLAIN]:
            self._journal.erase(key)
        self._cached_facts = None

    def _passes_trial(self, benchmark: Benchmark, variant: str) -> bool:
        if not benchmark.is_choice_of_kernels:
            return True
        key = _trial_key(benchmark, variant)
        if not self._journal.is_finished(key):
            self._attempt(key, partial(self._run_trial, benchmark, variant))
        return "fault" not in self._journal.entries[key]

    def _check_workload(self, benchmark: Benchmark, variant: str) -> None:
        def run() -> None:
            if made := self._make_workload(benchmark):
                made.checker.run(self._prepare(benchmark, variant, made.workload))

        key = _workload_key(benchmark, variant, self.facts())
        try:
            self._attempt(key, run)
        except OutOfMemory as shortage:
            self._postponed.add(key)
            warnings.warn(f"{variant} was checked only on a small case: {shortage}", stacklevel=2)

    def _attempt(self, key: EntryKey, action: Callable[[], None]) -> None:
        """Run a trial or a workload, and write its outcome to the journal. An error becomes the variant's fault."""
        try:
            with self._journal.attempting(key):
                try:
                    action()
                    self._journal.write(key, {})
                except OutOfMemory:
                    raise
                except DeviceFault as failure:
                    is_banned = self._journal.write_crash(key, str(failure))
                    outlook = f"leaves out {key.variant}" if is_banned else f"tries {key.variant} once more"
                    raise DeviceFault(f"{failure}. The next start {outlook}") from None
                except Error as failure:
                    self._journal.write(key, {"fault": str(failure)})
        finally:
            self._cached_facts = None

    def _run_trial(self, benchmark: Benchmark, variant: str) -> None:
        graph = CommandGraph(benchmark.facts_forcing(self._device.facts, variant))
        outputs = benchmark.trial(self._device, graph)
        Checker(self._device, outputs).run(ExecutableGraph(self._device, graph))

    def _make_workload(self, benchmark: Benchmark) -> _CheckedWorkload | None:
        workload = benchmark.workload(self._device)
        return _CheckedWorkload(workload, Checker(self._device, workload.expected)) if workload else None

    def _prepare(self, benchmark: Benchmark, variant: str, workload: Workload) -> ExecutableGraph:
        graph = CommandGraph(benchmark.facts_forcing(self.facts(), variant))
        workload.record(graph, variant)
        return ExecutableGraph(self._device, graph)

    def _time_workload(
        self, benchmark: Benchmark, variant: str, make_workload: Callable[[], _CheckedWorkload | None]
    ) -> None:
        kernel = benchmark.kernel_of(self.facts(), variant)
        entry: Entry = {"speed": None, "kernel": kernel, "tokens": benchmark.timed_tokens}
        if made := make_workload():
            workload, checker = made
            executable = self._prepare(benchmark, variant, workload)
            times = checker.run(executable)
            # The first run also builds oneDNN's kernels and wakes the device, so it does not count towards the limit.
            while len(times) < _MAX_RUNS and sum(times[1:]) < _TIMING_SECONDS:
                times.append(timed(self._device, executable))
            entry["speed"] = [min(times), workload.flops, workload.nbytes]
        self._journal.write(_timing_key(benchmark, variant), entry)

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
