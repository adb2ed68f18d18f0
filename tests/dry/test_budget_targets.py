"""Compiles the main GPU kernels with Intel's current compiler, and holds them to the computed targets."""

import re

import pytest

from bench.budget.report import all_rows, measure
from bench.budget.targets import targets
from tests.support.cards import require_driver

# Without --exhaustive, only the rows of the budget that match these patterns are compiled.
SAMPLE = {
    "b70": r"matmul (q4_k|q6_k) 512 tokens|matmul (q4_k|iq4_xs|mxfp4) decode|experts q4_k|quantize kv3 128|"
    r"(tiled|split) (q4_0 (64|256)|q8_0 (128|512)|kv4 128|kv3 256)|split kv2 128|staging kv4 256|unstaged q8_0 128|"
    r"index (scan 16|top-k)|"
    r"sparse decode (q8_0 12|kv4 8)|"
    r"48 rows split kv4|matmul int8 .* 2D|int8 weights q4_k|int8 inputs swiglu 17408",
    "a770": r"matmul q6_k (512 tokens|16 tokens|decode)|(tiled|split) (q4_0 128|q8_0 256|kv4 128)|tiled kv3 512|"
    r"sparse decode q8_0 12|8 rows split iq4_nl 64|int8 inputs swiglu 11008",
}
# On a B70, these kernels may take at most this many instructions for each XMX matrix instruction (dpas).
MAX_PER_DPAS = {r"matmul \w+ 512 tokens": 12, r"matmul int8": 4, r"tiled (q8_0|q4_0|kv4) (128|256)": 12}
# On a B70, these kernels must be able to process what the memory delivers.
MEMORY_BOUND = r"matmul \w+ (decode|8 tokens)|split |index scan .* decode|sparse decode (?!kv[23])"
# Without --exhaustive, only this whole model is added up. It has the most kinds of kernel.
SAMPLE_MODEL = "35b-a3b.*4,096"


def misses_target(figures):
    if figures.error or figures.spilled_bytes:
        return True
    if figures.card != "b70":
        return False
    for pattern, limit in MAX_PER_DPAS.items():
        if re.match(pattern, figures.name) and figures.per_dpas > limit:
            return True
    return bool(re.match(MEMORY_BOUND, figures.name)) and figures.computed_share < 1


@pytest.mark.parametrize("card", SAMPLE)
def test_nothing_spills_and_instructions_are_not_the_limit(card, pytestconfig):
    require_driver()
    rows = [row for row in all_rows(card) if pytestconfig.getoption("exhaustive") or re.match(SAMPLE[card], row.name)]
    assert len(rows) >= 6
    assert [str(figures) for figures in measure(card, rows) if misses_target(figures)] == []


def test_whole_models_meet_their_targets_before_any_tuning(pytestconfig):
    require_driver()
    pattern = "synthetic" if pytestconfig.getoption("exhaustive") else SAMPLE_MODEL
    figures = {target: target.compute() for target in targets(tunes=False) if re.search(pattern, target.name)}
    assert figures
    assert [target.describe(figure) for target, figure in figures.items() if not target.is_met(figure)] == []
