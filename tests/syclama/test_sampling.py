"""The samplers, against the distributions that they should give."""

import numpy as np
import pytest

from sycl_backend.errors import Error
from syclama.sampling import Sampler

DRAWS = 3000
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}


def reference_distribution(logits, temperature, top_k, top_p, min_p):
    """The filters of `transformers`, chained in llama.cpp's order."""
    import torch
    import transformers

    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        transformers.TemperatureLogitsWarper(temperature),
    ):
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


def draw(sampler, logits, count):
    return [sampler.sample(logits) for _ in range(count)]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        OFF,
        OFF | {"temperature": 0.4},
        OFF | {"top_k": 5},
        OFF | {"top_k": 1000},
        OFF | {"top_k": 6, "top_p": 0.7},
        OFF | {"top_p": 0.6, "temperature": 5.0},
        OFF | {"min_p": 0.3, "temperature": 5.0},
        OFF | {"top_p": 0.7, "min_p": 0.25},
    ],
)
def test_distribution(settings):
    logits = np.random.default_rng(0).permutation(np.linspace(3, -3, 48, dtype=np.float32))
    expected = DRAWS * reference_distribution(logits, **settings)
    counts = np.bincount(draw(Sampler(**settings, seed=1), logits, DRAWS), minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("layout", ["random", "rising", "strided"])
def test_top_k_of_a_large_vocabulary(layout):
    logits = np.random.default_rng(0).standard_normal(50257, np.float32)
    if layout == "rising":
        logits.sort()
    elif layout == "strided":
        logits[::1024] += 10
    before = logits.copy()
    sampler = Sampler(**OFF | {"top_k": 20, "temperature": 100.0}, seed=0)
    assert set(draw(sampler, logits, 400)) == set(np.argsort(logits)[-20:])
    np.testing.assert_array_equal(logits, before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(settings):
    logits = np.array([1.0, 1.5, -np.inf, 1.4], np.float32)
    assert set(draw(Sampler(**OFF | settings, seed=0), logits, 50)) == {1}


def test_masked_tokens_are_never_chosen():
    logits = np.full(4096, -np.inf, np.float32)
    logits[[7, 4000]] = 3e38
    assert set(draw(Sampler(**OFF | {"top_k": 40}, seed=0), logits, 50)) == {7, 4000}


def test_seeds():
    def run(seed):
        return draw(Sampler(seed=seed), np.zeros(32, np.float32), 30)

    assert run(5) == run(np.int64(5)) != run(6)
    assert run(None) != run(None)
    assert run(-1) != run(-1)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-0.1, np.nan, np.inf, "1"]),
        ("top_k", [-1, 2.5, None]),
        ("top_p", [-0.1, 1.1, np.nan]),
        ("min_p", [-0.1, 1.1]),
        ("seed", [-2, 0.5]),
    ],
)
def test_bad_settings(name, values):
    for value in values:
        with pytest.raises(Error, match=name.replace("_", "-")):
            Sampler(**{name: value})


@pytest.mark.parametrize("logits", [[5.0, np.nan], [0.0, np.inf], [-np.inf], [], [[1.0]]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_bad_logits(logits, temperature):
    with pytest.raises(Error, match="the logits"):
        Sampler(temperature=temperature).sample(np.array(logits, np.float32))


def test_penalties_and_bias_equal_their_definitions():
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    logits = np.random.default_rng(0).standard_normal(12).astype(np.float32)
    history = [11, 3, 3, 5, 7, 3, 0]
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([history[1:]]), torch.tensor(logits[None]))[0].numpy()
    counts = np.bincount(history[1:], minlength=12)
    expected += 2 * (np.arange(12) == 9) - 0.5 * (counts > 0) - 0.25 * counts
    penalties = {"repeat_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25, "repeat_last_n": 6}
    sampler = Sampler(**OFF, seed=0, logit_bias={9: 2}, **penalties)
    drawn = np.bincount([sampler.sample(logits, history) for _ in range(8000)], minlength=12) / 8000
    assert np.abs(drawn - np.exp(expected) / np.exp(expected).sum()).max() < 0.015


def test_generate_takes_penalties_and_a_bias(tiny):
    def generated(**options):
        return list(tiny.model.context(64).generate([5], 20, temperature=0, logit_bias={7: 50}, **options))

    assert generated() == [7] * 20
    assert generated(frequency_penalty=20).count(7) == 3
    assert generated(presence_penalty=99, repeat_last_n=9).count(7) == 2
