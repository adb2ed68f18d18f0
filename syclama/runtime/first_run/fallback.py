"""Finds the kernel that makes a trial fail, and the fewest variants that must be left out for it to pass.

A variant is one of several kernels, or oneDNN calls, that can do an operation. Leaving it out brings in the next one,
and in the end the plain kernel.
"""

import contextlib
import gc
from collections.abc import Collection, Iterable
from itertools import count
from typing import NamedTuple

from graphs import sampling, vocabulary
from graphs.tuning import streaming
from sycl_backend import Device, DeviceFacts, Error, Kernel
from syclama.runtime.expert_cache import sizing as expert_cache
from syclama.runtime.first_run.operations import Launched
from syclama.runtime.first_run.replay import Replay
from syclama.runtime.first_run.sampling import SAMPLING
from syclama.runtime.first_run.trial import Failed, Passed, run_trial
from syclama.runtime.fit import benchmarks_of
from syclama.runtime.memory_plan import MemoryPlan

# An error of less than this many times its limit may be bad luck in rounding, and counts only if other inputs fail too.
_SURE_EXCESS = 10
_DESCRIPTIONS = {
    "choose_blocks": "an indexer",
    "convolve_block": "a drafter's convolution",
    "delta_rule": "a recurrent layer",
    "get_rows": "the embeddings",
    "moe": "a mixture of experts",
    expert_cache.VARIANT: "a mixture of experts",
    "output_rows": "selecting rows",
    **dict.fromkeys(["add_to_streams", "mix_streams"], "the residual streams"),
    "project": "a matmul",
    "matmul": "a matmul",
    vocabulary.VARIANT: "a drafter's output layer",
    **dict.fromkeys(["add", "copy", "gate", "norm"], "a norm or a gate"),
    **dict.fromkeys(["ngram_embeddings", "ngram_convolution", "stream_gate"], "the n-gram embeddings"),
}


class Verdict(NamedTuple):
    """The trial that passed in the end."""

    passed: Passed
    faults: dict[str, str]  # It passed without these variants. Each has the operation in which it was wrong.


def without_variants(facts: DeviceFacts, variants: Iterable[str]) -> DeviceFacts:
    return facts.with_tuning(rejected=facts.tuning.rejected.union(variants))


class Search:
    """Runs trials of one plan on `card`."""

    def __init__(self, card: Device, memory_plan: MemoryPlan) -> None:
        self._card = card
        self._memory_plan = memory_plan
        self._seeds = count()

    def run(self) -> Verdict:
        """Leave out one variant after another until a trial passes. Raise an `Error` if none is left to leave out."""
        faults: dict[str, str] = {}
        suspects: list[Launched] = []
        while isinstance(outcome := self._try(faults), Failed):
            # The fault lies in a kernel that has been a suspect ever since this operation first failed.
            suspects = [each for each in suspects if each in outcome.launched + outcome.suspects] or [*outcome.suspects]
            variant = self._variant_behind(outcome, faults)
            operation = _DESCRIPTIONS.get(outcome.name, outcome.name)
            if variant is None:
                is_int8_forced = self._memory_plan.settings.int8_prefill == "on"
                remedy = "--int8-prefill auto or -dev cpu" if is_int8_forced else "-dev cpu"
                raise Error(
                    f"on {self._card.hardware.name}, the kernel {self._name_culprit(suspects, faults)} gives other "
                    f"results in {operation} than the CPU does, and no kernel can take its place; use {remedy}, and "
                    "please report this"
                )
            faults[variant] = operation

        # A variant is innocent if it was only left out because it runs beside a faulty one.
        for variant in list(faults)[:-1]:
            others = {name: operation for name, operation in faults.items() if name != variant}
            if isinstance(with_variant := self._try(others), Passed):
                faults = others
                outcome = with_variant
        return Verdict(outcome, faults)

    def _try(self, left_out: Iterable[str]) -> Passed | Failed:
        facts = without_variants(self._memory_plan.facts, left_out)
        outcome = self._trial(facts)
        if isinstance(outcome, Failed) and outcome.excess < _SURE_EXCESS:
            return self._trial(facts)
        return outcome

    def _trial(self, facts: DeviceFacts, replay: Replay | None = None) -> Passed | Failed:
        try:
            return run_trial(self._card, self._memory_plan, facts, next(self._seeds), replay)
        finally:
            # The card may have room for only one context, and a trial's objects refer to each other.
            self._card.wait()
            gc.collect()

    def _name_culprit(self, suspects: Collection[Launched], left_out: Iterable[str]) -> str:
        """Name the first of the suspects that is wrong. If that cannot be told, name them all."""
        kernels = [each for each in suspects if isinstance(each, Kernel)]
        if len(kernels) > 1:
            replay = Replay(self._card, kernels)
            with contextlib.suppress(Error):  # It must not hide the error that is to come.
                self._trial(without_variants(self._memory_plan.facts, left_out), replay)
            kernels = replay.wrong[:1] or kernels
        return " or ".join(dict.fromkeys([kernel.name for kernel in kernels] or map(str, suspects)))

    def _variant_behind(self, failed: Failed, left_out: Iterable[str]) -> str | None:
        """Return a variant that the failed operation uses. It is one that launches a suspect, if there is any."""
        if failed.name == SAMPLING:
            return sampling.VARIANT
        if failed.name in (vocabulary.VARIANT, expert_cache.VARIANT):
            return failed.name
        facts = without_variants(self._memory_plan.facts, left_out)
        variants = dict.fromkeys(
            benchmark.kernel_of(facts, variant)
            for benchmark in benchmarks_of(self._memory_plan)
            for variant in benchmark.variants(facts)
        )
        n_suspects_removed = {}
        for variant in filter(facts.allows, variants):
            try:
                launched = failed.launched_with(without_variants(facts, [variant]))
            except Error:  # The user has forced this variant.
                continue
            if failed.launched not in launched:
                remaining = {each for launches in launched for each in launches}
                n_suspects_removed[variant] = len(set(failed.suspects) - remaining)
        # Without streaming, the CPU would do the operation. That is the last resort, as it hides any kernel's fault.
        if len(n_suspects_removed) > 1:
            n_suspects_removed.pop(streaming.VARIANT, None)
        return max(n_suspects_removed, key=n_suspects_removed.__getitem__, default=None)
