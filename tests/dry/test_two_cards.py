"""Dry runs on two B580s. `--fit-target` makes them small for a small model."""

import json

import pytest

import gguf_io
from tests.support import two_cards
from tests.support.cards import dry_call, dry_python

MIB = 1 << 20

pytestmark = pytest.mark.exhaustive  # Compiling for a card takes long.


def planned(path, *flags):
    return json.loads(dry_python("two-b580", "-m", "syclama", "plan", "-m", path, "-np", 1, "--json", *flags).stdout)


def test_a_second_card_is_taken_only_if_the_first_is_too_small(family, tmp_path):
    path = tmp_path / "model.gguf"
    gguf_io.convert(family("qwen3")[0].with_suffix(""), path, "q8_0")
    flags = "-c", 65536, "-ub", 2048
    (alone,) = planned(path, *flags)["parts"]
    target = (alone["free_bytes"] - alone["total_bytes"]) // MIB + 8
    parts = planned(path, *flags, "--fit-target", target)["parts"]
    options = {"n_ctx": 65536, "n_ubatch": 2048, "fit_target": target}
    outcome, _ = dry_call("two-b580", two_cards.allocations, path, options, 4096)
    assert outcome["loaded"] == outcome["ran"] == [part["total_bytes"] for part in parts]
    assert any(notice.endswith("2 cards divide the layers: -dev SYCL1,SYCL0 -ts 1,2") for notice in outcome["notices"])
    assert set(outcome["rows of graphs"]) == {512, 1}


def test_both_cards_use_experts_in_host_memory(family, tmp_path):
    path = tmp_path / "model.gguf"
    gguf_io.convert(family("qwen3moe")[0].with_suffix(""), path, "q8_0")
    *cards, _ = planned(path, "-dev", "SYCL1,SYCL0", "-cmoe", "--moe-cache-mib", 8)["parts"]
    options = {"device": "SYCL1,SYCL0", "cpu_moe": True, "moe_cache_mib": 8}
    outcome, _ = dry_call("two-b580", two_cards.allocations, path, options, 1000)
    assert outcome["loaded"] == outcome["ran"] == [card["total_bytes"] for card in cards]
