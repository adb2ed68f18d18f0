"""A context evaluates, truncates and generates with the results of transformers and of a fresh context."""

import itertools
import sys

import numpy as np
import pytest

import syclama
from syclama.runtime import executor
from syclama.runtime.kv_cache import device_store, manager
from tests.support.models import edited_copy, greedy, random_tokens, transformers_logits, worst_nmse

BOUND = 5e-5  # The cache is f16.
PROMPT = random_tokens(20)


def assert_holds(context, reference, tokens, positions=None):
    """Check that the context lists `tokens`, and that its cache gives one more token the right logits."""
    assert context.tokens == tokens
    positions = list(range(len(tokens)) if positions is None else positions)
    expected = transformers_logits(reference, [*tokens, 7], [*positions, positions[-1] + 1 if positions else 0])
    assert worst_nmse(context.eval([7]), expected[-1]) < BOUND


@pytest.mark.parametrize(
    "sizes", [[140], [1] * 140, range(2, 34), [2700]], ids=["one-batch", "token-by-token", "2-to-33", "2700"]
)
def test_batches_of_any_size(tiny, sizes):
    tokens = random_tokens(sum(sizes))
    context = tiny.model.context(len(tokens), n_ubatch=max(sizes))
    pieces = np.split(tokens, np.cumsum(sizes)[:-1])
    logits = np.concatenate([context.eval(piece, all_logits=True) for piece in pieces])
    assert context.plans[-1].spec.n_queries == sizes[-1]
    assert logits.dtype == np.float32
    assert worst_nmse(logits, transformers_logits(tiny.reference, tokens)) < BOUND


@pytest.mark.parametrize("n_ubatch", [1, 33, 99, 100, 512])
def test_a_prompt_is_cut_into_batches(tiny, n_ubatch):
    tokens = random_tokens(100)
    context = tiny.model.context(200, n_ubatch=n_ubatch)
    expected = transformers_logits(tiny.reference, tokens * 2)
    assert worst_nmse(context.eval(tokens), expected[99]) < BOUND
    assert worst_nmse(context.eval(tokens, all_logits=True), expected[100:]) < BOUND


@pytest.mark.parametrize(
    ("attn", "cache", "paths"),
    [
        ("tiled", "f16", {"tiled", "split"}),
        ("fused", "f16", {"fused", "split"}),
        ("chunked", "q8_0", {"chunked", "split"}),
        ("onednn", "q8_0", {"tiled", "fused", "split"}),
    ],
)
def test_ten_turns_give_the_logits_of_a_fresh_context(tiny, attn, cache, paths):
    def fresh():
        return tiny.model.context(2048, cache, cache, attn=attn, workspace_mib=2 if attn == "chunked" else 256)

    context = fresh()
    for turn in range(10):
        list(context.generate(random_tokens(70 + turn, seed=turn), max_tokens=5, seed=turn))
        history = context.tokens
        question = random_tokens(50, seed=100 + turn)
        expected = fresh().eval(history + question, all_logits=True)[len(history) :]
        # Batches of other sizes round a few of the cache's values the other way.
        assert worst_nmse(context.eval(question, all_logits=True), expected) < (1e-5 if cache == "f16" else 5e-4)
    assert {plan.path for plan in context.plans} == paths

    for turn in range(10):
        prompt = random_tokens(1100 - 120 * turn, seed=turn)
        context.truncate(0)
        np.testing.assert_array_equal(context.eval(prompt), fresh().eval(prompt))


@pytest.mark.parametrize(
    "positions",
    [[*range(30), *range(500, 530), 3000], list(range(1000, 1061)), [5] * 30 + list(range(31, 0, -1))],
    ids=["gaps", "offset", "unordered"],
)
def test_positions_are_what_rope_sees(tiny, positions):
    tokens = random_tokens(61)
    context = tiny.model.context(64, n_ubatch=40)
    logits = context.eval(tokens, all_logits=True, positions=np.array(positions))
    assert worst_nmse(logits, transformers_logits(tiny.reference, tokens, positions)) < BOUND
    assert_holds(context, tiny.reference, tokens, positions)
    context.truncate(35)
    assert_holds(context, tiny.reference, tokens[:35], positions[:35])


@pytest.mark.parametrize("kept", [0, 1, 63, 64, 65, 199, 200])
def test_truncating_frees_the_rest(tiny, kept):
    first = random_tokens(200)
    second = random_tokens(200 - kept, seed=1)
    context = tiny.model.context(201)
    context.eval(first)
    context.truncate(kept)
    if second:
        context.eval(second)
    assert_holds(context, tiny.reference, first[:kept] + second)


def test_two_contexts_share_a_model(tiny):
    texts = [random_tokens(120, seed) for seed in (1, 2)]
    contexts = [tiny.model.context(128), tiny.model.context(256, n_ubatch=16)]
    for start in range(0, 120, 40):
        for context, tokens in zip(contexts, texts, strict=True):
            context.eval(tokens[start : start + 40])
    for context, tokens in zip(contexts, texts, strict=True):
        assert_holds(context, tiny.reference, tokens)


def test_a_context_outlives_its_model_and_shares_nothing_with_its_caller(tiny):
    context = syclama.load(tiny.path).context(64)
    prompt = list(PROMPT)
    logits = context.eval(prompt)
    prompt.clear()
    context.tokens.clear()
    assert_holds(context, tiny.reference, PROMPT)
    assert worst_nmse(logits, transformers_logits(tiny.reference, PROMPT)[-1]) < BOUND


def test_a_context_past_the_training_length_works_with_a_warning(tiny_llama):
    path, reference = tiny_llama(max_position_embeddings=64)
    tokens = random_tokens(100)
    with pytest.warns(UserWarning, match="128 tokens is longer than the 64") as caught:
        context = syclama.load(path).context(128)
    assert [warning.filename for warning in caught] == [__file__]
    context.eval(tokens)
    assert_holds(context, reference, tokens)


def test_generation_continues_after_the_last_token_yielded(tiny):
    expected = greedy(tiny.reference, PROMPT, 12)
    context = tiny.model.context(64)
    assert list(context.generate(PROMPT, max_tokens=0)) == []
    assert list(itertools.islice(context.generate([], temperature=0), 5)) == expected[:5]
    assert list(context.generate([], max_tokens=4, temperature=0)) == expected[5:9]
    assert list(context.generate(expected[9:10], max_tokens=2, temperature=0)) == expected[10:]
    logits = context.eval([3, 4], all_logits=True)
    assert worst_nmse(logits, transformers_logits(tiny.reference, [*PROMPT, *expected, 3, 4])[-2:]) < BOUND


def test_a_generator_follows_changes_made_between_its_tokens(tiny):
    context = tiny.model.context(64)
    tokens = context.generate(PROMPT, temperature=0)
    next(tokens)
    context.truncate(10)
    assert [next(tokens), next(tokens)] == greedy(tiny.reference, PROMPT[:10], 2)
    context.truncate(0)
    with pytest.raises(syclama.Error, match="nothing to continue from"):
        next(tokens)


def test_a_seed_fixes_the_sample(tiny):
    def sample(seed):
        return list(tiny.model.context(64).generate(PROMPT, max_tokens=16, seed=seed))

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)


@pytest.mark.parametrize("room", [0, 1, 6])
def test_generation_stops_when_the_context_is_full(tiny, room):
    context = tiny.model.context(len(PROMPT) + room)
    expected = greedy(tiny.reference, PROMPT, room)
    assert list(context.generate(PROMPT, temperature=0)) == expected
    assert list(context.generate([])) == []
    assert context.tokens == PROMPT + expected


def test_generation_stops_before_an_end_token(tiny, tmp_path):
    *expected, end = greedy(tiny.reference, PROMPT, 4)
    path = edited_copy(tiny.path, tmp_path / "ending.gguf", {"tokenizer.ggml.eos_token_id": end})
    context = syclama.load(path).context(64)
    assert list(context.generate(PROMPT, temperature=0)) == expected
    assert_holds(context, tiny.reference, PROMPT + expected)


