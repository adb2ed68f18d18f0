"""Dry runs of whole models, in which Intel's driver simulates a card and executes nothing.

They also compare syclama's description of each card with what the driver and oneDNN report.
"""

import json
import re
from dataclasses import asdict
from functools import cache

import pytest

import gguf_io
from bench.speed import synthetic
from dequant import FORMATS
from graphs.attention import AttentionSpec
from graphs.attention.onednn_layout import OnednnTiling, sdpa_shape, why_not_fused, workspace_regions
from graphs.cache import CacheShape, HeadLayout
from sycl_backend.generations import CARDS, gpu_facts
from tests.support import on_a_card
from tests.support.cards import CHIPS, dry_call, dry_python

EXPECTED_FACTS = {
    "a770": CARDS["a770"],
    "b580": CARDS["b580"],
    "b70": CARDS["b70"],
    "lunar-lake": gpu_facts("", "xe2", 64, 0, False),
    "panther-lake": gpu_facts("", "xe3", 96, 0, False),
    "meteor-lake": gpu_facts("", "xe-lpg", 128, 0, False),
    "two-b580": CARDS["b580"],
    "a770-debian-12": CARDS["a770"].with_hardware(fused_head_size=0),
}
# These are a dense, a MoE and a recurrent model, with their head sizes.
MODELS = {"qwen3": 128, "qwen3moe": 64, "qwen35": 64}
# Each graph has the head sizes of K and V, the GQA group size, and further features. CI takes the first few.
GRAPHS = [(128, 128, 4, {}), (192, 128, 1, {}), (64, 64, 3, {}), (256, 256, 6, {}), (128, 128, 2, {"softcap": 30.0})]
GRAPHS += [(512, 512, 8, {}), (576, 576, 2, {}), (128, 128, 4, {"bias": True}), (96, 96, 1, {}), (40, 40, 2, {})]
GRAPHS += [(640, 640, 1, {})]


@pytest.fixture(scope="module")
def quantized(family):
    """`quantized(name)` returns the path of a family's model with Q8_0 weights."""

    @cache
    def convert(name):
        folder = family(name)[0].with_suffix("")
        path = folder.with_suffix(".q8_0.gguf")
        gguf_io.convert(folder, path, "q8_0")
        return path

    return convert


def comparable(hardware):
    """Drop the fields that a dry run makes up, such as the memory's size, and turn tuples into lists as JSON does."""
    made_up = "name", "memory_bytes", "driver", "pci_address"
    return json.loads(json.dumps({key: value for key, value in hardware.items() if key not in made_up}))


@pytest.mark.parametrize("card", CHIPS)
def test_a_card_is_detected_and_runs_every_path(card, quantized, pytestconfig):
    everything = pytestconfig.getoption("exhaustive") or card == "b70"
    names = list(MODELS) if everything else [list(MODELS)[list(CHIPS).index(card) % 3]]
    if card in ("b580", "lunar-lake") and not everything:
        names = []  # These are only detected. They have the B70's instructions, and "two-b580" runs a B580.
    ((*gpus, cpu), ran), _ = dry_call(card, on_a_card.run_models, [quantized(name) for name in names], everything)

    assert cpu["kind"] == "cpu"
    assert len(gpus) == (2 if card == "two-b580" else 1)
    hardware = EXPECTED_FACTS[card].hardware
    for gpu in gpus:
        assert comparable(gpu) == comparable(asdict(hardware))
    expected = []
    for name in names:
        fuses = hardware.fused_head_size and MODELS[name] not in hardware.unfused_head_sizes
        forced = {path: path for path in ("tiled", "split", "fused", "chunked")}
        expected.append(forced | {"onednn": "fused", "auto": "fused" if fuses else "tiled", "decode": "split"})
    assert ran == expected * len(gpus)


@pytest.mark.parametrize("card", [card for card in CHIPS if card != "two-b580"])
def test_onednn_takes_its_fused_kernel_exactly_where_we_plan_on_it(card, pytestconfig):
    count = 5 if card == "b70" else 2
    if pytestconfig.getoption("exhaustive"):
        count = len(GRAPHS)
    f16 = FORMATS["f16"]
    tiling = OnednnTiling(2, 512, 2048)
    facts = EXPECTED_FACTS[card].with_hardware(unfused_head_sizes=())
    specs = [
        AttentionSpec(CacheShape(2, HeadLayout(k, v, f16, f16)), 2 * group, 512, 2048, 512, **features)
        for k, v, group, features in GRAPHS[:count]
    ]
    shapes = [asdict(sdpa_shape(spec, "f16", tiling)) for spec in specs]
    _, printed = dry_call(card, on_a_card.compile_graphs, shapes, ONEDNN_VERBOSE="profile_create")
    logs = printed.split("shape\n")[1:]

    assert [",sdpa,ocl:micro" in log for log in logs] == [why_not_fused(spec, facts) is None for spec in specs]
    for spec, log in zip(specs, logs, strict=True):
        scratch_bytes = int(re.search(r"^scratch (\d+)", log, re.MULTILINE)[1])
        assert scratch_bytes <= workspace_regions(spec, facts, tiling)["scratch"]


def test_a_32k_prompt_on_a_b70_stays_within_its_plan(tmp_path):
    path = synthetic.build("synthetic:qwen3.6-27b:q4_k_m:8", tmp_path)
    flags = "-m", "syclama", "plan", "-m", path, "-c", 32768 + 8, "-ctk", "q8_0", "-ctv", "q8_0", "--json"
    on_the_card, by_name = (json.loads(dry_python("b70", *flags, *more).stdout) for more in ((), ("--for", "b70")))
    (paths, allocated, peak), _ = dry_call("b70", on_a_card.long_prompt, path, 32768)
    path.unlink()
    assert allocated == peak == on_the_card["total_bytes"] == by_name["total_bytes"]
    assert on_the_card["attention"] == by_name["attention"] and {"fused", "split"} <= set(paths)


@pytest.mark.parametrize("card", ["a770", "b580", "lunar-lake", "panther-lake", "a770-debian-12"])
@pytest.mark.exhaustive(unless={"card": ["a770"]})  # The B70's long prompt runs in int8 too.
def test_a_card_accepts_the_launches_of_the_int8_matmul(card, quantized):
    (used, n_new_bytes), _ = dry_call(card, on_a_card.int8_prompt, quantized("qwen3"))
    assert (used, n_new_bytes) == (["matmul"], 0)


def test_tuning_notices_a_card_that_computes_nothing(quantized):
    output, _ = dry_call("b70", on_a_card.first_context, quantized("qwen3"))
    assert re.match("no kernel for .* works .* results are wrong", output)


def test_the_run_command_works_on_a_card(quantized):
    flags = "-p", "It was", "-n", "4", "-c", "256", "-ctk", "q8_0", "-ctv", "q8_0", "--ignore-eos", "--explain"
    output = dry_python("b70", "-m", "syclama", "run", "-m", quantized("qwen3"), *flags).stderr
    assert "battlemage, XMX" in output and "the first candidate, untimed" in output and "generation: 4 tokens" in output
