"""DFlash and DFlash2 drafters guess what a float64 reference guesses, and never change the generated text."""

import functools

import numpy as np
import pytest

import gguf_io
import syclama
from sycl_backend import Error
from syclama.generation import Prompt, Sequence
from syclama.generation.draft_length import DraftLengthController
from syclama.runtime import pipeline
from syclama.runtime.pending import resolved
from syclama.runtime.prompt import EmbeddingSpan
from syclama.sampling import Sampler
from tests.support.dflash import BLOCK, reference_draft, save_drafter, save_repeater
from tests.support.drafting import EXACT, counters, with_fixed_drafts
from tests.support.models import edited_copy, random_tokens, worst_nmse

PROMPT = random_tokens(150)
PROMPTS = [PROMPT, [*PROMPT[:100], 7], [5, 6], random_tokens(40, 1), random_tokens(70, 2)]
GPU = "gpu-no-xmx"
TWO_CARDS = {"device": "cpu,cpu", "tensor_split": "1,1"}


@pytest.fixture(scope="module")
def drafter(family, tmp_path_factory):
    @functools.cache
    def make(version, name="qwen35", layers=(0, 1), copies=False):
        target_folder = family(name)[0].with_suffix("")
        return save_drafter(tmp_path_factory.mktemp("dflash"), target_folder, version, layers, copies)

    return make


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.exhaustive)])
def kernels(request, monkeypatch):
    if request.param == GPU:  # Its kernels are slow on a CPU.
        monkeypatch.setenv("SYCLAMA_KERNELS", GPU)


def watch_drafts(llm):
    """Return a list that gets each later draft's text and guesses, and their logits if it is its step's only draft."""
    drafter = with_fixed_drafts(llm)._engine.loop.core.drafter
    propose = drafter.propose
    rows = drafter.executor.memory_plan.graph_builder.buffers.logits
    drafts = []

    def proposing(limits):
        proposed = propose(limits)
        for sequence, guesses in proposed.items():
            logits = drafter.executor.device.read(rows.place, (len(guesses), rows.stride))[:, : rows.width]
            drafts.append((list(sequence.tokens), list(map(resolved, guesses)), logits if len(limits) == 1 else None))
        return proposed

    drafter.propose = proposing
    return drafts


def assert_guesses(llm, checkpoint, model, prompts=(PROMPT,), n_skipped=0, limit=1e-5):
    """Check the first and the last draft for each prompt. Return the replies."""
    drafts = watch_drafts(llm)
    replies = llm.complete(list(prompts), max_tokens=BLOCK + 3)
    for prompt in prompts:
        own = [each for each in drafts if each[0][: len(prompt)] == prompt and len(each[1]) == BLOCK - 1]
        assert len(own) > 1
        for tokens, guesses, logits in (own[0], own[-1]):
            expected, expected_logits = reference_draft(checkpoint, model, tokens, n_skipped)
            assert guesses == expected
            assert logits is None or worst_nmse(logits, expected_logits) <= limit
    return replies


@pytest.mark.parametrize("version", [1, 2])
def test_the_guesses_are_the_references(family, drafter, kernels, version):
    path, model = family("qwen35")
    checkpoint = drafter(version)
    llm = syclama.LLM(path, **EXACT, model_draft=checkpoint.path, n_parallel=5)
    assert_guesses(llm, checkpoint, model)
    # Five sequences have more guesses than the logits buffer has rows. Two of them start from the cached prompt.
    assert_guesses(llm, checkpoint, model, PROMPTS)


@pytest.mark.exhaustive(unless={"version": [2]})
@pytest.mark.parametrize("version", [1, 2])
def test_guesses_on_the_gpu_kernels_reach_the_verifying_batch(family, drafter, tmp_path, monkeypatch, version):
    """This is the short form of what `--exhaustive` runs on these kernels."""
    path = save_repeater(family("qwen35")[0], tmp_path / "repeater.gguf")
    request = {"max_tokens": 12, "frequency_penalty": 1.5}
    expected = syclama.LLM(path, **EXACT).complete([5, 6], **request).tokens
    monkeypatch.setenv("SYCLAMA_KERNELS", GPU)
    llm = syclama.LLM(path, **EXACT, n_ubatch=BLOCK, model_draft=drafter(version, copies=True).path, draft_max=3)
    assert with_fixed_drafts(llm).complete([5, 6], **request).tokens == expected
    assert 4 < counters(llm)["accepted_tokens"] < counters(llm)["drafted_tokens"]