def interrupted_at(line, action):
    """Run `action` with Ctrl-C before the `line`-th line of the traced files. Return False if it ended before that."""
    files = {syclama.context.__file__, executor.__file__, manager.__file__, device_store.__file__}
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_an_interrupt_at_any_line_leaves_the_context_consistent(tiny):
    earlier = random_tokens(60)
    prompt = random_tokens(8, seed=1)
    positions = [*range(59), *range(200, 212)]
    whole = earlier + prompt + greedy(tiny.reference, earlier + prompt, 3, positions)
    expected = transformers_logits(tiny.reference, whole, positions)
    context = tiny.model.context(128, n_ubatch=4)
    lengths = set()
    context.eval(earlier, positions=positions[:60])
    for line in itertools.count():
        if not interrupted_at(line, lambda: list(context.generate(prompt, max_tokens=2, temperature=0))):
            break
        length = len(context.tokens)
        lengths.add(length)
        assert context.tokens == whole[:length]
        assert worst_nmse(context.eval(whole[length:], all_logits=True), expected[length:]) < BOUND
        context.truncate(len(earlier))
    assert lengths == {60, 64, 68, 69, 70}  # Whole batches are appended, and then whole tokens.


@pytest.mark.parametrize("count", [500, 3000], ids=["one-batch", "several"])
def test_a_path_that_cannot_take_the_prompt_refuses_all_of_it(tiny, count):
    context = tiny.model.context(4096, attn="fused", workspace_mib=1)
    accepted = list(PROMPT)
    context.eval(PROMPT)
    with pytest.raises(syclama.Error, match=r"fused cannot run: .* over the budget of 1\.0 MiB"):
        while True:
            context.eval(random_tokens(count))
            accepted += random_tokens(count)
    assert_holds(context, tiny.reference, accepted)


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda c: c.eval([1] * 45), "45 tokens, and the context holds 64, of which 20 are in use"),
        (lambda c: c.generate([1] * 45), "45 tokens, and the context holds 64"),
        (lambda c: c.eval([]), "no tokens"),
        (lambda c: c.eval("text"), "not str"),
        (lambda c: c.eval(5), "not int"),
        (lambda c: c.eval([1, 1280]), "0 to 1279, not 1280"),
        (lambda c: c.eval([-1]), "not -1"),
        (lambda c: c.eval([1.5]), "whole number, not 1.5"),
        (lambda c: c.eval([1, 2], positions=[0]), "2 tokens but 1 positions"),
        (lambda c: c.eval([1], positions=[2**31]), "not 2147483648"),
        (lambda c: c.truncate(21), "0 to 20, not 21"),
        (lambda c: c.truncate(-1), "0 to 20, not -1"),
        (lambda c: c.generate([1], max_tokens=-1), "max_tokens"),
        (lambda c: c.generate([1], temperature=-1), "temperature"),
    ],
)
def test_a_refused_call_changes_nothing(tiny, call, fault):
    context = tiny.model.context(64)
    context.eval(PROMPT)
    with pytest.raises(syclama.Error, match=fault):
        call(context)
    assert_holds(context, tiny.reference, PROMPT)


def test_positions_do_not_wrap_around(tiny):
    context = tiny.model.context(64)
    context.eval([1], positions=[2**31 - 1])
    with pytest.raises(syclama.Error, match=r"last position .* not 2147483648"):
        context.eval([2])
    assert context.tokens == [1]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"n_ctx": 0}, "context size"),
        ({"n_ubatch": 0}, "batch size"),
        ({"type_k": "q4_k"}, "'q4_k' is not a cache type"),
        ({"attn": "flash"}, "'flash' is not an attention path"),
        ({"workspace_mib": float("nan")}, "workspace"),
        ({"attn": "chunked", "workspace_mib": 0}, "over the budget of 0 bytes"),
        ({"n_ctx": 1 << 30}, "not enough memory"),
    ],
)
def test_bad_settings_are_named(tiny, settings, fault):
    with pytest.raises(syclama.Error, match=fault):
        tiny.model.context(**settings)
