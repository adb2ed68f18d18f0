"""A dry run of a model that is too large for its card, with no flag that places it."""

import json

import pytest

from tests.support import fitted_run
from tests.support.cards import dry_call
from tests.support.full_shapes import write_sparse


@pytest.mark.exhaustive  # The kernels of a real model's shapes take long to compile.
def test_a_fitted_model_allocates_what_was_planned(cli, tmp_path):
    path = write_sparse("qwen3-30b-a3b:q4_k_m", tmp_path / "model.gguf")
    flags = "-m", path, "-c", 32768, "-ctk", "q8_0", "-ctv", "q8_0", "--load-mode", "mmap", "--for", "b580", "--json"
    plan = json.loads(cli("plan", *flags).out)
    options = {"n_ctx": 32768, "type_k": "q8_0", "type_v": "q8_0", "load_mode": "mmap"}
    usable_bytes = plan["free_bytes"] - plan["margin_bytes"]
    (after_loading, after_running), _ = dry_call("b580", fitted_run.allocations, path, usable_bytes, options)
    assert "-ncmoe" in plan["flags"]
    assert after_loading == after_running == plan["total_bytes"] > 0.9 * usable_bytes
