"""A long call of the tiled kernel, in several launches."""

import numpy as np
import pytest

import syclama
from bench.ops import reference
from tests.support.devices import fresh_device

Q = np.random.default_rng(0).standard_normal((40, 2, 32), np.float32)


@pytest.mark.parametrize("lanes", [8, 16])
def test_a_long_call_is_cut_into_launches_for_the_watchdog(lanes):
    rng, device = np.random.default_rng(0), fresh_device(flops_a_call=1, lanes=lanes)
    q, k, v = 3 * Q[:33], *rng.standard_normal((2, 2100, 2, 32), np.float32).astype(np.float16)
    bias = np.zeros((1, 33, 2100))
    bias[:, 0], bias[:, 1, :1500], bias[:, 2, 100:] = -np.inf, -np.inf, -np.inf
    cache, options = syclama.KVCache(2, 32, 2100, device=device), {"bias": bias, "sinks": np.array([5.0, 9])}
    cache.append(k, v)
    assert "in 4 launches" in syclama.plan_attention(q, cache, **options).detail
    for found, expected in zip(
        syclama.attention(q, cache, **options, return_lse=True), reference.attention(q, k, v, **options), strict=True
    ):
        assert found == pytest.approx(expected, abs=5e-3)
