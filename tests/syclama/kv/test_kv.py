"""Tests the memory that `KVCache` and `attention` use, and what they refuse. bench/ops checks their numbers."""

import gc

import numpy as np
import pytest

import syclama
from bench.ops import reference
from bench.ops.guards import GuardedDevice
from graphs.tuning import blocks
from sycl_backend import default_backend, open_device
from tests.support.models import worst_nmse

Q = np.ones((3, 4, 64), np.float32)
KV = np.ones((20, 2, 64), np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def cache():
    cache = syclama.KVCache(2, 64, 32, "q8_0", "q8_0")
    cache.append(KV, KV)
    return cache


@pytest.mark.parametrize("budget", [8, 64])
def test_chunked_over_32k_keys_is_right_inside_its_budget(budget):
    # oneDNN's scratchpad lies in the workspace, and the guards would show it running over.
    device = default_backend().create_device(open_device().handle, open_device().facts, GuardedDevice)
    q = 3 * normal(0, 128, 8, 128)
    k = normal(1, 1 << 15, 2, 128)
    v = normal(2, 1 << 15, 2, 128)
    cache = syclama.KVCache(2, 128, len(k), "q8_0", "q8_0", device=device)
    cache.append(k, v)
    syclama.attention(q, cache, path="tiled")
    before = device.allocated_bytes
    out = syclama.attention(q, cache, path="chunked", workspace_mib=budget)
    plan = syclama.plan_attention(q, cache, path="chunked", workspace_mib=budget)

    assert device.allocated_bytes - before == plan.workspace_bytes + 2 * device.guard_bytes
    assert plan.workspace_bytes <= budget << 20
    device.check_guards()
    expected, _ = reference.attention(q, *(blocks.dequantize(blocks.quantize(x, "q8_0"), "q8_0") for x in (k, v)))
    assert worst_nmse(out, expected) <= (5e-4 if "f16 staging" in plan.detail else 1e-5)


def test_a_windowed_cache_at_position_100_000_is_as_small_as_at_10_000_and_right():
    device = open_device()
    window = 1024
    step = 500
    cache = syclama.KVCache(1, 64, window + step, window=window)
    used = {}
    q = 3 * normal(0, 2, 2, 64)
    k = normal(1, 100_000, 1, 64).astype(np.float16)
    v = normal(2, 100_000, 1, 64).astype(np.float16)
    bias = normal(3, 1, 2, len(k))
    for end in range(step, len(k) + 1, step):
        cache.append(k[end - step : end], v[end - step : end])
        if end in (10_000, 100_000):
            expected, _ = reference.attention(q, k[:end], v[:end], window=window, bias=bias)
            assert worst_nmse(syclama.attention(q, cache, bias=bias), expected) <= 1e-5
            gc.collect()
            used[end] = device.allocated_bytes
    assert used[100_000] <= used[10_000]


def test_the_caller_may_overwrite_what_it_passed():
    q = normal(0, 40, 2, 64)
    k = normal(1, 500, 1, 64)
    v = normal(2, 500, 1, 64)
    cache = syclama.KVCache(1, 64, 500)
    expected, _ = reference.attention(q, k.astype(np.float16), v.astype(np.float16))
    cache.append(k, v)
    k[:] = v[:] = np.nan
    assert worst_nmse(syclama.attention(q, cache), expected) <= 1e-5


def test_sinks_in_either_shape(cache):
    sinks = np.arange(4.0) + 10
    flat, nested = (syclama.attention(Q, cache, sinks=s) for s in (sinks, sinks.reshape(1, 4, 1, 1)))
    assert np.array_equal(flat, nested)
    stored = blocks.dequantize(blocks.quantize(KV, "q8_0"), "q8_0")
    assert worst_nmse(flat, reference.attention(Q, stored, stored, sinks=sinks)[0]) <= 1e-5


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda cache: cache.append(KV, KV), r"cache is full: it holds 32 tokens, and 20 \+ 20"),
        (lambda cache: cache.append(KV[:1], KV[:1], seq="other"), "cache is full"),
        (lambda cache: cache.append(KV[:2], KV[:3]), "k has 2 tokens and v has 3"),
        (lambda cache: cache.append(KV[:, :1], KV), r"k has shape \(20, 1, 64\).*\(tokens, 2, 64\)"),
        (lambda cache: cache.append(KV, KV.astype(np.float64)), "v has type float64"),
        (lambda cache: cache.append(KV[:3], KV[:3], {0: 1, 1: 1}), "seq lists 2 rows.*have 3"),
        (lambda cache: cache.truncate(21), "cannot keep 21 positions of a sequence that has 20"),
        (lambda cache: cache.fork(0, 0), "sequence 0, which exists"),
        (lambda cache: cache.free("x"), "no sequence 'x'"),
        (lambda cache: syclama.attention(Q[:, :3], cache), r"\(3, 3, 64\).*multiple of the cache's 2 heads"),
        (lambda cache: syclama.attention(Q[..., :32], cache), r"\(3, 4, 32\).*64"),
        (lambda cache: syclama.attention(np.ones((21, 2, 64), "f"), cache), "21 queries.*20 keys"),
        (lambda cache: syclama.attention(Q, cache, bias=np.ones((1, 3, 19))), "covers 19 key positions.*has 20"),
        (lambda cache: syclama.attention(Q, cache, bias=np.ones((2, 3, 20))), r"bias has shape \(2, 3, 20\)"),
        (lambda cache: syclama.attention(Q, cache, sinks=[1, 2]), r"sinks has shape \(2,\), and 4 heads"),
        (lambda cache: syclama.attention(Q, cache, sinks=[1, 2, 3, np.inf]), "sinks holds infinity"),
        (lambda cache: syclama.attention(Q, cache, alibi=[1, 2, 3, -1e300]), "alibi holds infinity"),
        (lambda cache: syclama.attention(Q, cache, bias=np.full((1, 3, 20), np.inf)), "bias holds .* plus infinity"),
        (lambda cache: syclama.attention(Q * 1e30, cache, scale=1e20), "a score has overflowed"),
        (lambda cache: syclama.attention(Q, cache, scale=np.nan), "scale must be a finite number"),
        (lambda cache: syclama.attention(Q, cache, path="flash"), "'flash' is not an attention path"),
        (lambda cache: syclama.attention(Q, cache, path="fused", workspace_mib=0), "fused cannot run"),
        (lambda _: syclama.KVCache(2, 80, 64, "Q8_0"), "q8_0 cache needs a head size divisible by 32.*80"),
        (lambda _: syclama.KVCache(2, 64, 64, "q4_k"), "'q4_k' is not a cache type"),
        (lambda _: syclama.KVCache(2, 64, 64, page_size=48), "page_size must be one of.*48"),
        (lambda _: syclama.KVCache(8, 128, 1 << 30), "not enough memory"),
    ],
)
def test_a_refusal_names_the_values_and_leaves_the_cache_intact(cache, call, fault):
    with pytest.raises(syclama.Error, match=fault):
        call(cache)
    assert cache.length() == 20 and cache.length("other") == 0
    assert syclama.attention(Q, cache) == pytest.approx(Q, rel=1e-3)


