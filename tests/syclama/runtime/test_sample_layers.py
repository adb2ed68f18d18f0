"""A plan measures graphs of a few layers. It must find just what the graphs of all layers need."""

from copy import copy
from dataclasses import replace

import pytest

from bench.speed.synthetic import describe
from dequant import F16
from graphs.matmul.multiply import prefill_variants
from sycl_backend.generations import CARDS
from syclama.models import declare_network
from syclama.placement import Placement
from syclama.runtime import memory_plan
from syclama.runtime.batch import BatchShape
from syclama.runtime.forward import GraphSizes
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.sample_layers import sample_layers
from syclama.runtime.settings import ContextSettings
from syclama.weights.shard import Offload, Shard

SETTINGS = ContextSettings.parse(n_ctx=8192, n_ubatch=256, type_k="q8_0", type_v="q8_0")


def needs(plan):
    slots = {slot: buffer.nbytes for slot, buffer in plan.arena.slots.items()}
    return slots, set(plan.kernels), set(plan.matmuls), set(plan.fused_experts)


def assert_equals_all_layers(network, monkeypatch, settings=SETTINGS):
    run_layers = list(filter(network.weights.shard.runs_layer, network.layers))
    assert len(sample_layers(network)) < len(run_layers)
    quick = MemoryPlan(network, network.weights.facts, settings)
    monkeypatch.setattr(memory_plan, "GraphSizes", lambda *sizes, is_sample, **more: GraphSizes(*sizes, **more))
    assert needs(quick) == needs(MemoryPlan(copy(network), network.weights.facts, settings))


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("qwen3-30b-a3b:q4_k_m:12", "a770"),  # Its layers differ in formats,
        ("gpt-oss-20b:mxfp4:8", "b580"),  # in windows,
        ("qwen3.5-35b-a3b:q4_k_m:16", "b580"),  # in being recurrent,
        ("gemma-4-e4b:q4_k_m:30", "a770"),  # and in their RoPE and in whose cache they read.
    ],
)
def test_models_whose_layers_differ(name, card, monkeypatch):
    assert_equals_all_layers(declare_network(describe(name), CARDS[card]), monkeypatch)


def test_experts_that_are_taken_in_many_parts(monkeypatch):
    network = declare_network(describe("gpt-oss-20b:mxfp4:6"), CARDS["b580"])
    assert_equals_all_layers(network, monkeypatch, replace(SETTINGS, n_ubatch=1000))


def test_one_offloaded_layer_among_others(monkeypatch):
    file = describe("qwen3-30b-a3b:q4_0:10")
    tensors = frozenset(name for name in file.tensors if name.startswith("blk.6.") and "_exps" in name)
    network = declare_network(file, CARDS["b580"], Shard(offload=Offload(2, tensors)))
    assert sample_layers(network) == [2, 6, 9]
    assert_equals_all_layers(network, monkeypatch)


def test_a_rank_whose_columns_vary_by_layer(monkeypatch):
    network = declare_network(describe("qwen3-30b-a3b:q4_k_m:12"), CARDS["b580"], Shard("tensor", 1, 2))
    assert_equals_all_layers(network, monkeypatch)


def test_a_layer_that_differs_only_in_having_no_rope():
    network = declare_network(describe("llama-3.2-1b:q4_0:8"), CARDS["b580"])
    network.ropes[5] = None
    assert sample_layers(network) == [0, 5, 7]


def test_scratch_sizes_do_not_depend_on_the_length():
    network = declare_network(describe("gpt-oss-20b:mxfp4:2"), CARDS["b580"])
    short = MemoryPlan(network, CARDS["b580"], SETTINGS.with_n_ctx(256))
    long = SETTINGS.with_n_ctx(100_000)
    exact = MemoryPlan(network, CARDS["b580"], long)
    assert MemoryPlan(network, CARDS["b580"], long, like=short).workspace_bytes == exact.workspace_bytes


@pytest.mark.parametrize("card", ["a770", "b580"])
def test_there_is_room_for_whichever_variant_the_tuner_picks(card):
    facts = CARDS[card]
    plan = MemoryPlan(declare_network(describe("qwen3.5-9b:q4_k_m:4"), facts), facts, SETTINGS)
    n_rows = SETTINGS.n_ubatch
    plans = plan.attention.plans(BatchShape.of((n_rows, n_rows, n_rows)))
    offers = {case.tuning_key: prefill_variants(facts, case.format, False, case.int8) for case in plan.matmuls}
    for variant in {variant for variants in offers.values() for variant in variants}:
        candidate = variant.partition(" matmul of ")[0]
        winners = [(key, each) for key in offers for each in offers[key] if each.startswith(f"{candidate} matmul")]
        tuned = facts.with_tuning(fastest=frozenset(winners))
        needed = plan.graph_builder.layers(tuned, GraphSizes(n_rows, n_rows), plans).scratch_sizes()
        assert all(nbytes <= plan.arena.slots[slot].nbytes for slot, nbytes in needed.items())


def test_a_plan_is_the_same_whichever_plans_came_before_it():
    facts = CARDS["b580"]
    file = describe("qwen3-30b-a3b:q4_k_m:3")
    network = Placement(cpu_moe_layers=2).shard_for(file, facts)
    for changes in (
        {},
        {"moe_cache_mib": 200},
        {"type_k": F16, "type_v": F16},
        {"n_ctx": 256, "kv_exact": 0},
        {"n_ubatch": 8},
        {"n_ubatch": 8, "moe_cache_mib": 200},
    ):
        settings = replace(SETTINGS, **changes)
        assert needs(MemoryPlan(network, facts, settings)) == needs(MemoryPlan(copy(network), facts, settings))
