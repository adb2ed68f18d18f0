"""MTP heads and Gemma 4's assistant guess what transformers guesses, and never change the generated text."""

import functools
import gc
import json

import numpy as np
import pytest

import gguf_io
import syclama
from sycl_backend import open_device
from syclama.generation.draft_length import DraftLengthController
from tests.support.drafting import EXACT, counters, watch_guesses, with_fixed_drafts
from tests.support.heads import assistant_logits, head_logits, save_assistant, save_with_head
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import edited_copy, random_tokens, transformers_logits, worst_nmse

PROMPT = random_tokens(150)


@pytest.fixture(scope="module")
def model_with_head(tmp_path_factory):
    return functools.cache(lambda name, good=False: save_with_head(tmp_path_factory.mktemp("head"), name, good))


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return save_assistant(tmp_path_factory.mktemp("assistant"))


def assert_guesses(llm, expected, limit=1e-5):
    drafts = watch_guesses(with_fixed_drafts(llm))
    llm.complete(PROMPT, max_tokens=8)
    for text, rows in (drafts[0], drafts[3]):
        assert len(rows) == 3 and worst_nmse(np.stack(rows), np.stack(expected(text, 3))) <= limit


@pytest.mark.parametrize("name", ["qwen35", "qwen3next", "glm4moe", "glm-flash"])
def test_a_heads_guesses_are_transformers(model_with_head, llama_cpp, name):
    path, reference, head = model_with_head(name)
    assert_guesses(
        syclama.LLM(path, **EXACT, n_ubatch=64, draft_max=3), functools.partial(head_logits, reference, head)
    )
    if name in ("qwen35", "glm4moe"):  # The other heads are newer than llama.cpp's packaged build.
        tokens, theirs = llama_cpp_logits(llama_cpp, path, "It was a", "-c", "256")
        assert worst_nmse(theirs, transformers_logits(reference, tokens)[-1]) <= 1e-3


@pytest.mark.parametrize(("cache", "limit"), [("f32", 1e-5), ("q4_0", 1e-3)])
def test_the_assistants_guesses_are_transformers(family, assistant, cache, limit):
    """The whole prompt is within the last positions, which a quantized cache keeps in FP16."""
    path, reference = family("gemma4")
    draft, theirs = assistant
    llm = syclama.LLM(path, **EXACT | {"type_k": cache, "type_v": cache}, kv_exact=256, model_draft=draft, draft_max=3)
    assert_guesses(llm, functools.partial(assistant_logits, reference, theirs), limit)


def test_a_head_shares_its_models_tensors_in_host_memory(model_with_head):
    path, reference, head = model_with_head("qwen35")
    llm = syclama.LLM(path, **EXACT, n_ubatch=64, draft_max=3, override_tensor="token_embd|^output=CPU")
    assert_guesses(llm, functools.partial(head_logits, reference, head))
    on_card = [tensor.name for weights in llm._engine.memory_plan.weights for tensor in weights.matrix_tensors]
    assert all(name.startswith("blk.") for name in on_card)


@pytest.mark.exhaustive
def test_the_assistant_looks_its_tokens_up_in_host_memory(family, assistant):
    path, reference = family("gemma4")
    draft, theirs = assistant
    llm = syclama.LLM(path, **EXACT, model_draft=draft, draft_max=3, override_tensor="token_embd=CPU")
    assert_guesses(llm, functools.partial(assistant_logits, reference, theirs))


def test_heads_on_the_gpu_kernels(model_with_head, family, assistant, monkeypatch):
    monkeypatch.setenv("SYCLAMA_KERNELS", "gpu-no-xmx")
    path, reference, head = model_with_head("qwen35")
    assert_guesses(syclama.LLM(path, **EXACT, draft_max=3), functools.partial(head_logits, reference, head))
    path, reference = family("gemma4")
    draft, theirs = assistant
    # Larger batches attend with FP16 operands there.
    llm = syclama.LLM(path, **EXACT, model_draft=draft, draft_max=3, n_ubatch=4)
    assert_guesses(llm, functools.partial(assistant_logits, reference, theirs))


