"""Tests the GPU kernels of the `sparse` path on the CPU device, and how their launches are planned for a card."""

from dataclasses import replace

import numpy as np
import pytest

import syclama
from bench.ops import sparse_attention, suite
from bench.ops.sparse_attention import SparseAttention
from dequant import CACHE_FORMATS
from graphs.attention import AttentionSpec, Policy, sparse_gpu
from graphs.cache import CacheShape, HeadLayout
from graphs.tuning import Tuner, attention_benchmarks
from sycl_backend import Backend
from sycl_backend.generations import CARDS
from tests.support.building import QuickCompiler
from tests.support.devices import INTEGRATED, fresh_device, guarded_device

Q8_0 = CACHE_FORMATS["q8_0"]
SMALL_HEADS = HeadLayout(64, 64, Q8_0, Q8_0)
BASE = SparseAttention(64, 64, 2, 4, 701, 3, "q8_0", "q8_0", path="sparse")
KV4 = replace(BASE, type_K="kv4", type_V="kv4")
FEATURES = {"bias": "holes", "alibi": True, "softcap": 5, "sinks": True}
# With no workspace there is one split, whose work-groups loop over their slots.
EDGES = [
    replace(BASE, nb=1, blocks=129, budget=0),
    replace(BASE, blocks=129, window=90, exact=32, seqs=2),
    replace(BASE, blocks=50, block_size=3, page=16, exact=64),
    replace(BASE, kv=3),
]
SAMPLES = {
    "gpu-16": [*EDGES, replace(KV4, blocks=129, budget=0), replace(BASE, type_V="q4_0", nh=1, nr=12, **FEATURES)],
    "gpu-8": [*EDGES, replace(KV4, blocks=100, block_size=3)],
    "gpu-no-xmx": [*EDGES, replace(BASE, nr=12)],
    "gpu-plain": EDGES,
}


def qwen4_spec(n_rows, n_blocks=513):
    shape = CacheShape(2, HeadLayout(256, 256, Q8_0, Q8_0))
    return AttentionSpec(shape, 24, n_rows, 1 << 20, n_rows, n_blocks=n_blocks, block_size=4)


@pytest.mark.parametrize("variant", SAMPLES)
def test_the_kernels_equal_float64(variant, pytestconfig):
    cases = SAMPLES[variant] + (sparse_attention.cases() if pytestconfig.getoption("exhaustive") else [])
    results = [suite.check(case, guarded_device(variant)) for case in cases]
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []


@pytest.mark.parametrize("changes", [{}, {"xmx": False}, {"only": ""}], ids=["xmx", "no-xmx", "plain"])
def test_launches_add_up_to_the_right_result(changes):
    """The work-groups do not divide evenly among the launches."""
    device = fresh_device(max_flops_per_launch=1, compute_units=3, **changes)
    replace(BASE, nh=1, nb=7, blocks=17, exact=32, budget=0).check(device)
    spec = AttentionSpec(CacheShape(1, SMALL_HEADS), 4, 7, 701, 7, n_blocks=17, block_size=4)
    assert "launches for the watchdog" in sparse_gpu.choose_kernel(spec, device.facts, n_splits=1).detail


@pytest.mark.parametrize("xmx", [True, False])
@pytest.mark.parametrize("name", ["f16", "q8_0"])
def test_keys_that_were_not_chosen_may_hold_nan(name, xmx):
    """The pages lie in several allocations, too."""
    device = fresh_device(xmx=xmx, max_allocation_bytes=1 << 20)
    rng = np.random.default_rng(0)
    cache = syclama.KVCache(2, 64, 4800, name, name, rotate=False, device=device)
    for n_tokens in (1600, 1600, 1599):
        cache.append(*rng.standard_normal((2, n_tokens, 2, 64), np.float32))
    q = rng.standard_normal((1, 8, 64), np.float32)
    blocks = np.array([[-1, 1199, 700, -1, 2]])
    expected = syclama.attention(q, cache, blocks=blocks, block_size=4)

    pool = cache.storage.pool
    pages = cache.storage.table[0].pages
    tokens = pool.read_tokens(device, pages)
    positions = np.arange(len(tokens))
    tokens[~np.isin(positions // 4, blocks) | (positions >= 4799)] = 0xFF
    pool.write_tokens(device, pages, tokens)
    assert np.array_equal(syclama.attention(q, cache, blocks=blocks, block_size=4), expected)


@pytest.mark.parametrize("facts", [CARDS["a770"], CARDS["b70"], INTEGRATED], ids=lambda facts: facts.hardware.name)
@pytest.mark.parametrize(("n_rows", "n_blocks"), [(4096, 513), (8, 1 << 18)])
def test_every_launch_stays_under_the_watchdog(facts, n_rows, n_blocks):
    spec = qwen4_spec(n_rows, n_blocks=n_blocks)
    choice = sparse_gpu.choose_kernel(spec, facts, sparse_gpu.count_splits(spec, facts))
    flops = 2 * n_rows * spec.n_heads * n_blocks * 4 * 512
    assert 8 * flops / len(choice.launches) <= facts.hardware.max_flops_per_launch


def test_decode_is_split_and_prefill_is_not():
    assert sparse_gpu.count_splits(qwen4_spec(1), CARDS["b70"]) >= 32
    assert sparse_gpu.count_splits(qwen4_spec(512), CARDS["b70"]) == 1


def test_the_tuner_checks_and_times_both_kernels(kernel_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    device = fresh_device(Backend(QuickCompiler(kernel_folder), tmp_path))
    spec = replace(qwen4_spec(1), cache=CacheShape(2, SMALL_HEADS), n_heads=8)
    results = Tuner(device).tune(attention_benchmarks(spec, device.facts, Policy()))
    assert not results.faults
    assert len(results.ranking(sparse_gpu.tuning_key(spec))) == 2
