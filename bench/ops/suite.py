"""All cases, and running one."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from bench.ops import activations, attention_grid, experts, recurrent, weights
from bench.ops.case import Case, Mismatch
from bench.ops.guards import GuardedDevice
from sycl_backend import Error


@dataclass(frozen=True)
class Result:
    case: Case
    supported: bool
    passed: bool  # never true of an unsupported case
    message: str
    figures: dict[str, float] = field(default_factory=dict)


def test_cases() -> list[Case]:
    groups = weights, experts, activations, recurrent, attention_grid
    return list(dict.fromkeys(case for group in groups for case in group.cases()))


def perf_cases() -> list[Case]:
    return [case for group in (weights, experts, recurrent, attention_grid) for case in group.perf_cases()]


def chosen(cases: list[Case], ops: Collection[str], pattern: re.Pattern[str]) -> list[Case]:
    return [case for case in cases if (not ops or case.OP in ops) and pattern.search(case.params)]


def check(case: Case, device: GuardedDevice) -> Result:
    if reason := case.why_unsupported(device):
        return Result(case, False, False, reason)
    try:
        try:
            return Result(case, True, True, case.check(device))
        finally:
            device.check_guards()
    except (Mismatch, Error) as failure:
        return Result(case, True, False, str(failure))
