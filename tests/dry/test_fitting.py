"""A dry run of a model that is too large for its card, with no flag that places it."""

import json

import pytest

from tests.support import fitted_run
from tests.support.cards import dry_call, dry_python
from tests.support.full_shapes import write_sparse


def test_a_fitted_model_allocates_what_was_planned(tmp_path, pytestconfig):
    if not pytestconfig.getoption("exhaustive"):
        pytest.skip("it needs --exhaustive; the kernels of a real model's shapes take long to compile")
    path = write_sparse("qwen3-30b-a3b:q4_k_m", tmp_path / "model.gguf")
    flags = "-m", path, "-c", 32768, "-ctk", "q8_0", "-ctv", "q8_0", "--load-mode", "mmap", "--json"
    plan = json.loads(dry_python("b580", "-m", "syclama", "plan", *flags).stdout)
    options = {"n_ctx": 32768, "type_k": "q8_0", "type_v": "q8_0", "load_mode": "mmap"}
    (after_loading, after_running), _ = dry_call("b580", fitted_run.allocations, path, options)
    assert "-ncmoe" in plan["flags"]
    assert after_loading == after_running == plan["total_bytes"] > 0.9 * plan["free_bytes"]
