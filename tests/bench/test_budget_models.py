"""Tests of how the budget times launches and adds up whole models. They compile nothing."""

from collections import Counter

import numpy as np
import pytest

from bench.budget import model, totals
from bench.budget.cards import LAUNCH_SECONDS, LIMITS
from bench.budget.keys import visible_keys
from bench.budget.routing import Routing
from bench.budget.rows import Trips
from bench.budget.timing import launch_time
from bench.budget.totals import Coster, Total, Totals
from bench.budget.work import AtMost, Batch, Call, Context, Work
from bench.ops.cli import main
from bench.speed import synthetic
from dequant import CACHE_FORMATS
from graphs.cache import CacheShape, HeadLayout
from sycl_backend import Error, HostStep, Kernel
from sycl_backend.command_graph import Launch
from sycl_backend.generations import CARDS
from syclama.options import LLMOptions
from tests.support.assembly import ADD, DPAS, sample

CONTEXT = Context(CARDS["b70"], LIMITS["b70"], Batch(1, 0, 1))
# A work-group is 8 sub-groups with 256 registers, so the card holds 128 of them at once.
KERNEL = Kernel("sample", "kernel void sample(int n) {}", group_size=128)
# Two instructions lie outside a loop of one dpas and four others.
ASSEMBLY = sample(([1], ADD), ([1, 2], DPAS, *[ADD] * 4), ([], ADD))
CYCLES = 2 * 1.5 + 100 * (16 + 4 * 1.5)
CYCLES_ALONE = 100 * 16 + 4 * 1.5 * (2 + 100 * 4)


def launch(n_groups):
    return Launch(KERNEL, n_groups, {"n": 0}, 1, False)


def time_of(n_groups, **work):
    return launch_time(Call(launch(n_groups), ASSEMBLY, CONTEXT), Work(**{"loops": [Trips(100)]} | work))


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr(totals, "find_ocloc", lambda chip: [])
    monkeypatch.setattr(totals, "compile_kernel", lambda *arguments: ASSEMBLY)


@pytest.mark.parametrize(
    ("n_groups", "cycles"),
    [(1, CYCLES_ALONE), (96, 3 * CYCLES), (128, 4 * CYCLES), (129, 4 * CYCLES + CYCLES_ALONE), (1280, 40 * CYCLES)],
)
def test_instructions_take_whole_waves(n_groups, cycles):
    assert time_of(n_groups).instructions == pytest.approx(cycles / 2.8e9)
    assert time_of(n_groups, loops=AtMost(100)).instructions == pytest.approx(cycles / 2.8e9)


def test_memory_needs_enough_sub_groups_in_flight():
    assert time_of(16, nbytes=590e6).memory == pytest.approx(1e-3 * 1280 / 128)
    assert time_of(1280, nbytes=590e6).memory == pytest.approx(1e-3 * 1280 / 1024)


def test_what_l2_holds_is_free():
    assert time_of(128, activations=12 << 20).memory == 0
    assert time_of(128, activations=13 << 20).memory == time_of(128, nbytes=13 << 20).memory
    call = Call(launch(1), ASSEMBLY, CONTEXT)
    assert (call.reread(12 << 20, 3), call.reread(13 << 20, 3)) == (0, 26 << 20)


def test_a_step_without_a_fitting_cost_is_an_error(monkeypatch):
    coster = Coster("b70")
    with pytest.raises(Error, match="kernel sample has no cost"):
        coster.totals([launch(1)], CONTEXT)
    with pytest.raises(Error, match="step 'send' has no cost"):
        coster.totals([HostStep("send", print, {})], CONTEXT)
    for loops in ([], AtMost()):
        monkeypatch.setitem(totals.KERNELS, "sample", lambda call, loops=loops: Work(loops))
        with pytest.raises(Error, match="declared for sample does not fit"):
            coster.totals([launch(1)], CONTEXT)
    monkeypatch.setitem(totals.KERNELS, "sample", lambda call: Work([Trips(100)]))
    assert coster.totals([launch(1)] * 2, CONTEXT).seconds == pytest.approx(2 * (CYCLES_ALONE / 2.8e9 + LAUNCH_SECONDS))