@pytest.mark.parametrize(("name", "good"), [("qwen35", True), ("qwen35", False), ("glm-flash", True)])
def test_several_texts_are_the_same_with_a_head(model_with_head, name, good):
    path = model_with_head(name, good)[0]
    prompts = [PROMPT, [*PROMPT[:100], 7], [5], random_tokens(40, 1), PROMPT]
    plain = syclama.LLM(path, **EXACT, spec_type="none")
    expected = [reply.tokens for reply in plain.complete(prompts, max_tokens=60)]
    assert not counters(plain)["drafted_tokens"]
    for llm in (syclama.LLM(path, **EXACT), with_fixed_drafts(syclama.LLM(path, **EXACT, draft_max=2))):
        assert [reply.tokens for reply in llm.complete(prompts, max_tokens=60)] == expected
    assert (counters(llm)["accepted_tokens"] > counters(llm)["drafted_tokens"] / 2) == good


def test_several_texts_are_the_same_with_an_assistant(family, assistant):
    path = family("gemma4")[0]
    prompts = [PROMPT, [5], random_tokens(40, 1)]
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, model_draft=assistant[0], draft_max=3))
    found = [reply.tokens for reply in llm.complete(prompts, max_tokens=40)]
    expected = [reply.tokens for reply in syclama.LLM(path, **EXACT).complete(prompts, max_tokens=40)]
    assert found == expected and counters(llm)["drafted_tokens"] > 200


@pytest.mark.parametrize("name", ["qwen35", "nemotron_h_moe"])
def test_a_rejected_draft_costs_a_recurrent_model_no_second_pass(family, name):
    path, reference = family(name)
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, spec_type="ngram", draft_max=5))
    executor = llm._engine.executor
    prompts = [PROMPT[:20], PROMPT[20:50]]
    texts = [
        prompt + reply.tokens
        for prompt, reply in zip(prompts, syclama.LLM(path, **EXACT).complete(prompts, max_tokens=30), strict=True)
    ]

    def half_right(sequence, limit):
        text = texts[0] if sequence.n_prompt == 20 else texts[1]
        at = len(sequence.tokens)
        return [*text[at : at + at % 4], 3, 4][:limit]

    forward = executor.forward
    evaluated = []

    def count_and_forward(batch, *results):
        evaluated.extend(len(each.tokens) for each in batch)
        forward(batch, *results)

    llm._engine.loop.core.drafter.guess = half_right
    executor.forward = count_and_forward
    assert [reply.tokens for reply in llm.complete(prompts, max_tokens=30)] == [text[-30:] for text in texts]
    assert texts[0][20:] == transformers_logits(reference, texts[0])[19:-1].argmax(1).tolist()
    rejected = counters(llm)["drafted_tokens"] - counters(llm)["accepted_tokens"]
    assert rejected > 20 and sum(evaluated) <= sum(map(len, texts)) + rejected


def test_a_prompt_cache_holds_the_heads_entries_and_opens_without_them(model_with_head, tmp_path):
    path, reference, head = model_with_head("glm-flash")
    with syclama.LLM(path, **EXACT, prompt_cache=tmp_path / "cache") as llm:
        expected = llm.complete(PROMPT, max_tokens=4).tokens
    llm = with_fixed_drafts(syclama.LLM(path, **EXACT, prompt_cache=tmp_path / "cache", draft_max=1))
    drafts = watch_guesses(llm)
    assert llm.complete(PROMPT, max_tokens=4).usage.cached_tokens == 149
    # The file lacks the last hidden state, so the guess is a little off.
    assert worst_nmse(drafts[0][1][0], head_logits(reference, head, drafts[0][0], 1)[0]) < 0.02
    reply = syclama.LLM(path, **EXACT, prompt_cache=tmp_path / "cache", spec_type="none").complete(PROMPT, max_tokens=4)
    assert (reply.tokens, reply.usage.cached_tokens) == (expected, 149)


