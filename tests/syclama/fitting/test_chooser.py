"""What fitting chooses. The models have a few layers of real shapes, and `--fit-target` makes a B580 small for them."""

import json
import re
import shlex

import pytest

import syclama
from bench.speed import synthetic
from sycl_backend.generations import CARDS, gpu_facts
from syclama.fitting import choose
from syclama.models import declare_network
from syclama.options import PlacementOptions
from syclama.placement import Placement
from syclama.runtime.fit import room_on
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.settings import ContextSettings
from tests.support.full_shapes import LARGE_MODELS

MIB = 1 << 20
B580_MIB = CARDS["b580"].hardware.memory_bytes // MIB
MOE = "qwen3-30b-a3b:q4_k_m:6"
DENSE = "llama-3.1-8b:q4_k_m:6"
Q8_0 = "-ctk q8_0 -ctv q8_0"


@pytest.fixture
def plan(cli, sparse, monkeypatch):
    """Return the JSON of `syclama plan` on a card of which `mib` may be used, with its status and its notices."""
    monkeypatch.setattr("syclama.cli.plan.CACHE_FORMATS", ["f16"])  # A table of all types would take most of the time.

    def call(name, flags="", mib=None, card="b580"):
        target = ["--fit-target", B580_MIB - mib] if mib else []
        status, out, err = cli("plan", "-m", sparse(name), "--for", card, "--json", *target, *shlex.split(flags))
        return json.loads(out) | {"status": status, "err": err}

    return call


def count_of(flag, figures):
    words = shlex.split(figures["flags"])
    return int(words[words.index(flag) + 1]) if flag in words else 0


def fitted(name, mib, together=lambda settings: [settings], facts=CARDS["b580"], **options):
    """Fit a model to a card that has `mib` in all."""
    facts = facts.with_hardware(memory_bytes=mib * MIB)
    placement = Placement.from_options(PlacementOptions())
    network = placement.shard_for(synthetic.describe(name), facts)
    return choose(placement, network, facts, ContextSettings.parse(**options), room_on(None), together)


def whole_mib(name, **options):
    """Return what a model takes on the card alone, in batches of the usual size."""
    network = declare_network(synthetic.describe(name), CARDS["b580"])
    plan = MemoryPlan(network, CARDS["b580"], ContextSettings.parse(**options))
    return 1 + (plan.weights_bytes + plan.kv_bytes + plan.workspace_bytes) // MIB


@pytest.mark.parametrize("card", ["a770", "b580", "b70"])
@pytest.mark.parametrize("name", LARGE_MODELS)
@pytest.mark.exhaustive(unless={"name": LARGE_MODELS[:1], "card": ["b580"]})
def test_large_models_fit_unasked_and_fill_the_card(plan, name, card):
    figures = plan(name, f"-c 32768 {Q8_0}", card=card)
    assert (figures["status"], figures["fits"], figures["n_ctx"]) == (0, True, 32768)
    if len(figures["parts"]) > 1:
        may_use = figures["free_bytes"] - figures["margin_bytes"]
        assert 0.9 * may_use <= figures["total_bytes"] <= may_use
        assert figures["parts"][1]["kv_bytes"] == 0


@pytest.mark.parametrize(("name", "flags", "mib"), [(MOE, f"-c 8192 {Q8_0}", 2200), (DENSE, "-c max", 800)])
def test_the_one_line_has_flags_that_repeat_the_plan(plan, name, flags, mib):
    chosen = plan(name, flags, mib)
    assert chosen["err"].count("\n") == 1 and chosen["flags"] in chosen["err"] and "-ngl" in chosen["flags"]
    assert len(chosen["parts"]) == 2 and chosen["total_bytes"] <= mib * MIB + MIB
    repeated = plan(name, f"{chosen['flags']} --fit off")
    assert (repeated["parts"][0], repeated["flags"]) == (chosen["parts"][0], chosen["flags"])
    assert repeated["parts"][1]["total_bytes"] == chosen["parts"][1]["total_bytes"]
    assert repeated["err"] == ""


def test_the_one_line_counts_mapped_weights(plan):
    chosen = plan(DENSE, "--load-mode mmap", 900)
    said_mib = float(re.search(r"([\d.]+) MiB stay in host memory", chosen["err"])[1])
    assert said_mib == pytest.approx(chosen["parts"][1]["mapped_bytes"] / MIB, abs=1)


def test_a_dense_model_gives_up_embeddings_then_feed_forward_weights_then_layers():
    options = {"n_ctx": 16384, "fit_target": 0, "n_ubatch": 256, "workspace_mib": 16}
    whole = whole_mib(DENSE, **options)
    little, more, most = (
        fitted(DENSE, mib, **options).network.weights.shard.offload for mib in (whole - 20, whole - 200, 500)
    )
    assert (little.tensors, little.n_layers) == ({"token_embd.weight"}, 0)
    assert "blk.0.ffn_up.weight" in more.tensors and "blk.5.ffn_up.weight" not in more.tensors
    assert more.n_layers == 0 < most.n_layers


