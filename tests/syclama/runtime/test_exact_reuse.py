"""A quantized prefix that is reused is as accurate as one that is evaluated afresh, whatever happened to it meanwhile.

A quantized cache keeps a sequence's first and last positions in FP16 too. A cached prefix may lose these "exact ends".

Errors are measured against what quantizing costs anyway. A value that rounds the other way makes even two fresh
evaluations differ by a few hundredths of that. A random model favours no keys, so SmolLM2 shows what the last exact
rows are worth.
"""

import functools
import random

import numpy as np
import pytest

import syclama
from syclama.generation import Prompt, Sequence
from syclama.generation.core import EngineCore
from syclama.runtime import prompt_cache
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler
from tests.support.models import PROSE, random_tokens

TOKENS = random_tokens(1200)
CACHES = [("kv4", "kv2"), ("q4_0", "q4_0")]
HOST_BYTES = 64 << 20
# A prefix that has kept its exact ends may differ by this share of what quantizing costs.
SAME = 0.05
# This is the limit if its last positions were evaluated again, and saw quantized rows where exact ones had been.
REPAIRED = 0.25


class Server:
    """An engine core for one model and cache type, which can tell how accurate its answers are."""

    def __init__(self, model, cache, n_slots=2, n_ctx=8192, host_bytes=0):
        self.model = model
        self.cache = cache
        settings = ContextSettings.parse(
            n_ctx=n_ctx, type_k=cache[0], type_v=cache[1], n_ubatch=128, kv_exact=128, n_slots=n_slots
        )
        self.executor = ModelExecutor(model.device, plan_memory(model.device, model.network, settings))
        self.core = EngineCore(self.executor, host_bytes=host_bytes)

    def ask(self, prompt, max_tokens=8):
        sequence = new_sequence(prompt, max_tokens)
        self.core.run_to_end(sequence)
        return sequence

    def ask_small_things(self, count=40):
        for seed in range(100, 100 + count):
            self.ask(random_tokens(20, seed), 1)

    def error(self, sequence):
        """Return the distance of its logits from a fresh context's, as a share of theirs from an f16 cache's."""
        tokens = sequence.tokens[:-1]
        fresh = self.model.context(1024, *self.cache, 128, kv_exact=128).eval(tokens, all_logits=True)
        f16 = self.model.context(1024, n_ubatch=128).eval(tokens, all_logits=True)
        rows = slice(sequence.n_prompt - 1, None)
        # A short text is exact throughout, so FP16's rounding is all that it may differ by.
        cost = max(np.square(fresh[rows] - f16[rows]).sum(), 1e-4 * np.square(f16[rows]).sum())
        return np.square(np.stack(sequence.rows) - fresh[rows]).sum() / cost


def new_sequence(prompt, max_tokens):
    sequence = Sequence(Prompt(prompt), Sampler(temperature=0), max_tokens)
    sequence.rows = []
    sequence.on_token = lambda token, logits: sequence.rows.append(logits.copy())
    return sequence


def mean_kl(expected, found):
    expected = log_softmax(expected.astype(np.float64))
    found = log_softmax(found.astype(np.float64))
    return (np.exp(expected) * (expected - found)).sum(-1).mean()


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def model(family):
    return functools.cache(lambda name: syclama.load(family(name)[0]))


@pytest.mark.parametrize("cache", [*CACHES, ("q8_0", "f16")], ids="/".join)
def test_a_short_prefix_after_40_small_requests(model, cache):
    server = Server(model("llama3"), cache, n_slots=4)
    server.ask(TOKENS[:100], 1)
    server.ask_small_things()
    assert server.error(server.ask(TOKENS[:110])) < SAME


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
def test_a_long_prefix_after_40_small_requests_is_repaired_and_not_dropped(model, cache):
    server = Server(model("llama3"), cache)
    server.ask(TOKENS[:1000], 1)
    server.ask_small_things()
    sequence = server.ask(TOKENS[:1010])
    assert server.error(sequence) < REPAIRED
    assert 1010 - 256 <= sequence.n_cached <= 1010 - 128


