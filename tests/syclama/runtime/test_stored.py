"""What users stored with a release still opens.

Release b44ce8e converted two small random models, and saved each one's cache of 100 tokens. The logits beside them
are those that `transformers` gives for the next token. The file of version 2 has a model of its own, whose heads are
large enough for kv4 and kv3.
"""

import numpy as np
import pytest

import syclama
from tests.support.models import PROSE, worst_nmse

STORED = PROSE.with_name("stored")
TOKENS = [(7 * index * index + index) % 32 for index in range(101)]


@pytest.mark.parametrize("name", ["gemma2", "qwen35"], ids=["with a window", "recurrent"])
def test_a_prompt_cache_of_version_1(name):
    context = syclama.load(STORED / f"{name}.gguf").context(128, "q8_0", "f16")
    context.restore(STORED / f"{name}.v1.cache")
    assert context.tokens == TOKENS[:100] and context._executor.cache.length() == 100
    assert worst_nmse(context.eval(TOKENS[100:]), np.load(STORED / f"{name}.logits.npy")) < 1e-3


@pytest.mark.parametrize("name", ["gemma2", "qwen35"])
def test_version_1_opens_in_a_context_with_exact_ends(name):
    context = syclama.load(STORED / f"{name}.gguf").context(128, "q8_0", "f16", kv_exact=16)
    context.restore(STORED / f"{name}.v1.cache")
    assert worst_nmse(context.eval(TOKENS[100:]), np.load(STORED / f"{name}.logits.npy")) < 1e-3


def test_a_prompt_cache_of_version_2():
    model = syclama.load(STORED / "llama.gguf")
    tokens = (3 * TOKENS)[:281]
    restored, fresh = (model.context(320, "kv4", "kv3", kv_exact=16) for _ in range(2))
    restored.restore(STORED / "llama.v2.cache")
    assert restored.tokens == tokens[:280] and restored._executor.cache.length() == 280
    logits = restored.eval(tokens[280:])
    assert worst_nmse(logits, fresh.eval(tokens)) < 1e-4
    assert (
        worst_nmse(logits, np.load(STORED / "llama.logits.npy")) < 0.1
    )  # V has only three bits, and random scores are peaked.
