"""The lists of all cases, and the function that checks one."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from bench.ops import (
    activations,
    attention_grid,
    block_drafts,
    block_keys,
    experts,
    ngram,
    patches,
    pooling,
    recurrent,
    sampling,
    selection,
    sparse_attention,
    store,
    streaming,
    streams,
    vocabulary,
    weights,
)
from bench.ops.case import Case, Mismatch
from bench.ops.guards import GuardedDevice
from sycl_backend import Error


@dataclass(frozen=True)
class Result:
    """The outcome of checking or timing one case."""

    case: Case
    supported: bool
    passed: bool
    """This is never true for an unsupported case."""
    message: str
    """A note if the case passed, and otherwise the reason why it failed or is unsupported."""
    figures: dict[str, float] = field(default_factory=dict)
    """The perf mode's measurements, by the names of their output fields."""


def test_cases() -> list[Case]:
    """Return the cases of the test mode, without duplicates."""
    modules = [weights, experts, activations, store, recurrent, sampling, vocabulary, streaming, attention_grid]
    modules += [block_drafts, patches, pooling, streams, selection, sparse_attention]
    modules += [ngram]
    modules += [block_keys]
    return list(dict.fromkeys(case for module in modules for case in module.cases()))


def perf_cases() -> list[Case]:
    modules = weights, experts, recurrent, attention_grid, selection
    return [case for module in modules for case in module.perf_cases()]


def select(cases: list[Case], ops: Collection[str], pattern: re.Pattern[str]) -> list[Case]:
    """Return the cases of `ops` whose parameters match `pattern`. Empty `ops` means all operations."""
    return [case for case in cases if (not ops or case.OP in ops) and pattern.search(case.params)]


def check(case: Case, device: GuardedDevice) -> Result:
    """Run one case. A wrong result, an out-of-bounds write or an error makes it fail."""
    if reason := case.why_unsupported(device):
        return Result(case, supported=False, passed=False, message=reason)
    try:
        try:
            note = case.check(device)
        finally:
            device.check_guards()
    except (Mismatch, Error) as failure:
        return Result(case, supported=True, passed=False, message=str(failure))
    return Result(case, supported=True, passed=True, message=note)