def test_the_selector_does_not_just_take_the_likeliest_tokens(family, drafter):
    guesses, logits = reference_draft(drafter(2), family("qwen35")[1], PROMPT)
    assert np.count_nonzero(guesses != logits.argmax(1)) >= 2


@pytest.mark.parametrize("version", [1, 2])
def test_the_texts_are_the_same_as_without_it(family, drafter, tmp_path, kernels, version):
    path = save_repeater(family("qwen35")[0], tmp_path / "repeater.gguf")
    request = {"max_tokens": 40, "frequency_penalty": 1.5}
    expected = [reply.tokens for reply in syclama.LLM(path, **EXACT).complete(PROMPTS, **request)]
    llm = syclama.LLM(path, **EXACT, model_draft=drafter(version, copies=True).path)
    assert [reply.tokens for reply in llm.complete(PROMPTS, **request)] == expected
    before = counters(llm).copy()
    assert [reply.tokens for reply in with_fixed_drafts(llm).complete(PROMPTS, **request)] == expected
    counts = counters(llm) - before
    # Most tokens were guessed, and yet many guesses had to be taken back from the recurrent state.
    assert counts["generated_tokens"] / 2 < counts["accepted_tokens"] < counts["drafted_tokens"] - 20


def test_a_saved_prompt_has_the_drafters_cache_or_does_without(family, drafter, tmp_path):
    path, model = family("qwen35")
    checkpoint = drafter(2)
    n_saved = len(PROMPT) - 8  # A recurrent model is saved at its last checkpoint.
    for saved_with in (checkpoint.path, None):
        settings = EXACT | {"prompt_cache": tmp_path / f"{saved_with is None}.gguf"}
        with syclama.LLM(path, **settings, model_draft=saved_with) as llm:
            text = PROMPT + llm.complete(PROMPT, max_tokens=1).tokens
        llm = syclama.LLM(path, **settings, model_draft=checkpoint.path)
        assert_guesses(llm, checkpoint, model, [text], n_skipped=0 if saved_with else n_saved)
        assert counters(llm)["cached_tokens"] == n_saved


def test_a_prefix_comes_back_from_host_memory_with_the_drafters_cache(family, drafter):
    path, model = family("qwen35")
    llm = syclama.LLM(path, **EXACT, model_draft=drafter(2).path, cache_ram=64)
    text = PROMPT + llm.complete(PROMPT, max_tokens=1).tokens
    prefixes = llm._engine.cache.prefixes
    while prefixes.on_device:
        prefixes.evict_oldest()
    assert_guesses(llm, drafter(2), model, [text])
    assert counters(llm)["cached_tokens"] == len(PROMPT)


def test_it_reads_rows_that_are_given_as_embeddings_as_an_images_are(family, drafter):
    path, model = family("qwen35")
    llm = syclama.LLM(path, **EXACT, model_draft=drafter(2).path, n_ubatch=64)
    drafts = watch_drafts(llm)
    span = EmbeddingSpan(50, model.get_input_embeddings().weight.numpy()[PROMPT[50:140]])
    sequence = Sequence(Prompt([*PROMPT[:50], *[0] * 90, *PROMPT[140:]], [span]), Sampler(), max_tokens=BLOCK + 1)
    llm._engine.run([sequence])
    tokens, guesses, logits = drafts[0]
    expected, expected_logits = reference_draft(drafter(2), model, [*PROMPT, tokens[-1]])
    assert guesses == expected and worst_nmse(logits, expected_logits) <= 1e-5


@pytest.mark.exhaustive
def test_the_models_weights_may_stay_in_its_file(family, drafter):
    path, model = family("qwen35")
    assert_guesses(syclama.LLM(path, **EXACT, load_mode="mmap", model_draft=drafter(1).path), drafter(1), model)


def test_finished_texts_make_room_in_the_drafters_windows(family, drafter):
    path, model = family("qwen2")
    checkpoint = drafter(1, "qwen2", (0,))
    llm = syclama.LLM(path, **EXACT, model_draft=checkpoint.path, n_parallel=1, n_ubatch=32)
    for seed in range(1, 9):
        llm.complete(random_tokens(70, seed), max_tokens=1)
    assert_guesses(llm, checkpoint, model)


