"""A span of positions may attend both ways within a causal sequence, as an image does in Gemma."""

import numpy as np
import pytest

import syclama
from bench.ops import attention_grid, suite
from bench.ops.attention import Int8Attention
from tests.support.devices import MATMUL_VARIANTS, guarded_device

BEST = MATMUL_VARIANTS[0]


@pytest.mark.parametrize("variant", MATMUL_VARIANTS)
@pytest.mark.exhaustive(unless={"variant": [BEST, "gpu-16"]})  # All variants share the mask's code.
def test_the_cases_of_the_operation_suite(variant, pytestconfig):
    device = guarded_device(variant)
    cases = [case for case in attention_grid.two_way_cases() if not case.why_unsupported(device)]
    if not pytestconfig.getoption("exhaustive"):
        cases = [case for case in cases if (case.hsk, case.type_K) == (64, "q8_0")]
        if variant != BEST:
            cases = [case for case in cases if case.path in ("tiled", "split") and not isinstance(case, Int8Attention)]
    results = [suite.check(case, device) for case in cases]
    assert results
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []


@pytest.fixture
def cache():
    cache = syclama.KVCache(2, 64, 64, "q8_0", "q8_0", device=guarded_device(BEST), kv_exact=0)
    cache.append(*np.random.default_rng(0).standard_normal((2, 40, 2, 64), np.float32))
    return cache


def test_only_the_spans_own_rows_change_and_only_in_its_call(cache):
    q = np.random.default_rng(1).standard_normal((40, 6, 64), np.float32)
    causal = syclama.attention(q, cache)
    differs = ~np.isclose(syclama.attention(q, cache, two_way=range(10, 20)), causal, atol=1e-3).all(axis=(1, 2))
    assert np.flatnonzero(differs).tolist() == list(range(10, 19))
    np.testing.assert_array_equal(syclama.attention(q, cache), causal)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"two_way": range(30, 41)}, "within the 40 positions"),
        ({"two_way": (3, 9)}, "must be a range"),
        ({"two_way": range(3, 9), "seq": {0: 40}}, "must map their names"),
        ({"two_way": {1: range(3, 9)}, "seq": {0: 40}}, "has no queries"),
    ],
)
def test_a_wrong_span_is_refused(cache, options, message):
    with pytest.raises(syclama.Error, match=message):
        syclama.attention(np.zeros((40, 6, 64), np.float32), cache, **options)
