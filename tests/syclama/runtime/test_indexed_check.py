"""The first-run check of a model with an indexer. The CPU device stands in for a card, and faults are planted."""

import pytest

import gguf_io
from graphs.tuning import SelectionBenchmark
from sycl_backend.generations import CARDS
from syclama.files import open_model_file
from syclama.models import declare_network
from syclama.runtime.first_run.batches import covering_batches, graphs_of, long_context
from syclama.runtime.first_run.layers import one_layer_of_each_kind
from syclama.runtime.first_run.pair import watched_plan
from syclama.runtime.first_run.trial import Failed, Passed
from syclama.runtime.fit import benchmarks_of
from tests.support.families import save_family
from tests.support.planting import kernels_of, planted_fault
from tests.syclama.runtime.test_first_run_check import HYBRID, Q8_0, loaded_plan, new_card, plan_for, trial_of

INDEXER_KERNELS = ["store_block_keys", "index_queries", "index_scan_gpu", "top_blocks_gpu"]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexed")
    save_family(folder, "qwen4moe", **HYBRID | {"indexer_n_heads": 4, "indexer_head_dim": 32})
    gguf_io.convert(folder, folder / "model.gguf", "q8_0")
    return folder / "model.gguf"


def test_the_check_and_the_tuner_reach_dense_and_sparse_attention(narrow):
    network = declare_network(open_model_file(narrow), CARDS["b70"])
    plan = plan_for(network, n_ctx=1024, n_ubatch=64, **Q8_0, n_parallel=2)
    assert long_context(network, plan.settings) > 2 * 32
    few_layers = watched_plan(one_layer_of_each_kind(plan), plan.facts, plan.settings)
    graphs = [graph for batch in covering_batches(few_layers) for graph in graphs_of(few_layers, batch)]
    reached = {kernel for graph in graphs for kernel in graph.kernels}
    assert {kernel.name for kernel in reached} >= set(INDEXER_KERNELS)
    others = {"dequantize_rows", "column_maxima", "top_k", "take_tokens"}
    assert [kernel.name for kernel in kernels_of(plan) if kernel not in reached and kernel.name not in others] == []

    benchmarks = benchmarks_of(plan)
    assert any(isinstance(each, SelectionBenchmark) for each in benchmarks)
    assert {bool(each.spec.n_blocks) for each in benchmarks if hasattr(each, "spec")} == {False, True}


@pytest.mark.exhaustive
def test_a_fault_in_the_indexer_or_in_sparse_attention_is_caught(narrow):
    card = new_card()
    plan = loaded_plan(card, narrow, n_ctx=512, n_ubatch=64, kv_exact=4, **Q8_0, n_parallel=2, spec_type="ngram")
    passed = trial_of(card, plan)
    assert isinstance(passed, Passed), passed[:5]
    kernels = kernels_of(plan)
    faults = [{kernel for kernel in kernels if kernel.name == name} for name in INDEXER_KERNELS]
    faults.append({kernel for kernel in kernels if "#define SPARSE 1" in kernel.text})
    for faulty, operation in zip(faults, [*["choose_blocks"] * len(INDEXER_KERNELS), "attention"], strict=True):
        assert faulty and faulty <= passed.launched
        with planted_fault(faulty.__contains__):
            outcome = trial_of(card, plan)
        assert isinstance(outcome, Failed)
        assert outcome.name == operation
        assert not faulty.isdisjoint(outcome.launched)
