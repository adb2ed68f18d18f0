"""These test exact ends and the centred cache types through the public API.

"Exact ends" are a sequence's first and last positions, which a quantized cache keeps in FP16 too. The "centred" types,
kv4, kv3 and kv2, quantize each page around its mean. The operation suite compares their kernels with float64.
"""

import gc
import json

import numpy as np
import pytest

import syclama
from graphs.tuning import centred, reference
from tests.support.models import random_tokens

RNG = np.random.default_rng(0)
K, V = RNG.standard_normal((2, 700, 2, 64), np.float32) + RNG.normal(0, 2, (2, 1, 2, 64)).astype(np.float32)
Q = RNG.standard_normal((700, 4, 64), np.float32)
TOKENS = random_tokens(600)
CACHES = [("q4_0", "q4_0", 100), ("kv4", "kv3", 128), ("kv3", "kv2", 0)]


def nmse(got, want):
    return np.square(got - want).sum() / np.square(want).sum()


def new_cache(type_k, type_v, exact, capacity=4096):
    return syclama.KVCache(2, 64, capacity, type_k, type_v, kv_exact=exact)


def attended(cache, first, end, seq=0):
    cache.append(K[first:end], V[first:end], seq)
    return syclama.attention(Q[first:end], cache, seq)


@pytest.mark.parametrize("setting", CACHES, ids=str)
def test_batches_drafts_and_other_sequences_change_nothing(setting):
    whole = attended(new_cache(*setting), 0, 700)
    cache = new_cache(*setting, 8192)
    pieces = []
    for first in range(0, 700, 50):
        cache.append(V[:90], K[:90])
        other = f"other {first}"
        cache.append(V[:300], K[:300], other)
        cache.truncate(first)
        fork = f"fork {first}"
        cache.fork(0, fork)
        cache.append(V[:7], K[:7], fork)
        pieces += [attended(cache, first, first + 49), attended(cache, first + 49, first + 50)]
        cache.free(other)
    assert nmse(np.concatenate(pieces), whole) < 1e-7 < nmse(whole, reference.attention(Q, K, V)[0]) / 100


@pytest.mark.parametrize("setting", CACHES, ids=str)
def test_going_far_back_takes_rows_from_their_quantized_form_and_memory_follows_the_latest_append(setting):
    cache = new_cache(*setting)
    exact = reference.attention(Q[200:300], K[:300], V[:300])[0]
    empty = cache.nbytes
    cache.append(*(np.concatenate([side] * 5) for side in (K, V)))
    long = cache.nbytes
    cache.append(K[:1], V[:1])
    assert cache.nbytes - empty < (long - empty) / 4
    cache.truncate(300)
    assert 1e-4 < nmse(syclama.attention(Q[200:300], cache), exact) < 0.1
    cache.truncate(290)
    assert nmse(attended(cache, 290, 300), exact[90:]) < 0.1


@pytest.mark.parametrize(("bits", "lloyd_max"), [(4, 0.0095), (3, 0.0345), (2, 0.1175)])
def test_a_centred_type_keeps_its_bits_and_is_near_the_best_levels_for_normal_values(bits, lloyd_max):
    for size in (64, 96, 128):
        sizes = [syclama.KVCache(2, size, n, f"kv{bits}", f"kv{bits}", page_size=16).nbytes for n in (4096, 8192)]
        assert 8 * (sizes[1] - sizes[0]) / (4096 * 2 * 2 * size) <= bits + 0.5
    cache = new_cache("f16", f"kv{bits}", 0)
    cache.append(K[:256], V[:256])
    one_key_each = np.where(np.eye(128, 256), 0, -np.inf)[None]
    kept = syclama.attention(Q[:128, :2], cache, bias=one_key_each, causal=False)
    # Keeping each row's product with itself costs this much beside least squares.
    # kv2's trellis beats any fixed levels.
    assert np.square(kept - V[:128]).mean() < (0.85 if bits == 2 else 1.1) * lloyd_max / (1 - lloyd_max)
    groups = reference.rotate(V[:128], "v", "kv4").astype(np.float16).astype(np.float64).reshape(2, 64, 2, 64)
    expected = reference.rotate(centred.values_of(*centred.quantize(groups, bits), bits), "v", "kv4")
    assert np.median(np.abs(kept - expected.reshape(kept.shape))) < 1e-3


def test_a_row_of_almost_nothing_stays_so_beside_a_large_centre():
    """SmolLM2-1.7B parks most of its attention on such rows, far from both ends."""
    cache = new_cache("f16", "kv2", 0)
    values = V[:128].copy()
    values[36] = 0.01 * RNG.standard_normal((2, 64))
    cache.append(K[:128], values)
    only = np.where(np.arange(128) == 36, 0, -np.inf)[None, None]
    assert nmse(syclama.attention(Q[:1, :2], cache, bias=only)[0], values[36]) < 0.2