def test_expected_tiles_agree_with_random_routing():
    choices = np.random.default_rng(0).random((200, 100, 32)).argsort(axis=-1)[..., :4]
    counts = np.array([np.bincount(batch.ravel(), minlength=32) for batch in choices])
    assert Routing(100, 32, 4).n_tiles(8) == pytest.approx(np.ceil(counts / 8).sum(axis=1).mean(), rel=0.01)
    assert Routing(1, 32, 4).n_experts_in_use == pytest.approx(4)


def test_exact_ends_and_quantized_keys_together_are_all_keys():
    q8_0 = CACHE_FORMATS["q8_0"]
    cache = CacheShape(2, HeadLayout(128, 128, q8_0, q8_0), exact=128)
    exact, others = (visible_keys(cache, Batch(100, 1000, 0), is_exact, 1) for is_exact in (True, False))
    assert exact.mean + others.mean == 1050.5
    assert 128 <= exact.mean <= exact.most < 192


def budget_of(name, **keywords):
    return model.ModelBudget("b70", synthetic.describe(name), LLMOptions.from_keywords(keywords), tunes=False)


def test_costing_each_kind_of_layer_once_misses_no_launch(monkeypatch):
    def count_launches(self, steps, context):
        names = Counter(f"{hash(step.kernel)} {step.tasks}" for step in steps)
        return Totals({name: Total(count) for name, count in names.items()})

    monkeypatch.setattr(Coster, "totals", count_launches)
    arguments = {"name": "synthetic:qwen3.5-35b-a3b:q4_k_m:16", "n_ctx": 1024, "n_ubatch": 512}
    sampled = budget_of(**arguments).prefill(700).totals
    monkeypatch.setattr(model, "_layer_counts", lambda network: dict.fromkeys(network.layers, 1))
    assert sampled == budget_of(**arguments).prefill(700).totals


@pytest.mark.parametrize("link", [1e9, 1e15])
def test_a_streamed_prompt_overlaps_the_link_with_the_kernels(monkeypatch, link):
    monkeypatch.setattr(Coster, "totals", lambda self, steps, context: Totals(kernels=Total(0, 1e-3 * len(steps))))
    options = LLMOptions.from_keywords({"n_ctx": 8192, "n_ubatch": 8192, "moe_cache_mib": 0})
    file = synthetic.describe("synthetic:qwen3-30b-a3b:q4_k_m")
    budget = model.ModelBudget("b580", file, options, tunes=False, fits=True, link_bytes_per_second=link)
    totals = budget.prefill(8192).totals
    on_link = budget.memory_plan.graph_builder.streaming.link_bytes / link
    on_card = totals["kernels"].seconds
    assert max(on_link, on_card) < totals.seconds
    # A slow link hides some of the kernels, and a fast one is hidden by them.
    assert totals.seconds < (on_link + 0.9 * on_card if link == 1e9 else 1.001 * on_card)
    with pytest.raises(Error, match="the CPU multiplies the weights in host memory"):
        budget.step(100)


def test_the_fastest_candidate_is_taken(monkeypatch):
    def favour_onednn(self, steps, context):
        n_own = sum(isinstance(step, Launch) and step.kernel.name.startswith("matmul") for step in steps)
        return Totals(all=Total(n_own))

    monkeypatch.setattr(Coster, "totals", favour_onednn)
    options = LLMOptions.from_keywords({"n_ctx": 512})
    choices = model.ModelBudget("b70", synthetic.describe("synthetic:smollm2-135m:2"), options).prefill(512).choices
    matmuls = [variant for key, variant in choices.items() if key.operation == "prefill matmul"]
    assert matmuls and all(variant.startswith("oneDNN") for variant in matmuls)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m synthetic:none", "is not synthetic:NAME"),
        ("-m synthetic:smollm2-135m -ctk q9", "q9"),
        ("-m synthetic:smollm2-135m:1 -ub 64 -n 65", "raise -ub"),
        ("-m synthetic:smollm2-135m:1 -p nothing", "neither 'prefill' nor 'step'"),
        ("--targets -p nothing", "no target matches"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert main(["budget", "--for", "b70", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
