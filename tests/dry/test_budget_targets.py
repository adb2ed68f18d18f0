"""The hot kernels, as Intel's current compiler builds them, against their instruction budgets."""

import re

import pytest

from bench.budget.report import all_rows, measure
from tests.support.cards import dry_run_command

SAMPLE = {
    "b70": r"matmul (q4_k|q6_k|q8_0) (512 tokens|decode)|experts q4_k|quantize kv3 128|"
    r"(tiled|split) (q4_0 (64|256)|q8_0 (128|512)|kv4 128|kv3 256)|split kv2 128",
    "a770": r"matmul q6_k (512 tokens|decode)|(tiled|split) (q4_0 128|q8_0 256|kv4 128)|tiled kv3 512",
}
MOST_FOR_A_DPAS = {r"matmul (q4_k|q6_k|q8_0) 512 tokens": 12, r"tiled (q8_0|q4_0)": 24}
STREAMING = r"matmul (q4_0|q4_k|q6_k|q8_0) decode|split (q8_0|q4_0)"


def shortfalls(figures):
    if figures.error or figures.spilled_bytes:
        yield str(figures)
    elif figures.card == "b70":
        limit = next((most for pattern, most in MOST_FOR_A_DPAS.items() if re.match(pattern, figures.name)), None)
        if (limit and figures.per_dpas > limit) or (re.match(STREAMING, figures.name) and figures.computed_share < 1.5):
            yield str(figures)


@pytest.mark.parametrize("card", SAMPLE)
def test_nothing_spills_and_instructions_are_not_the_limit(card, pytestconfig):
    dry_run_command(card)
    rows = [row for row in all_rows(card) if pytestconfig.getoption("exhaustive") or re.match(SAMPLE[card], row.name)]
    assert len(rows) >= 6
    assert [line for figures in measure(card, rows) for line in shortfalls(figures)] == []