@pytest.mark.parametrize(("size", "fault"), [(32, "head size of 64 or more"), (80, "divisible by 32")])
def test_a_head_that_a_centred_type_cannot_hold(size, fault):
    with pytest.raises(syclama.Error, match=fault):
        syclama.KVCache(2, size, 64, "KV4")


def in_pieces(context, size, tokens=TOKENS):
    return np.concatenate([context.eval(tokens[i : i + size], all_logits=True) for i in range(0, len(tokens), size)])


@pytest.mark.parametrize("name", ["llama3", "gemma4", "gpt-oss", "qwen35"])
def test_a_model_is_exact_at_first_and_then_the_same_in_any_batches(family, name):
    model = syclama.load(family(name)[0])
    f16 = in_pieces(model.context(600), 600)
    whole, pieces = (in_pieces(model.context(600, "kv4", "kv3", n, kv_exact=128), n) for n in (600, 37))
    assert np.median(np.abs(whole - f16)[:255]) < np.median(np.abs(whole - f16)[255:]) / 20
    # A value that rounds the other way shows, so the difference is compared with what quantizing costs.
    assert nmse(pieces, whole) < nmse(whole, f16) / 20 and nmse(whole, f16) < 0.05


@pytest.mark.parametrize("name", ["llama3", "gemma4"])
@pytest.mark.parametrize("setting", CACHES[:2], ids=str)
def test_a_saved_context_goes_on_as_it_would_have(family, tmp_path, name, setting):
    model = syclama.load(family(name)[0])
    *types, exact = setting
    context = model.context(600, *types, kv_exact=exact)
    path = tmp_path / "saved"
    context.eval(TOKENS[:410])
    context.save(path)
    expected = in_pieces(context, 95, TOKENS[410:])
    for n_exact, bound in ((exact, 1e-10), (0, 0.1), (300, 0.1)):
        restored = model.context(600, *types, kv_exact=n_exact)
        restored.restore(path)
        assert nmse(in_pieces(restored, 95, TOKENS[410:]), expected) < bound
    again = model.context(600, *types, kv_exact=exact)
    again.eval(TOKENS[::-1])
    again.restore(path)
    again.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_clients_and_drafts_get_the_text_that_they_get_alone(tiny):
    prompts = [(TOKENS[first : first + 40] * 9)[: 230 + first] for first in (0, 20, 50, 90)]
    options = {"type_k": "kv4", "type_v": "kv3", "kv_exact": 64, "n_ctx": 2048, "temperature": 0, "max_tokens": 40}
    with syclama.LLM(tiny.model, n_parallel=1, ignore_eos=True, **options) as llm:
        alone = [llm.complete(prompt).tokens for prompt in prompts]
    with syclama.LLM(tiny.model, n_parallel=3, n_ubatch=64, spec_type="ngram", ignore_eos=True, **options) as llm:
        assert [reply.tokens for reply in llm.complete(prompts)] == alone
        assert llm.complete(prompts[0]).usage.cached_tokens == 229


def test_exact_ends_are_dropped_to_fit_unless_they_were_asked_for(tiny, cli, caplog, monkeypatch):
    def planned(n_ctx, *flags):
        caplog.clear()
        figures = json.loads(
            cli("plan", "-m", tiny.path, "-c", n_ctx, "-ctk", "q8_0", "-ctv", "kv4", "--json", *flags).out
        )
        return figures["kv_exact"], "".join(caplog.messages)

    assert planned(4096) == planned(1024, "--kv-exact", 128) == (128, "")
    exact, notice = planned(1024)
    assert exact == 0 and "exact ends are off" in notice and "more than an f16 cache" in notice

    gc.collect()
    device = tiny.model.device
    sizes = {}
    for exact in (0, 128):
        figures = json.loads(
            cli("plan", "-m", tiny.path, "-ctk", "kv4", "-ctv", "q8_0", "--kv-exact", exact, "--json").out
        )
        before = device.allocated_bytes
        context = tiny.model.context(4096, "kv4", "q8_0", kv_exact=exact)
        context.eval(TOKENS)
        context.truncate(70)
        context.eval(TOKENS[:3])
        sizes[exact] = figures["kv_bytes"] + figures["workspace_bytes"]
        assert device.allocated_bytes - before == sizes[exact]
        del context
        gc.collect()
    monkeypatch.setattr(type(device), "free_bytes", lambda self: sizes[128] - 1)
    context = tiny.model.context(4096, "kv4", "q8_0")
    context.eval([1])
    assert "would not fit in memory" in caplog.messages[-1] and "first 4" not in str(context.plans[-1])
    with pytest.raises(syclama.Error, match="the largest context"):
        tiny.model.context(4096, "kv4", "q8_0", kv_exact=128)
