"""The DRY sampler."""

import numpy as np
import pytest

import syclama
from syclama.dry import DryPenalty
from syclama.options import SamplingOptions
from tests.support.llama_cpp import llama_cpp_completion


def by_definition(history, last_n, allowed, breakers):
    window = history[-last_n:] if last_n > 0 else history
    ends = [
        (at, at + len(run)) for run in breakers for at in range(len(window)) if tuple(window[at:][: len(run)]) == run
    ]
    most = len(window) - max(ends, default=(0, 0))[1]
    penalties = np.zeros(5)
    for at, token in enumerate(window):
        for length in range(allowed, min(at, most) + 1):
            if window[at - length : at] == window[-length:] and (token,) not in breakers:
                penalties[token] = max(penalties[token], 0.8 * 1.75 ** (length - allowed))
    return penalties


@pytest.mark.parametrize(("last_n", "allowed", "breakers"), [(-1, 2, ()), (20, 1, {(4,)}), (-1, 3, {(4,), (1, 2, 3)})])
def test_penalties_follow_the_definition_as_a_text_grows(last_n, allowed, breakers):
    rng = np.random.default_rng(0)
    asked = {"dry_penalty_last_n": last_n, "dry_allowed_length": allowed}
    repeats = DryPenalty(SamplingOptions.from_keywords(asked | {"dry_multiplier": 0.8}), breakers)
    history = [0, 1, 0, 1, 0]
    for step in range(150):
        history += [history[-7 % len(history)] if rng.random() < 0.8 else int(rng.integers(5))] * (1 + (step == 60))
        repeats.penalize(logits := np.zeros(5, np.float32), history)
        np.testing.assert_allclose(-logits, by_definition(history, last_n, allowed, breakers), 1e-5)


def test_an_endless_repeat_keeps_the_logits_finite():
    repeats = DryPenalty(SamplingOptions.from_keywords({"dry_multiplier": 1e6, "dry_base": 9}), {(4,)})
    repeats.penalize(logits := np.zeros(5, np.float32), [1] * 100_000)
    assert np.isfinite(logits).all() and logits[1] < -1e20


@pytest.mark.parametrize("breakers", [[], ["e, b"]])
def test_smollm_leaves_a_loop_as_in_llama_cpp(cli, llama_cpp, smollm_gguf, breakers):
    path = smollm_gguf("f16")
    prompt = "Colours: red, green, blue, black, red, green, blue, black, red, green,"
    flags = ["-n", "16", "--temp", "0", "-c", "64", "--dry-multiplier", "0.8"]
    flags += [word for text in breakers for word in ("--dry-sequence-breaker", text)]
    ours = cli("run", "-m", path, "-p", prompt, *flags).out
    assert ours == llama_cpp_completion(llama_cpp, path, prompt, *flags)
    model = syclama.load(path)
    given = {"dry_sequence_breakers": breakers} if breakers else {}
    texts = [
        model.detokenize([*model.context(64).generate(model.tokenize(prompt), 16, 0, dry_multiplier=factor, **given)])
        for factor in (0.8, 0)
    ]
    assert ours == texts[0] != texts[1]