def test_no_more_leaves_the_card_than_must(plan):
    chosen = plan(DENSE, "-c 8192", 900)
    n_cpu_ffn = count_of("-ncffn", chosen)
    fewer = chosen["flags"].replace(f"-ncffn {n_cpu_ffn}", f"-ncffn {n_cpu_ffn - 1}")
    assert chosen["total_bytes"] <= 900 * MIB < plan(DENSE, fewer)["total_bytes"]


def test_streamed_experts_get_a_large_batch_unless_the_user_set_one():
    assert fitted(MOE, 2200, n_ctx=8192, fit_target=0).settings.n_ubatch >= 2048
    assert fitted(MOE, 2000, n_ctx=8192, n_ubatch=256).settings.n_ubatch == 256


def test_the_cache_type_is_kept_and_a_smaller_one_is_only_offered(caplog):
    mib = whole_mib(DENSE, n_ctx=32768) - 200
    fit = fitted(DENSE, mib, n_ctx=32768, fit_target=0)
    assert (fit.settings.type_k.name, fit.settings.type_v.name, fit.settings.n_ctx) == ("f16", "f16", 32768)
    assert f"{Q8_0} would keep the whole model on the card" in caplog.text
    assert fitted(DENSE, mib, n_ctx=32768, fit_target=0, type_k="q8_0", type_v="q8_0").network.host is None


def test_nothing_leaves_for_a_context_that_nobody_asked_for(plan):
    roomy = plan(DENSE, "-c max", 1500)
    assert len(roomy["parts"]) == 1 and 4096 < roomy["n_ctx"] < 32768
    asked = plan(DENSE, "-c max --fit-ctx 32768", 1500)
    assert len(asked["parts"]) == 2 and asked["n_ctx"] >= 32768
    assert "give -c N" in asked["err"]


def test_nothing_leaves_for_the_default_margin_or_from_shared_memory():
    whole = whole_mib(DENSE)
    assert fitted(DENSE, whole).network.host is None
    assert fitted(DENSE, whole, fit_target=10).network.host is not None
    integrated = gpu_facts("", "xe2", 64, 0, False)
    assert fitted(DENSE, whole // 2, facts=integrated).network.host is None


def test_a_draft_model_is_counted(plan, sparse):
    draft = sparse("llama-3.1-8b:q4_k_m:1")
    chosen = plan(DENSE, f"-md {shlex.quote(str(draft))}", 1300)
    card, host, drafter = chosen["parts"]
    assert (host["part"], drafter["part"]) == ("CPU", "draft model")
    assert card["total_bytes"] + drafter["total_bytes"] <= 1300 * MIB


def test_contexts_that_are_held_at_once_are_all_counted():
    def copies(count):
        return lambda settings: [settings] * count

    options = {"n_ctx": 512, "fit_target": 0}
    mib = whole_mib(DENSE, **options)
    one = fitted(DENSE, mib, copies(2), **options).memory_plan
    assert one.weights_bytes + 2 * (one.kv_bytes + one.workspace_bytes) <= mib * MIB
    assert "50 contexts of 512 tokens need" in fitted(DENSE, mib, copies(50), **options).shortage


@pytest.mark.parametrize("flags", ["-ngl ALL", "--fit off", "-ncffn 1"])
def test_a_placement_that_was_set_is_kept_and_the_error_says_so(plan, flags):
    figures = plan(DENSE, f"-c 600000 {flags}")
    assert (figures["status"], figures["fits"], count_of("-ngl", figures)) == (1, False, 6)
    assert count_of("-ncffn", figures) == flags.count("-ncffn")
    assert f"without {flags.split()[0]}" in figures["shortage"]


def test_where_nothing_fits_the_advice_works(plan):
    refused = plan(DENSE, "-c 100000000 -ngl auto")
    assert (refused["status"], refused["fits"]) == (1, False)
    offer = re.search(r"-c \d+ -ctk f16 -ctv f16", refused["shortage"])[0]
    assert plan(DENSE, offer)["fits"]
    refused = plan(DENSE, "--fit-target 20000")
    assert refused["status"] == 1
    assert plan(DENSE, re.search(r"use (--fit-target \d+)", refused["shortage"])[1])["fits"]


def test_the_table_names_its_margin(cli, sparse):
    out = cli("plan", "-m", sparse(DENSE), "--for", "b580", "-fitt", "2048").out
    assert "a margin of 2.0 GiB" in out and re.search(r"\nIt fits, with -c 4096 -ub \d+ -ngl 6\n$", out)


@pytest.mark.parametrize("flags", ["--fit maybe", "--fit-target -1", "--fit-target 1,x", "--fit-ctx -5", "-ngl most"])
def test_bad_values_get_one_line(cli, sparse, flags):
    status, out, err = cli("plan", "-m", sparse(DENSE), *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_python_takes_the_words_of_the_flags():
    assert PlacementOptions(fit="OFF").fit is PlacementOptions(fit=False).fit is False
    assert [PlacementOptions(n_gpu_layers=word).n_gpu_layers for word in ("auto", "all")] == [-1, -2]
    with pytest.raises(syclama.Error, match="on or off"):
        PlacementOptions(fit="maybe")
