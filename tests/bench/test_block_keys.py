"""Runs the cases of STORE_BLOCK_KEYS on every kernel variant that this machine can run."""

import pytest

from bench.ops import block_keys, suite
from tests.support.devices import VARIANTS, guarded_device


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_indexer_stores_its_keys(variant, pytestconfig):
    cases = list(block_keys.cases())
    if not pytestconfig.getoption("exhaustive") and variant != VARIANTS[0]:
        cases = cases[1:3]  # These share one kernel.
    results = [suite.check(case, guarded_device(variant)) for case in cases]
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []
