"""Prompts with spans of embeddings and positions of their own: their logits, and how the prefix cache treats them."""

import numpy as np
import pytest

import syclama
from syclama.generation import EmbeddingSpan, Prompt, Sequence
from syclama.sampling import Sampler
from tests.support.interrupts import assert_no_leaks
from tests.support.models import random_tokens, transformers_logits, worst_nmse

OPTIONS = {"type_k": "f32", "type_v": "f32", "n_ctx": 1024, "n_ubatch": 64, "cache_ram": 0}
TOKENS = random_tokens(200)
# The span starts and ends inside a batch, and fills the batch in between.
START = 50
END = 150


def generate(llm, *prompts, max_tokens=3):
    """Run `prompts` side by side, and return their sequences with the logits of each step in `rows`."""
    sequences = [Sequence(prompt, Sampler(temperature=0), max_tokens) for prompt in prompts]
    for sequence in sequences:
        sequence.rows = []
        sequence.on_token = lambda token, logits, rows=sequence.rows: rows.append(logits.copy())
        llm._engine.add([sequence])
    while llm._engine.is_busy:
        llm._engine.step()
    return sequences


def with_span(reference, tokens):
    """Give the tokens from START to END as their embeddings, behind placeholders that are all the same."""
    embeddings = reference.get_input_embeddings().weight.detach().numpy()[tokens[START:END]]
    placeholders = [*tokens[:START], *[0] * (END - START), *tokens[END:]]
    return Prompt(placeholders, [EmbeddingSpan(START, embeddings)])


def assert_logits_of(reference, tokens, sequence, positions=None):
    text = tokens + sequence.tokens[len(tokens) :]
    expected = transformers_logits(reference, text, positions)[len(tokens) - 1 : -1]
    assert worst_nmse(np.stack(sequence.rows), expected) <= 1e-5


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
def test_a_span_gives_the_logits_of_its_tokens(family, name):
    path, reference = family(name)
    other = random_tokens(30, seed=1)
    plain, spanned = generate(syclama.LLM(path, **OPTIONS), Prompt(other), with_span(reference, TOKENS))
    assert_logits_of(reference, TOKENS, spanned)
    assert_logits_of(reference, other, plain)


def test_the_prefix_cache_reuses_an_equal_span_and_not_a_different_one(family):
    path, reference = family("qwen3moe")
    llm = syclama.LLM(path, **OPTIONS)
    changed = list(TOKENS)
    changed[END - 1] += 1
    assert with_span(reference, changed).tokens == with_span(reference, TOKENS).tokens

    generate(llm, with_span(reference, TOKENS))
    (equal,) = generate(llm, with_span(reference, TOKENS))
    (different,) = generate(llm, with_span(reference, changed))
    (placeholders,) = generate(llm, Prompt(equal.prompt.tokens))
    assert equal.n_cached == len(TOKENS) - 1
    assert different.n_cached == placeholders.n_cached == START
    assert_logits_of(reference, TOKENS, equal)
    assert_logits_of(reference, changed, different)
    assert_no_leaks(llm)


def test_positions_reach_rope_and_the_prefix_cache(family):
    path, reference = family("qwen3moe")
    llm = syclama.LLM(path, **OPTIONS)
    positions = [*range(80), *range(300, 423)]
    generate(llm, Prompt(TOKENS))
    (shifted,) = generate(llm, Prompt(TOKENS, positions=positions[:200]))
    assert shifted.n_cached == 80
    assert_logits_of(reference, TOKENS, shifted, positions)


def test_a_prompt_cache_file_has_a_span_for_the_next_run(family, tmp_path):
    path, reference = family("qwen3moe")
    with syclama.LLM(path, **OPTIONS, prompt_cache=tmp_path / "saved") as llm:
        generate(llm, with_span(reference, TOKENS))
    with syclama.LLM(path, **OPTIONS, prompt_cache=tmp_path / "saved") as llm:
        (again,) = generate(llm, with_span(reference, TOKENS))
    assert again.n_cached == len(TOKENS) - 1
    assert_logits_of(reference, TOKENS, again)
    with pytest.raises(syclama.Error, match="has images, which a Context cannot hold"):
        syclama.load(path).context(1024, "f32", "f32").restore(tmp_path / "saved")


def test_a_span_of_the_wrong_width_fails_only_its_own_sequence(family):
    llm = syclama.LLM(family("qwen3moe")[0], **OPTIONS)
    bad, good = generate(llm, Prompt([1, 2], [EmbeddingSpan(0, np.zeros((1, 7)))]), Prompt([3, 4]))
    assert "7 values each, and this model needs 256" in str(bad.error)
    assert good.finish_reason == "length"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"positions": [0]}, "3 tokens but 1 positions"),
        ({"spans": [EmbeddingSpan(0, np.zeros(4))]}, "have the shape"),
        ({"spans": [EmbeddingSpan(2, np.zeros((2, 4)))]}, "covers tokens 2 to 4"),
        ({"spans": [EmbeddingSpan(0, np.zeros((2, 4))), EmbeddingSpan(1, np.zeros((1, 4)))]}, "only 2 to 3 are free"),
    ],
)
def test_an_inconsistent_prompt_is_refused(arguments, message):
    with pytest.raises(syclama.Error, match=message):
        Prompt([1, 2, 3], **arguments)
