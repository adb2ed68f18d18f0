"""A prompt's log probabilities equal those of transformers, however its rows are batched, cached or preempted."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import syclama
from syclama.generation import Prompt, Sequence
from syclama.generation.core import EngineCore
from syclama.generation.prompt_scores import PromptScores, RecentScores
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler
from tests.support.drafting import EXACT, with_fixed_drafts
from tests.support.heads import save_with_head
from tests.support.models import random_tokens, transformers_logits

N_TOP = 3


def new_core(path, n_ctx=1024, n_ubatch=64):
    model = syclama.load(path)
    settings = ContextSettings.parse(n_ctx=n_ctx, type_k="f32", type_v="f32", n_ubatch=n_ubatch)
    plan = plan_memory(model.device, model.network, replace(settings, n_slots=4))
    return EngineCore(ModelExecutor(model.device, plan))


def plain(tokens, max_tokens):
    return Sequence(Prompt(tokens), Sampler(temperature=0), max_tokens)


def scored(tokens, max_tokens=0, n_top=N_TOP):
    sequence = plain(tokens, max_tokens)
    sequence.prompt_scores = PromptScores(sequence.prompt, n_top)
    return sequence


def run_all(core, *sequences):
    for sequence in sequences:
        core.add(sequence)
    while core.busy:
        core.step()
    assert [sequence.finish_reason for sequence in sequences] == ["length"] * len(sequences)


def assert_scores(reference, *sequences, atol=1e-3):
    for sequence in sequences:
        prompt = sequence.tokens[: sequence.n_prompt]
        expected = torch.from_numpy(transformers_logits(reference, prompt)).log_softmax(-1)[:-1]
        first, *rows = sequence.prompt_scores.as_list()
        tokens = torch.tensor([[token for token, _ in row] for row in rows])
        values = np.array([[value for _, value in row] for row in rows])
        assert first is None and tokens[:, 0].tolist() == prompt[1:]
        assert np.allclose(values, expected.gather(1, tokens), atol=atol)
        assert np.allclose(values[:, 1:], expected.topk(sequence.prompt_scores.n_top).values, atol=atol)


@pytest.mark.parametrize(
    ("name", "kernels"), [("qwen3moe", None), ("qwen35", None), ("gemma4", None), ("qwen35", "gpu-no-xmx")]
)
def test_scores_beside_other_sequences_and_a_cached_prefix(family, monkeypatch, name, kernels):
    if kernels:
        monkeypatch.setenv("SYCLAMA_KERNELS", kernels)
    path, reference = family(name)
    core = new_core(path, n_ctx=512, n_ubatch=48) if kernels else new_core(path)
    cached = random_tokens(70)
    run_all(core, plain(cached, 1))
    decoding = plain(random_tokens(5, 1), 6)
    longer = scored([*cached, 7, 8], max_tokens=2)
    short = scored(random_tokens(9, 2), n_top=0)
    run_all(core, decoding, longer, short)
    assert core.executor.samples_on_device or not kernels
    assert longer.n_cached == 0
    assert_scores(reference, longer, short, atol=5e-3 if kernels else 1e-3)  # The GPU kernels round to FP16.
    for sequence in (decoding, longer):
        prompt = sequence.tokens[: sequence.n_prompt]
        best = transformers_logits(reference, sequence.tokens).argmax(-1)
        assert sequence.tokens[len(prompt) :] == best[len(prompt) - 1 : -1].tolist()


def test_the_choices_of_a_question_evaluate_it_once(family):
    path, reference = family("qwen3moe")
    core = new_core(path)
    question = random_tokens(100)
    choices = [scored([*question, token, 9]) for token in (3, 4, 5)]
    run_all(core, *choices)
    # The question's last row scores each choice's own token, so that row is evaluated again.
    assert [sequence.n_cached for sequence in choices] == [0, 99, 99]
    fewer = scored([*question, 6], n_top=1)
    more = scored([*question, 6], n_top=5)
    uncached = scored([*question, 6])
    uncached.reuses_prefix = False
    for sequence in (fewer, more, uncached):
        run_all(core, sequence)
    assert (fewer.n_cached, more.n_cached, uncached.n_cached) == (99, 0, 0)
    assert_scores(reference, *choices, fewer, more, uncached)


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
@pytest.mark.parametrize("is_evicted", [False, True])
def test_scores_outlast_a_preemption(family, name, is_evicted):
    path, reference = family(name)
    core = new_core(path)
    sequence = scored(random_tokens(150))
    core.add(sequence)
    core.step()
    assert 0 < sequence.prompt_scores.n_done < 149
    core.scheduler._admission._preempt_last()
    while is_evicted and core.cache.prefixes.on_device:
        core.cache.prefixes.evict_oldest()
    run_all(core)
    assert_scores(reference, sequence)


def test_a_draft_head_drafts_as_well_after_a_scored_prompt(tmp_path):
    path, reference, *_ = save_with_head(tmp_path, "qwen35", good=True)
    prompt = random_tokens(40)
    sequences = plain(prompt, 12), scored(prompt, 12)
    with with_fixed_drafts(syclama.LLM(path, **EXACT)) as llm:
        for sequence in sequences:
            sequence.reuses_prefix = False
            llm._engine.run([sequence])
    assert sequences[0].tokens == sequences[1].tokens
    assert sequences[0].n_accepted == sequences[1].n_accepted > 0
    assert_scores(reference, sequences[1])


def test_a_batch_of_logits_is_never_held(family):
    core = new_core(family("qwen3moe")[0])
    run_all(core, scored(random_tokens(128, 1)))  # This builds the graphs.
    sequence = scored(random_tokens(128, 2))
    tracemalloc.start()
    try:
        run_all(core, sequence)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 * core.executor.memory_plan.network.n_vocab * 4 / 2


def test_old_scores_are_forgotten_and_damaged_ones_refused():
    def filled(tokens):
        scores = PromptScores(Prompt(tokens), 0)
        for token in tokens[1:]:
            scores.append([(token, -1.0)])
        return scores

    recent = RecentScores(n_ctx=4)
    for first in range(3):
        recent.add(filled([first, 5, 6, 7]))
    later = [PromptScores(Prompt([first, 5, 6, 8]), 0) for first in range(3)]
    for scores in later:
        recent.fill(scores)
    assert [scores.n_done for scores in later] == [0, 2, 2]
    with pytest.raises(syclama.Error, match="not finite"):
        later[0].append([(5, float("nan"))])