@pytest.mark.exhaustive(unless={"placement": [TWO_CARDS]})
@pytest.mark.parametrize(
    "placement",
    [
        TWO_CARDS,
        {"n_gpu_layers": 2},
        {"n_gpu_layers": 2, "op_offload_min_batch": 9},
        {"override_tensor": "token_embd|^output=CPU"},
    ],
)
def test_the_model_may_be_divided_or_offloaded(family, drafter, monkeypatch, placement):
    monkeypatch.setattr(pipeline, "PART_ROWS", 32)
    path, model = family("qwen35")
    llm = syclama.LLM(path, **EXACT, **placement, model_draft=drafter(2).path)
    assert len(llm._engine.memory_plan.per_device) == 2
    assert_guesses(llm, drafter(2), model)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "layers"), [("gpt-oss", (0,)), ("qwen4", (0,))])
def test_models_with_windows_or_several_streams(family, drafter, name, layers):
    path, model = family(name)
    checkpoint = drafter(1, name, layers)
    assert_guesses(syclama.LLM(path, **EXACT, model_draft=checkpoint.path), checkpoint, model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cache", ["q8_0", "kv4"])
def test_it_drafts_with_a_quantized_cache(family, drafter, cache):
    """The last positions are in FP16, and the whole prompt is within them."""
    path, model = family("qwen35")
    settings = EXACT | {"type_k": cache, "type_v": cache, "kv_exact": 256}
    assert_guesses(syclama.LLM(path, **settings, model_draft=drafter(1).path), drafter(1), model, limit=1e-3)


def test_a_draft_in_one_pass_is_not_shortened_to_save_drafting_time():
    def settled_length(guesses_at_once):
        controller = DraftLengthController(15, guesses_at_once)
        for _ in range(60):
            length = controller.length(1)
            controller.record_acceptance(length, min(length, 3))
            passes = min(length, 1) if guesses_at_once else length
            controller.record_step([length], 0.3 * passes, 1 + 0.01 * length)
        return length

    assert settled_length(False) <= 3 and settled_length(True) >= 7


@pytest.mark.parametrize(
    ("metadata", "keywords", "message"),
    [
        ({"dflash.embedding_length": 512}, {}, "for another model than qwen35.gguf: its hidden size is 512"),
        ({"dflash.target_layers": [1, 3]}, {}, "for another model than qwen35.gguf: it reads layer 3, of 3"),
        ({"dflash.target_layers": None}, {}, "dflash.target_layers"),
        ({"tokenizer.ggml.mask_token_id": 9999}, {}, "its mask token is 9999"),
        ({"dflash.block_size": 1}, {}, "its block size is 1"),
        ({}, {"n_ubatch": 4}, "blocks of 8 tokens must fit in a batch"),
        ({}, {"spec_type": "draft-dflash2"}, "is not DFlash2"),
        ({}, {"spec_type": "draft-mtp"}, "has no draft head"),
        ({}, {"spec_type": "draft-dflash", "model_draft": None}, "needs a DFlash drafter; give one with -md"),
    ],
)
def test_a_drafter_that_cannot_run_is_refused(family, drafter, tmp_path, metadata, keywords, message):
    edited = edited_copy(drafter(1).path, tmp_path / "edited.gguf", metadata)
    with pytest.raises(Error, match=message):
        syclama.LLM(family("qwen35")[0], **EXACT, **{"model_draft": edited} | keywords)


def test_a_drafter_needs_its_model(drafter, tmp_path):
    path = drafter(1).path
    with pytest.raises(Error, match="give it with -md"):
        syclama.LLM(path)
    with pytest.raises(gguf_io.FileError, match="convert it with --base"):
        gguf_io.convert(path.parent, tmp_path / "drafter.gguf", "f32")


def test_a_prompt_cache_folder_has_the_drafters_cache(family, drafter, tmp_path):
    path, model = family("qwen35")
    checkpoint = drafter(2)
    prompt = random_tokens(300)
    with syclama.LLM(path, **EXACT, model_draft=checkpoint.path, prompt_cache=tmp_path) as llm:
        llm.complete(prompt, max_tokens=1)
    with syclama.LLM(path, **EXACT, model_draft=checkpoint.path, prompt_cache=tmp_path) as llm:
        assert_guesses(llm, checkpoint, model, [prompt])
        assert counters(llm)["cached_tokens"] == 292