def test_a_repaired_prefix_of_a_real_model_has_the_kl_of_a_fresh_one(smollm_gguf):
    smollm = syclama.load(smollm_gguf("f16"))
    prose = smollm.tokenize(PROSE.read_text(encoding="utf-8"))[:520]
    server = Server(smollm, ("kv4", "kv2"), n_slots=1, n_ctx=2048)
    server.ask(prose, 1)
    server.ask_small_things(12)
    sequence = server.ask(prose, 32)

    def logits_with(cache):
        context = smollm.context(1024, *cache, kv_exact=128)
        context.eval(prose[:-1])
        return context.eval(sequence.tokens[len(prose) - 1 : -1], all_logits=True)

    f16 = logits_with(("f16", "f16"))
    assert mean_kl(f16, np.stack(sequence.rows)) < 1.5 * mean_kl(f16, logits_with(server.cache))
    assert sequence.n_cached >= 384


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
@pytest.mark.parametrize("name", ["llama3", "gemma4", "qwen35"])
def test_with_host_memory_a_follow_up_reuses_nearly_all_after_40_small_requests(model, name, cache):
    server = Server(model(name), cache, host_bytes=HOST_BYTES)
    server.ask(TOKENS[:600], 1)
    server.ask_small_things()
    sequence = server.ask(TOKENS[:610])
    assert server.error(sequence) < SAME
    assert sequence.n_cached >= 590


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_a_state_that_cannot_go_back_is_evaluated_again_once_its_exact_ends_are_gone(model, name, cache):
    server = Server(model(name), cache, n_slots=1)
    server.ask(TOKENS[:400], 1)
    server.ask(random_tokens(700, 1), 1)
    assert server.error(server.ask(TOKENS[:410])) < SAME


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
@pytest.mark.parametrize("name", ["llama3", "gemma4", "qwen35"])
def test_the_next_turn_reuses_nearly_all(model, name, cache):
    server = Server(model(name), cache, n_slots=1)
    first = server.ask(TOKENS[:500])
    sequence = server.ask(first.tokens + TOKENS[500:520])
    assert server.error(sequence) < SAME
    assert sequence.n_cached >= 490


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
@pytest.mark.parametrize("on_host", [False, True], ids=["on the device", "on the host"])
@pytest.mark.parametrize(("shared", "limit"), [(100, SAME), (300, SAME), (830, REPAIRED)])
def test_a_prompt_that_diverges_early_from_a_longer_sequence(model, cache, on_host, shared, limit):
    server = Server(model("llama3"), cache, n_slots=1, host_bytes=HOST_BYTES if on_host else 0)
    server.ask(TOKENS + random_tokens(300, 1), 1)
    if on_host:
        server.core.cache.prefixes.evict_oldest()
        server.ask(random_tokens(900, 2), 1)  # This overwrites the pages that it had.
    sequence = server.ask([*TOKENS[:shared], 7, 8, 9])
    assert server.error(sequence) < limit
    assert shared - 300 <= sequence.n_cached < shared


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
def test_a_long_new_part_needs_nothing_evaluated_again(model, cache):
    server = Server(model("llama3"), cache, n_slots=1)
    server.ask(TOKENS, 1)
    sequence = server.ask(TOKENS[:448] + random_tokens(520, 1))
    assert server.error(sequence) < REPAIRED
    assert sequence.n_cached == 448


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
def test_a_random_mix_in_a_small_pool_with_shared_prefixes_and_preemption(model, cache):
    draw = random.Random(0)
    server = Server(model("llama3"), cache, n_slots=3, n_ctx=1280, host_bytes=HOST_BYTES)
    texts = [random_tokens(700, seed) for seed in range(3)]
    sequences = [new_sequence(draw.choice(texts)[: draw.randrange(20, 700)], draw.choice([8, 70])) for _ in range(16)]
    server.core.scheduler.waiting.extend(sequences)
    while server.core.busy:
        server.core.step()
    assert max(map(server.error, sequences)) < REPAIRED
    assert sum(sequence.n_cached for sequence in sequences) > 1000


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
def test_a_prompt_cache_that_was_saved_without_its_exact_ends_is_not_taken_for_exact(model, tmp_path, cache):
    first = Server(model("llama3"), cache)
    sequence = first.ask(TOKENS[:900], 1)
    first.ask_small_things()
    prompt_cache.save(tmp_path / "saved", first.executor, sequence.seq_id, TOKENS[:900], range(900))

    second = Server(model("llama3"), cache)
    saved = prompt_cache.PromptCache(tmp_path / "saved", second.executor.memory_plan)
    saved.load(second.executor.cache, "restored", 900)
    second.core.cache.keep_prefix("restored", TOKENS[:900])
    sequence = second.ask(TOKENS[:905])
    assert second.error(sequence) < REPAIRED
    assert 905 - 256 <= sequence.n_cached <= 905 - 128


@pytest.mark.parametrize("cache", [*CACHES, ("q8_0", "f16")], ids="/".join)
@pytest.mark.parametrize("length", [385, 400])
def test_a_prompt_cache_with_its_exact_ends_is_reused_whole(model, tmp_path, cache, length):
    options = {"n_ctx": 1024, "type_k": cache[0], "type_v": cache[1], "kv_exact": 128, "n_ubatch": 128}
    options |= {"prompt_cache": tmp_path / "saved", "max_tokens": 1}
    with syclama.LLM(model("llama3"), **options) as llm:
        llm.complete(TOKENS[:length])
    with syclama.LLM(model("llama3"), **options) as llm:
        assert llm.complete(TOKENS[:410]).usage.cached_tokens == length


@pytest.mark.parametrize("cache", CACHES, ids="/".join)
@pytest.mark.parametrize(("length", "limit"), [(200, SAME), (830, REPAIRED)])
@pytest.mark.filterwarnings("ignore:the context of")
def test_a_context_that_is_truncated_far_back(model, cache, length, limit):
    context = model("llama3").context(2048, *cache, 128, kv_exact=128)
    context.eval(TOKENS + random_tokens(300, 1))
    context.truncate(length)
    sequence = new_sequence(TOKENS[: length + 1], 8)
    sequence.tokens += TOKENS[length + 1 : length + 9]
    sequence.rows = context.eval(TOKENS[length : length + 8], all_logits=True)
    assert Server(model("llama3"), cache).error(sequence) < limit


def test_a_prompt_cache_without_exact_ends_is_evaluated_again_once_and_replaced(tiny, cli, tmp_path):
    prompt = PROSE.read_text(encoding="utf-8")[:900]
    flags = "run", "-m", tiny.path, "-p", prompt, "-n", 8, "--temp", 0, "-ctk", "q4_0", "-ctv", "q4_0"
    cached = *flags, "--prompt-cache", tmp_path / "saved"
    cli(*cached, "--kv-exact", 0)
    first = cli(*cached, "--kv-exact", 128)
    second = cli(*cached, "--kv-exact", 128)
    assert first.out == second.out == cli(*flags, "--kv-exact", 128).out
    assert "prompt cache: 0 of its" in first.err and "tokens saved" in first.err
    assert "prompt cache: 0 of its" not in second.err and "tokens restored" in second.err
