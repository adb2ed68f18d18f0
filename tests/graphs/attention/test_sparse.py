"""Tests the `sparse` path: its CPU kernel against float64, and when the planner takes it."""

from dataclasses import replace

import pytest

from bench.ops import sparse_attention, suite
from dequant import CACHE_FORMATS
from graphs.attention import AttentionSpec, Policy, max_workspace_bytes, plan
from graphs.cache import CacheShape, HeadLayout
from sycl_backend import Error
from tests.support.devices import BATTLEMAGE, CPU, VARIANTS, guarded_device

Q8_0 = CACHE_FORMATS["q8_0"]
SHAPE = CacheShape(2, HeadLayout(256, 256, Q8_0, Q8_0))
SPEC = AttentionSpec(SHAPE, 16, 512, 32768, 512, n_blocks=513, block_size=4)
DENSE_PATHS = ["fused", "chunked", "tiled", "split"]


@pytest.mark.parametrize("variant", [each for each in VARIANTS if not each.startswith("gpu")])
def test_the_cpu_kernel_equals_float64(variant, pytestconfig):
    cases = sparse_attention.cases()
    if not pytestconfig.getoption("exhaustive"):
        # Building kernels takes most of the time, so the other variants take one type each.
        names = ["q8_0", "kv4"] if variant == VARIANTS[0] else [("f16", "q4_1", "q8_0")[VARIANTS.index(variant) % 3]]
        cases = [case for case in cases if case.type_K == case.type_V and case.type_K in names]
        cases = [case for case in cases if case.hsk == 64 and case.nr == 4]
        if variant != VARIANTS[0]:
            cases = [case for case in cases if not case.exact and case.nb == 37 and not case.huge]
    results = [suite.check(case, guarded_device(variant)) for case in cases]
    assert results
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []


@pytest.mark.parametrize("facts", [CPU, BATTLEMAGE], ids=["cpu", "gpu"])
@pytest.mark.parametrize("mode", ["auto", "onednn", "sparse"])
@pytest.mark.parametrize("n_queries", [1, 8, 512])
def test_chosen_blocks_take_the_sparse_path(facts, mode, n_queries):
    chosen = plan(replace(SPEC, n_queries=n_queries, n_rows=n_queries), facts, Policy(mode))
    assert chosen.path == "sparse"
    assert "513 blocks of 4" in chosen.reasons[0]
    assert chosen.reasons[1:] == tuple(f"{path}: it reads all keys" for path in DENSE_PATHS)


def test_a_plan_says_when_every_block_would_be_chosen():
    indexed = plan(replace(SPEC, n_keys=2048, n_blocks=0), CPU, Policy())
    assert indexed.path == "tiled"
    assert "not sparse: each query would choose all of its keys" in str(indexed)
    assert "sparse" not in str(plan(replace(SPEC, n_blocks=0, block_size=0), CPU, Policy()))


@pytest.mark.parametrize("function", [plan, max_workspace_bytes])
def test_a_path_that_cannot_run_is_refused(function):
    for path in DENSE_PATHS:
        with pytest.raises(Error, match=f"path {path} cannot run: it reads all keys"):
            function(SPEC, CPU, Policy(path))
    with pytest.raises(Error, match="path sparse cannot run: it needs an indexer"):
        function(replace(SPEC, n_blocks=0, block_size=0), CPU, Policy("sparse"))


@pytest.mark.parametrize("facts", [CPU, BATTLEMAGE], ids=["cpu", "gpu"])
def test_the_workspace_that_is_set_aside_serves_every_smaller_batch(facts):
    smaller = [replace(SPEC, n_queries=n_rows, n_rows=n_rows) for n_rows in range(1, 513)]
    needed = max(plan(spec, facts, Policy()).workspace_bytes for spec in smaller)
    assert max_workspace_bytes(SPEC, facts, Policy()) == needed > 0
    assert plan(smaller[0], facts, Policy(budget=0)).workspace_bytes == 0
