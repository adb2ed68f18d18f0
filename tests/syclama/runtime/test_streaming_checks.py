"""The tuner and the first-run check cover streamed operations. The CPU device stands in for a card."""

import pytest

import gguf_io
from graphs.matmul.host_rows import interleave_kernel
from graphs.tuning import Tuner
from graphs.tuning.streaming import VARIANT
from sycl_backend import default_backend
from sycl_backend.copy_queue import CopyQueue
from sycl_backend.generations import CARDS
from syclama.model import open_model
from syclama.options import LLMOptions
from syclama.placement import Placement
from syclama.runtime.first_run.fallback import Search
from syclama.runtime.first_run.trial import Failed, Passed, run_trial
from syclama.runtime.fit import benchmarks_of
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from syclama.runtime.streaming.crossing import streaming_benchmarks
from tests.support.planting import planted_fault
from tests.syclama.runtime.test_first_run_check import SMALL, hybrid, new_card, plan_for  # noqa: F401


def card_with_other_lanes():
    return new_card("gpu-8" if default_backend().host_facts().hardware.lanes == 16 else "gpu-16")


def test_the_tuner_is_given_the_kernels_of_streamed_weights(family):
    file = gguf_io.read(family("qwen3moe")[0])

    def benchmarks(**placement):
        network = Placement(**placement).shard_for(file, CARDS["b580"])
        return set(benchmarks_of(MemoryPlan(network, CARDS["b580"], ContextSettings.parse(n_ctx=4096))))

    assert benchmarks() < benchmarks(cpu_moe_layers=99, gpu_layers=1)


def test_the_tuner_measures_the_link_and_the_cpu_once(family, tmp_path, monkeypatch):
    monkeypatch.setenv("SYCLAMA_TUNE", "on")
    card = card_with_other_lanes()
    monkeypatch.setattr(card, "_cache_folder", tmp_path)
    network = Placement(cpu_moe_layers=99).shard_for(gguf_io.read(family("qwen3moe")[0]), CARDS["b580"])
    benchmarks = streaming_benchmarks(network)
    rates = Tuner(card).tune(benchmarks).applied_to(card.facts).tuning.rates
    assert {key for key, rate in rates if rate > 0} == {benchmark.key for benchmark in benchmarks}
    assert Tuner(card).facts().tuning.rates == rates
    plan = MemoryPlan(network, CARDS["b580"].with_tuning(rates=rates), ContextSettings.parse(n_ctx=4096))
    assert plan.crossing().reason.count("measured") == 2

    with planted_fault(lambda kernel: kernel is interleave_kernel()):
        assert VARIANT in Tuner(card).retune(benchmarks[:1]).faults


def loaded_streaming_plan(card, path, **placement):
    options = LLMOptions.from_keywords({"device": card, "op_offload_min_batch": 32} | placement)
    model = open_model(path, Placement.from_options(options), options)
    model.devices.upload(model.network)
    return plan_for(model.network, **SMALL)


def test_the_first_run_check_notices_streamed_weights_that_do_not_arrive(hybrid, monkeypatch):  # noqa: F811
    card = new_card()
    plan = loaded_streaming_plan(card, hybrid, n_gpu_layers=1, cpu_moe=True)
    assert isinstance(run_trial(card, plan, plan.facts, seed=0), Passed)
    start = CopyQueue.start
    for lost in plan.network.streamed.matrices[0], plan.network.streamed.matrices[-1]:

        def without_one(queue, copies, lost=lost):
            arriving = [
                copy._replace(nbytes=4) if copy.source.buffer in lost.on_host.buffers else copy for copy in copies
            ]
            return start(queue, arriving)

        monkeypatch.setattr(CopyQueue, "start", without_one)
        assert isinstance(run_trial(card, plan, plan.facts, seed=0), Failed), lost.name


@pytest.mark.exhaustive
def test_streaming_is_given_up_if_no_other_kernel_helps(hybrid, monkeypatch):  # noqa: F811
    card = new_card()
    plan = loaded_streaming_plan(card, hybrid, cpu_moe=True)
    # Streaming that was not forced may give way.
    plan.network.streamed = plan.network.streamed._replace(forced_min_batch=None)
    monkeypatch.setattr("syclama.runtime.streaming.crossing.ASSUMED_HOST_OPS_PER_SECOND", 1e9)
    start = CopyQueue.start
    monkeypatch.setattr(CopyQueue, "start", lambda queue, copies: start(queue, [copies[0]._replace(nbytes=4)]))
    assert list(Search(card, plan).run().faults) == [VARIANT]
