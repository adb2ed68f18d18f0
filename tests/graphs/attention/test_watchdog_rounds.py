"""A long call of any of a GPU's own attention kernels is cut into launches, for the driver's watchdog."""

import pytest

import syclama
from bench.ops.attention import Attention
from dequant import FORMATS
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan, split_gpu, tiled_gpu
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph
from sycl_backend.generations import CARDS
from tests.support.devices import INTEGRATED, fresh_device

SHAPE = CacheShape(8, HeadLayout(128, 128, FORMATS["q8_0"], FORMATS["q8_0"]))
HEADS, KEYS = 32, 1 << 20


def flops_a_launch(facts, path, n_queries, n_sequences):
    """Of the longest launch, if keys are shared out evenly among those that a recording has."""
    spec = AttentionSpec(SHAPE, HEADS, n_queries, KEYS, n_queries * n_sequences, n_sequences)
    graph, anything = CommandGraph(facts), Buffer(1)
    batch, out = BatchIndex(n_sequences, spec.n_rows, 1), Rows.scratch(spec.n_rows, HEADS * 128)
    attend(
        graph,
        plan(spec, facts, Policy(path)),
        AttentionCall(PagePool(facts, SHAPE, 1), batch, anything, out, anything),
    )
    launches = [step.arguments for step in graph.steps if step.kernel.name.startswith("attention")]
    assert [(each["round"], each["n_rounds"]) for each in launches] == [
        (n, len(launches)) for n in range(len(launches))
    ]
    return 2 * spec.n_rows * HEADS * 256 * KEYS / len(launches)


@pytest.mark.parametrize("facts", [CARDS["a770"], CARDS["b70"], INTEGRATED], ids=lambda facts: facts.hardware.name)
@pytest.mark.parametrize(
    ("path", "n_queries", "n_sequences"),
    [("tiled", 512, 1), ("tiled", 64, 32), ("tiled", 8192, 1), ("split", 1, 64), ("split", 31, 16)],
)
def test_every_kernel_keeps_the_whole_batch_under_the_cap(facts, path, n_queries, n_sequences):
    spec = AttentionSpec(SHAPE, HEADS, n_queries, KEYS, n_queries)
    for name in split_gpu.candidates(spec, facts) or tiled_gpu.candidates(spec, facts):
        slower = 4 if facts.hardware.xmx and "on XMX" not in name else 1
        assert (
            slower * flops_a_launch(facts.with_overrides(only_variant=name), path, n_queries, n_sequences)
            <= facts.hardware.max_flops_per_launch
        )
    assert (
        16 * flops_a_launch(facts.with_overrides(only_variant=""), path, n_queries, n_sequences)
        <= facts.hardware.max_flops_per_launch
    )


def test_an_ordinary_call_is_one_launch():
    for n_queries, n_keys in ((1, 1 << 17), (4, 1 << 17), (512, 1 << 15)):
        spec = AttentionSpec(SHAPE, HEADS, n_queries, n_keys, n_queries)
        assert "launches" not in plan(spec, CARDS["b70"], Policy(onednn_allowed=False)).detail


@pytest.mark.parametrize(
    ("changes", "path", "n_queries", "about"),
    [
        ({}, "tiled", 33, "f16 operands on XMX"),
        ({}, "split", 9, "f16 operands on XMX"),
        ({"lanes": 8, "block_2d": False}, "split", 2, "int16 queries"),
        ({"xmx": False}, "split", 2, "f32 operands, "),
        ({"only": ""}, "tiled", 3, "plain kernel"),
        ({"only": ""}, "split", 2, "plain kernel"),
    ],
)
def test_launches_add_up_to_the_right_result(monkeypatch, changes, path, n_queries, about):
    """The holes leave some rows blind in some launches, and one in all of them."""
    details, planner = [], syclama.plan_attention
    monkeypatch.setattr(syclama, "plan_attention", lambda *a, **k: details.append(made := planner(*a, **k)) or made)
    case = Attention(32, 32, 2, 2, 300, n_queries, "q8_0", "q4_0", path, sinks=True, bias="holes", seqs=2)
    case.check(fresh_device(max_flops_per_launch=1, **changes))
    assert about in details[-1].detail and "launches for the watchdog" in details[-1].detail
