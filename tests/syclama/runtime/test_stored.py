"""What users stored with a release still opens.

Release b44ce8e converted two small random models, and saved each one's cache of 100 tokens. The logits beside them
are those that `transformers` gives for the next token. The file of version 2 has a model of its own, whose heads are
large enough for kv4 and kv3. The file of version 3 is that model's too. It has an image whose embeddings were those of
the tokens that it replaces. The folder of prefixes has version 1, and a prompt of 280 tokens for each of the first two
models.
"""

import numpy as np
import pytest

import syclama
from syclama.generation import Sequence
from syclama.runtime.prompt import ImageSpan, Prompt
from syclama.sampling import Sampler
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


def test_a_prompt_cache_of_version_3():
    image = ImageSpan(10, (4, 5), b"the key of a tile", is_two_way=False, load_tile=pytest.fail)
    prompt = Prompt([*TOKENS[: image.start], *[0] * image.n_tokens, *TOKENS[image.end :]], [image])
    sequence = Sequence(prompt, Sampler(temperature=0), max_tokens=1)
    rows = []
    sequence.on_token = lambda token, logits: rows.append(np.array(logits))
    options = {"n_ctx": 320, "type_k": "f16", "type_v": "f16"}
    with syclama.LLM(
        STORED / "llama.gguf", prompt_cache=STORED / "llama.v3.cache", prompt_cache_ro=True, **options
    ) as llm:
        llm._engine.run([sequence])
        assert sequence.n_cached == 100
        assert worst_nmse(rows[0], llm.model.context(**options).eval(TOKENS)) < 1e-4


@pytest.mark.parametrize(("name", "n_cached"), [("gemma2", 280), ("qwen35", 272)], ids=["with a window", "recurrent"])
def test_a_folder_of_prefixes_of_version_1(name, n_cached):
    tokens = (3 * TOKENS)[:281]
    sequence = Sequence(Prompt(tokens), Sampler(temperature=0), max_tokens=1)
    rows = []
    sequence.on_token = lambda token, logits: rows.append(np.array(logits))
    options = {"n_ctx": 320, "type_k": "q8_0", "type_v": "f16", "kv_exact": 16}
    with syclama.LLM(STORED / f"{name}.gguf", prompt_cache=STORED / "prefixes", prompt_cache_ro=True, **options) as llm:
        llm._engine.run([sequence])
        assert sequence.n_cached == n_cached
        assert worst_nmse(rows[0], llm.model.context(**options).eval(tokens)) < 1e-4