@pytest.mark.parametrize("side", ["k", "v"])
@pytest.mark.parametrize(("name", "kv_exact"), [("f16", 0), ("q8_0", 16)])
def test_a_value_past_fp16_is_refused_where_it_would_be_stored_as_one(name, kv_exact, side):
    cache = syclama.KVCache(2, 64, 128, name, name, kv_exact=kv_exact)
    given = {"k": KV.copy(), "v": KV.copy()}
    given[side][7, 1, 9] = -65520
    with pytest.raises(syclama.Error, match=f"^{side} holds a value past 65504.*bf16"):
        cache.append(**given)
    assert cache.length() == 0
    given[side][7, 1, 9] = -65504
    cache.append(**given)
    assert worst_nmse(syclama.attention(Q, cache), reference.attention(Q, **given)[0]) <= 1e-5


@pytest.mark.parametrize("side", ["k", "v"])
@pytest.mark.parametrize(("path", "n_queries"), [("split", 1), ("tiled", 40), ("chunked", 40)])
@pytest.mark.parametrize("name", ["q8_0", "q4_1", "kv4"])
def test_a_row_that_overflows_a_quantized_cache_never_gives_a_result(name, path, n_queries, side):
    given = {"k": normal(1, 200, 2, 64), "v": normal(2, 200, 2, 64)}
    given[side][70] *= 1e9
    cache = syclama.KVCache(2, 64, 256, name, name, rotate=True)
    cache.append(**given)
    with pytest.raises(syclama.Error, match="too large for the cache's type"):
        syclama.attention(normal(0, n_queries, 4, 64), cache, path=path)
