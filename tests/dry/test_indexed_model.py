"""A dry run of a model with an indexer, in which Intel's driver simulates a card and executes nothing."""

import pytest

import gguf_io
from tests.support import on_a_card
from tests.support.cards import dry_call


@pytest.mark.parametrize("card", ["b70", "a770"])
@pytest.mark.exhaustive
def test_qwen4_runs_sparsely_within_its_plan(card, family, tmp_path):
    path = tmp_path / "model.gguf"
    gguf_io.convert(family("qwen4moe")[0].with_suffix(""), path, "q8_0")
    (paths, allocated, peak), _ = dry_call(card, on_a_card.long_prompt, path, 600)
    assert paths == ["sparse"]
    assert peak == allocated
