"""An indexer's choice of blocks, against float64, and the limits on its launches."""

import pytest

from bench.ops import selection, suite
from graphs.cache import BatchIndex
from graphs.cache.block_key import BlockKeyLayout
from graphs.rows import Rows
from graphs.selection import SelectionSpec, select_blocks
from graphs.selection.kernels import XMX_VARIANT
from graphs.selection.select import MAX_SCORE_BYTES
from graphs.tuning import SelectionBenchmark
from graphs.tuning.checker import Checker
from sycl_backend import Buffer, CommandGraph, Error, ExecutableGraph
from sycl_backend.generations import CARDS
from tests.support.devices import CPU, INTEGRATED, VARIANTS, guarded_device

QWEN4 = BlockKeyLayout(256, quantized=True)
ANY = Buffer(1 << 20)


def record(facts, n_keys, n_rows):
    graph = CommandGraph(facts)
    spec = SelectionSpec(QWEN4, 16, 4, 512, 64, n_keys, n_rows)
    select_blocks(graph, spec, Rows.scratch(n_rows, 16 * 256), ANY, 0, BatchIndex(1, n_rows, 1), ANY)
    return graph


def scans(graph):
    return [step for step in graph.steps if step.kernel.name.startswith("index_scan")]


@pytest.mark.exhaustive(unless={"variant": [VARIANTS[0], "avx2", "gpu-16", "gpu-8"]})
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_table_equals_float64s(variant, pytestconfig):
    cases = list(selection.cases())
    if not pytestconfig.getoption("exhaustive"):
        # Each shape needs kernels of its own, and building those takes most of the time.
        shapes = [(256, 16), (24, 3)] if variant in (VARIANTS[0], "gpu-16") else [(128, 4)]
        cases = [case for case in cases if (case.hs, case.nh) in shapes]
    results = [suite.check(case, guarded_device(variant)) for case in cases]
    assert results
    assert [f"{result.case}: {result.message}" for result in results if not result.passed] == []


@pytest.mark.parametrize("allowed", [XMX_VARIANT, ""])
def test_the_tuners_trial_passes_with_and_without_xmx(allowed):
    device = guarded_device("gpu-16")
    benchmark = SelectionBenchmark(QWEN4, 16)
    assert benchmark.variants(device.facts) == [XMX_VARIANT]
    graph = CommandGraph(device.facts.with_overrides(only_variant=allowed))
    checker = Checker(device, benchmark.trial(device, graph))
    assert [step.kernel.large_registers for step in scans(graph)] == [bool(allowed)]
    checker.run(ExecutableGraph(device, graph))
    device.check_guards()


def test_the_scores_take_bounded_memory_that_never_falls_as_a_batch_grows():
    sizes = [record(CPU, 250_000, n_rows).scratch_sizes()["block scores", 0] for n_rows in (1, 60, 67, 70, 4096)]
    assert sizes == sorted(sizes)
    assert sizes[-1] == MAX_SCORE_BYTES


@pytest.mark.parametrize("facts", [CARDS["a770"], INTEGRATED], ids=["XMX", "no XMX"])
def test_no_launch_trips_the_watchdog(facts):
    n_keys = 1 << 20
    steps = scans(record(facts, n_keys, 512))
    rows = [step.arguments["end_row"] - step.arguments["first_row"] for step in steps]
    slowdown = 1 if facts.hardware.xmx else 8
    assert sum(rows) == 512
    assert slowdown * 2 * max(rows) * n_keys // 4 * 16 * 256 <= facts.hardware.max_flops_per_launch


def test_one_query_fills_a_card():
    hardware = CARDS["b70"].hardware
    (scan,) = scans(record(CARDS["b70"], 131072, 1))
    assert scan.tasks * scan.kernel.group_size >= 4 * hardware.compute_units * hardware.lanes


def test_shapes_that_the_kernels_cannot_take_are_refused():
    with pytest.raises(Error, match="blocks of 3 positions must divide a page of 64"):
        SelectionSpec(QWEN4, 16, 3, 512, 64, 4096, 1)
    with pytest.raises(Error, match="head size must be 1 to 512"):
        BlockKeyLayout(1024, quantized=True)
