"""How fitting divides models of real shapes among cards that are not here."""

import json
import shlex
from functools import cache

import pytest

from sycl_backend.generations import CARDS
from tests.support.full_shapes import write_sparse

DENSE = "qwen3.6-27b:q4_k_m"
MOE = "qwen3.5-35b-a3b:q4_k_m"
LONG = "-c 32768 -ctk q8_0 -ctv q8_0"


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return cache(lambda name: write_sparse(name, folder / f"{name.replace(':', '-')}.gguf"))


@pytest.fixture
def plan(cli, sparse, monkeypatch):
    monkeypatch.setattr("syclama.cli.plan.CACHE_FORMATS", ["f16"])  # A table of all types would take most of the time.

    def call(name, cards, flags=""):
        return json.loads(cli("plan", "-m", sparse(name), "--for", cards, "--json", *shlex.split(flags)).out)

    return call


def fullness(part):
    return part["total_bytes"] / part["free_bytes"]


@pytest.mark.parametrize("cards", ["b580,b580", "a770,b580"])
def test_cards_are_evenly_full_and_the_flags_repeat_that(plan, cards):
    chosen = plan(DENSE, cards, f"{LONG} -ub 512")
    first, second = chosen["parts"]
    assert chosen["fits"]
    assert [first["device"], second["device"]] == [CARDS[name].hardware.name for name in cards.split(",")]
    # Moving a layer changes the difference by about a twentieth.
    assert fullness(first) == pytest.approx(fullness(second), abs=0.04)
    assert plan(DENSE, cards, chosen["flags"])["parts"] == chosen["parts"]


def test_shares_mean_what_they_do_in_llama_cpp_and_each_weight_is_held_once(plan):
    (whole,) = plan(DENSE, "b70", "-ub 512")["parts"]
    parts = plan(DENSE, "b70,b70,b70", "-ub 512 -ts 0.75,0,0.25")["parts"]
    # Of the 64 layers and the output layer, those before 0.75 * 65 go to the first card.
    assert [part["part"] for part in parts] == ["card 0, layers 0 to 48", "card 1, layers 49 to 63"]
    for size in ("weights_bytes", "kv_bytes"):
        assert sum(part[size] for part in parts) == pytest.approx(whole[size], rel=1e-4)


def test_experts_leave_only_when_both_cards_are_full(plan):
    chosen = plan(MOE, "b570,b570", LONG)
    *cards, host = chosen["parts"]
    assert chosen["fits"] and host["part"] == "CPU" and host["kv_bytes"] == 0
    assert len(cards) == 2 and all(0.85 < fullness(card) < 0.97 for card in cards)
