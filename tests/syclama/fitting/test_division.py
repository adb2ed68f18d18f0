"""How fitting divides models of real shapes among cards that are not here."""

import json
import shlex

import pytest

from bench.speed import synthetic
from sycl_backend.generations import CARDS
from syclama.fitting import choose
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.cards import Card
from syclama.runtime.fit import room_on
from syclama.runtime.settings import ContextSettings

DENSE = "qwen3.6-27b:q4_k_m"
MOE = "qwen3.5-35b-a3b:q4_k_m"
LONG = "-c 32768 -ctk q8_0 -ctv q8_0"


@pytest.fixture
def plan(cli, sparse, monkeypatch):
    monkeypatch.setattr("syclama.cli.plan.CACHE_FORMATS", ["f16"])  # A table of all types would take most of the time.

    def call(name, cards, flags=""):
        return json.loads(cli("plan", "-m", sparse(name), "--for", cards, "--json", *shlex.split(flags)).out)

    return call


def fullness(part):
    return part["total_bytes"] / part["free_bytes"]


def test_unequal_cards_are_evenly_full_and_the_flags_repeat_that(plan):
    cards = "a770,b580"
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
    chosen = plan(MOE, "b570,b570", f"{LONG} -ub 512")
    *cards, host = chosen["parts"]
    assert chosen["fits"] and host["part"] == "CPU" and host["kv_bytes"] == 0
    assert len(cards) == 2 and all(0.85 < fullness(card) < 0.97 for card in cards)


@pytest.mark.parametrize(
    ("options", "n_cards"), [({}, 2), ({"n_gpu_layers": 99}, 2), ({"split_mode": "none"}, 1), ({"fit": False}, 1)]
)
def test_further_cards_come_before_host_memory_and_keep_their_own_margins(monkeypatch, options, n_cards):
    """The machine has two B580s. The best one, SYCL0, is to keep most of its memory free."""
    card = Card(CARDS["b580"])
    monkeypatch.setattr("syclama.placement.discrete_cards", lambda backend: ("SYCL0", "SYCL1"))
    monkeypatch.setattr("syclama.placement.open_cards", lambda backend, names, threads: [card] * len(names))
    placement = Placement.from_options(PlacementOptions(**options))
    network = placement.shard_for(synthetic.describe("llama-3.1-8b:q4_k_m:8"), card.facts)
    settings = ContextSettings.parse(n_ubatch=512, fit_target=[10_400, 512])
    fit = choose(placement, network, card.facts, settings, room_on(None))
    assert len(fit.network.earlier_cards) + 1 == n_cards
    if n_cards == 2:
        assert (fit.placement.devices, fit.placement.tensor_split) == (("SYCL1", "SYCL0"), (7, 2))
        assert not fit.network.host