def test_a_head_is_planned_and_left_out_where_it_does_not_fit(model_with_head, cli, monkeypatch, caplog):
    path = model_with_head("qwen35")[0]
    sizes = [
        json.loads(cli("plan", "-m", path, "-np", 4, "--json", *flags).out)["total_bytes"]
        for flags in ([], ["--spec-type", "none"])
    ]
    gc.collect()
    before = open_device("cpu").allocated_bytes
    llm = syclama.LLM(path)
    assert llm.model.device.allocated_bytes - before == sizes[0] > sizes[1]
    room = llm.model.device.allocated_bytes + sum(sizes) // 2
    monkeypatch.setattr("sycl_backend.Device.free_bytes", lambda device: room - device.allocated_bytes)
    assert not syclama.LLM(path)._engine.loop.core.drafter and "draft head is off" in caplog.text
    with pytest.raises(syclama.Error, match="memory"):
        syclama.LLM(path, spec_type="draft-mtp", load_mode="none")


def test_the_commands_use_a_head_unasked_or_from_a_file_of_its_own(model_with_head, family, assistant, cli, tmp_path):
    path = model_with_head("qwen35", True)[0]
    flags = ("-p", "It was", "-n", 20, "--temp", 0, "--ignore-eos", "-ctk", "f32", "-ctv", "f32")
    names = gguf_io.read(path).tensors
    alone = edited_copy(
        path, tmp_path / "head.gguf", tensors={n: None for n in names if n[:5] in ("blk.0", "blk.1", "blk.2")}
    )
    trunk = edited_copy(path, tmp_path / "trunk.gguf", tensors={n: None for n in names if n[:5] == "blk.3"})
    plain = cli("run", "-m", trunk, *flags)
    for more in (
        ["-m", path],
        ["-m", trunk, "-md", alone, "--spec-type", "draft-mtp"],
        ["-m", path, "-dev", "cpu", "-ngl", 1],
    ):
        outcome = cli("run", *more, *flags)
        assert outcome.out == plain.out and "draft: " in outcome.err and "draft: " not in plain.err
    for more, message in (
        (["-m", trunk, "--spec-type", "draft-mtp"], "has no draft head"),
        (["-m", assistant[0]], "give it with -md"),
        (["-m", family("gemma3")[0], "-md", assistant[0]], "for another model"),
    ):
        assert message in cli("run", *more, *flags).err


@pytest.mark.parametrize(("chance", "least"), [(0.0, 0.96), (0.3, 0.96), (0.85, 1.7)])
def test_the_length_controller_loses_little_by_bad_drafts_and_gains_by_good_ones(chance, least):
    """The device is made up, and a step without a draft takes it one second."""
    controller = DraftLengthController(15)
    rng = np.random.default_rng(0)
    tokens = 0
    seconds = 0.0
    while tokens < 500:
        length = controller.length(1)
        accepted = int(np.cumprod(rng.random(length) < chance).sum())
        controller.record_acceptance(length, accepted)
        drafting = 0.12 * length
        verifying = 1 + 0.1 * length + 0.7 * (length // 4)
        controller.record_step([length], drafting, verifying)
        tokens += 1 + accepted
        seconds += drafting + verifying
    assert tokens / seconds >= least


@pytest.mark.exhaustive(unless={"name": ["glm-flash"]})
@pytest.mark.parametrize("name", ["glm-flash", "qwen35"])
def test_a_prompt_cache_folder_holds_the_heads_entries(model_with_head, tmp_path, name):
    path, reference, head = model_with_head(name)
    prompt = random_tokens(300)
    with syclama.LLM(path, **EXACT, prompt_cache=tmp_path) as llm:
        expected = llm.complete(prompt, max_tokens=4).tokens
    with with_fixed_drafts(syclama.LLM(path, **EXACT, prompt_cache=tmp_path, draft_max=1)) as llm:
        drafts = watch_guesses(llm)
        reply = llm.complete(prompt, max_tokens=4)
    assert reply.tokens == expected and reply.usage.cached_tokens >= 292
    # The folder lacks the last hidden state, so the guess is a little off.
    assert worst_nmse(drafts[0][1][0], head_logits(reference, head, drafts[0][0], 1)[0]) < 0.02
