"""Windows, shared caches and recurrent states can be truncated, are planned exactly, and run on all kernel families."""

import json
import warnings

import numpy as np
import pytest

import gguf_io
import syclama
from bench.ops.case import NARROW_NMSE
from tests.support.families import WINDOW, make_family
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse

TOKENS = random_tokens(400)


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_truncating_anywhere_gives_the_logits_of_a_fresh_context(family, name):
    path, reference = family(name)
    context = syclama.load(path).context(400, "f32", "f32", n_ubatch=64)
    rng = np.random.default_rng(0)
    context.eval(TOKENS[:200])
    for round_ in range(12):
        length = len(context.tokens)
        context.truncate(max(length - int(rng.choice([0, 1, 5, 70, 150])), 0))
        new = random_tokens(int(rng.choice([1, 3, 40])), round_)
        logits = context.eval(new, all_logits=True)
        assert worst_nmse(logits, transformers_logits(reference, context.tokens)[-len(new) :]) <= 1e-5


def test_a_recurrent_state_goes_back_to_a_near_checkpoint(family):
    context = syclama.load(family("qwen35")[0]).context(400, "f32", "f32", n_ubatch=64)
    context.eval(TOKENS[:250])
    for token in TOKENS[250:300]:
        context.eval([token])
    context.truncate(260)
    assert 260 - 64 <= context._executor.cache.length() < 260


@pytest.mark.parametrize(
    ("name", "kernels", "all_experts"),
    [
        ("qwen35moe", "gpu-16", {"num_experts_per_tok": 6}),
        ("gemma4moe", "gpu-8", {"top_k_experts": 6}),
        ("gpt-oss", "plain", None),
    ],
)
def test_other_kernel_families(family, monkeypatch, tmp_path, name, kernels, all_experts):
    monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    path, reference = family(name)
    if all_experts:
        # Attention in FP16 can tip a near tie between experts. There is no tie when every token takes all six.
        architecture = gguf_io.read(path).require("general.architecture", str)
        path = edited_copy(path, tmp_path / "all-experts.gguf", {f"{architecture}.expert_used_count": 6})
        reference = make_family(name, **all_experts)
    with warnings.catch_warnings(action="error"):
        context = syclama.load(path, "cpu").context(64, "f32", "f32")
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in np.split(TOKENS[:44], [40, 43])])
    limit = 1e-5 if kernels == "plain" else NARROW_NMSE
    assert worst_nmse(logits, transformers_logits(reference, TOKENS[:44])) <= limit


def test_plan_shows_what_windows_save_and_is_what_is_allocated(cli, family):
    path = family("gemma3")[0]
    n_ctx = 1024
    token_bytes = 2 * (64 + 64) * 2
    flags = "plan", "-m", path, "-c", n_ctx, "-ub", 64
    figures = json.loads(cli(*flags, "--json").out)
    assert figures["kv_bytes"] + figures["window_saving_bytes"] == 6 * n_ctx * token_bytes
    assert figures["kv_bytes"] <= (n_ctx + 5 * 3 * 64) * token_bytes
    assert f"5 of 6 layers keep a window of {WINDOW} tokens, which saves 2.0 MiB" in cli(*flags).out
    model = syclama.load(path)
    before = model.device.allocated_bytes
    context = model.context(n_ctx, n_ubatch=64)
    assert context._executor.device.allocated_bytes - before <= figures["kv_bytes"] + figures["workspace_bytes"]
    context.eval(random_tokens(n_ctx))


@pytest.mark.parametrize(
    ("name", "line"), [("qwen35moe", "2 of 3 layers are recurrent"), ("gemma4", "2 of 4 layers read an earlier")]
)
def test_plan_names_the_other_kinds_of_layer_on_any_card(cli, family, name, line):
    assert line in cli("plan", "-m", family(name)[0], "-c", 512, "--for", "b580").out
