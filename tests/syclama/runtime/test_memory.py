"""What `syclama plan` predicts is what is allocated, and use adds nothing to it."""

import gc
import json
import re
import subprocess
import sys

import pytest

import sycl_backend
import syclama
from sycl_backend.onednn.library import COMPILED_SHAPES
from tests.support.models import random_tokens, transformers_logits, worst_nmse

pytestmark = pytest.mark.filterwarnings("ignore:the context of")

MIB = 1 << 20
FLAGS = {
    "n_ctx": "-c",
    "type_k": "-ctk",
    "type_v": "-ctv",
    "n_ubatch": "-ub",
    "attn": "--attn",
    "workspace_mib": "--attn-workspace",
    "int8_prefill": "--int8-prefill",
}
Q8_0_CACHE = {"type_k": "q8_0", "type_v": "q8_0"}


def planned(cli, path, **settings):
    flags = [word for name, value in settings.items() for word in (FLAGS[name], value)]
    return json.loads(cli("plan", "-m", path, "--json", *flags).out)


def allocated():
    device = sycl_backend.open_device()
    device.wait()
    gc.collect()
    return device.allocated_bytes


def assert_plan_is_exact(cli, path, prompt, **settings):
    start = allocated()
    plan = planned(cli, path, **settings)
    assert allocated() == start
    model = syclama.load(path)
    assert allocated() - start == plan["weights_bytes"]
    context = model.context(**settings)
    assert allocated() - start == plan["weights_bytes"] + plan["kv_bytes"] + plan["workspace_bytes"]
    context.eval(prompt[:-7])
    context.eval(prompt[-7:], all_logits=True)
    list(context.generate([], max_tokens=3))
    assert allocated() - start == plan["total_bytes"]
    ran = context.plans
    del model, context
    assert allocated() == start
    return plan, ran


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_ctx": 1201, "n_ubatch": 77, "type_v": "q8_0"},
        {"n_ctx": 2048, "attn": "fused"},
        {"n_ctx": 8192, "attn": "onednn", "workspace_mib": 1, **Q8_0_CACHE},
    ],
    ids=["defaults", "odd-sizes", "fused", "onednn"],
)
def test_the_plan_is_what_is_allocated(cli, tiny, settings):
    assert_plan_is_exact(cli, tiny.path, random_tokens(1100), **settings)


@pytest.mark.parametrize("int8_prefill", ["auto", "on"])
def test_the_plan_is_what_is_allocated_with_int8(cli, tiny_llama, int8_prefill):
    """The prompt ends in a batch that is too small for int8, and whose kernels need other scratch memory."""
    path, _ = tiny_llama("q4_0")
    settings = {"n_ctx": 2048, "n_ubatch": 1024, "int8_prefill": int8_prefill, **Q8_0_CACHE}
    plan, _ = assert_plan_is_exact(cli, path, random_tokens(1090), **settings)
    assert plan["int8_uses"][0]["used"] or int8_prefill == "auto"


@pytest.mark.parametrize("budget", [8, 64])
def test_chunked_at_32k_is_planned_inside_its_budget(cli, smollm_gguf, budget):
    settings = {"n_ctx": 32768, "attn": "chunked", "workspace_mib": budget, **Q8_0_CACHE}
    plan, ran = assert_plan_is_exact(cli, smollm_gguf("q8_0"), random_tokens(64), **settings)
    assert plan["kv_bytes"] - plan["exact_bytes"] == 32768 * 30 * 3 * (64 + 64) // 32 * 34
    assert plan["attention"][0]["path"] == ran[0].path == "chunked"
    assert 0 < plan["attention"][0]["workspace_bytes"] <= plan["attention_workspace_bytes"] <= budget * MIB
    without_attention = planned(cli, smollm_gguf("q8_0"), **settings | {"attn": "tiled", "workspace_mib": 0})
    assert plan["workspace_bytes"] - without_attention["workspace_bytes"] <= budget * MIB


@pytest.mark.parametrize("attn", ["auto", "onednn", "chunked"])
def test_a_huge_context_costs_a_short_prompt_nothing_but_its_cache(cli, tiny, attn):
    settings = {"attn": attn, "workspace_mib": 8}
    prompt = random_tokens(100)
    small, huge = (planned(cli, tiny.path, n_ctx=n_ctx, **settings) for n_ctx in (512, 131072))
    assert huge["attention_workspace_bytes"] <= 8 * MIB
    assert huge["workspace_bytes"] <= small["workspace_bytes"] + 8 * MIB

    contexts = [tiny.model.context(n_ctx, **settings) for n_ctx in (512, 131072)]
    for context in contexts:
        assert worst_nmse(context.eval(prompt), transformers_logits(tiny.reference, prompt)[-1]) < 5e-5
    assert contexts[0].plans == contexts[1].plans


# This program has a process of its own, where no memory that earlier tests freed can hide a leak.
THOUSAND_PROMPTS = """
import json, sys
import sycl_backend, syclama
from sycl_backend.onednn import compiled_sdpa

def memory():
    with open("/proc/self/status") as status:
        resident = next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))
    return resident, sycl_backend.open_device().allocated_bytes

def evaluate(lengths):
    for length in lengths:
        context.truncate(0)
        context.eval([1] * length)

context = syclama.load(sys.argv[1]).context(2000, attn=sys.argv[2])
evaluate(range(2, 2001, 4))  # This fills the caches of graphs and compiled shapes.
before = memory()
evaluate(range(1, 2001, 2))
growth = [after - start for start, after in zip(before, memory())]
print(json.dumps([*growth, compiled_sdpa.cache_info().misses, compiled_sdpa.cache_info().currsize]))
"""


@pytest.mark.parametrize("attn", ["tiled", "fused"])
def test_memory_stays_flat_over_a_thousand_prompt_lengths(tiny_llama, attn):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    path, _ = tiny_llama(hidden_size=32, intermediate_size=32, num_hidden_layers=1, **heads)
    output = subprocess.check_output([sys.executable, "-c", THOUSAND_PROMPTS, path, attn], timeout=300)
    host_growth, device_growth, compiled, kept = json.loads(output)
    assert device_growth == 0
    assert host_growth < 12 * MIB
    if attn == "fused":
        assert kept <= COMPILED_SHAPES < compiled < 200


@pytest.mark.parametrize(("card", "path"), [("B70", "fused"), ("a770", "tiled")])
def test_planning_for_a_card_that_is_not_here(cli, tiny, card, path):
    figures = json.loads(cli("plan", "-m", tiny.path, "--for", card, "-ctk", "q8_0", "-ctv", "q8_0", "--json").out)
    assert figures["device"].endswith(card.upper()) and figures["fits"]
    assert [entry["path"] for entry in figures["attention"]] == [path, "split"]


def test_the_contexts_that_are_offered_are_the_largest_that_fit(cli, tiny):
    def figures(flags):
        return json.loads(cli("plan", "-m", tiny.path, "--for", "b580", "--fit", "off", "--json", *flags.split()).out)

    offers = re.findall(r"-c (\d+) (-ctk \w+ -ctv \w+)", figures(f"-c {10**8}")["shortage"])
    assert [types.split()[1] for _, types in offers] == ["f16", "q8_0", "q4_0"]
    for size, types in offers:
        offered = figures(f"-c {size} {types}")
        assert offered["fits"] and offered["n_ubatch"] == 512
        assert not figures(f"-c {int(size) + 256} -ub 512 {types}")["fits"]
