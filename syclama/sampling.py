"""Choosing the next token from logits, with llama.cpp's samplers in llama.cpp's order."""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from sycl_backend.errors import Error
from syclama.checks import whole_numbers
from syclama.dry import BreakersOf, DryPenalty
from syclama.options import SamplingOptions, checked

# Logits are dealt into this many groups, whose maxima bound the k-th largest logit from below.
_GROUPS = 1024


class Sampler:
    """Top-k, top-p and min-p filter the model's own distribution, and temperature then reshapes what is left.

    A temperature of 0 is greedy. `top_k=0`, `top_p=1` and `min_p=0` turn those filters off. A seed of None or -1 is
    a random one. Before all that, `logit_bias` is added, and the last `repeat_last_n` tokens (-1: all) are penalized,
    and so are repeated passages.
    """

    def __init__(self, *, breakers_of: BreakersOf = lambda texts: (), **given: Unpack[SamplingOptions]) -> None:
        asked = checked(SamplingOptions, given)
        self.temperature, self.top_k, self.top_p, self.min_p = (
            asked[n] for n in ("temperature", "top_k", "top_p", "min_p")
        )
        self._penalties = asked["repeat_penalty"], asked["presence_penalty"], asked["frequency_penalty"]
        self._repeat_last_n = asked["repeat_last_n"]
        self.penalizes = self._penalties != (1, 0, 0) and self._repeat_last_n != 0
        is_dry = asked["dry_multiplier"] and asked["dry_base"] >= 1 and asked["dry_penalty_last_n"]
        self._repeats = DryPenalty(asked, breakers_of(asked["dry_sequence_breakers"])) if is_dry else None
        biases = asked["logit_bias"] or {}
        self._biased, self._biases = np.array(list(biases), np.int64), np.array(list(biases.values()), np.float32)
        self._random = np.random.default_rng(None if asked["seed"] == -1 else asked["seed"])
        self._history: Sequence[int] = ()
        self._counted, self._counts = range(0), np.zeros(0, np.int32)  # a stretch of the history, and its tokens

    def check_vocabulary(self, n_vocab: int) -> None:
        whole_numbers("biased token", self._biased, n_vocab - 1)

    def _recent(self, history: Sequence[int], n_vocab: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens to penalize, and how often each came. Only what changed since the last call is counted."""
        start = 0 if self._repeat_last_n < 0 else max(0, len(history) - self._repeat_last_n)
        if history is not self._history or not start <= self._counted.stop <= len(history):
            self._history, self._counted, self._counts = history, range(start, start), np.zeros(n_vocab, np.int32)
        np.add.at(self._counts, np.array(history[self._counted.stop :], np.int64), 1)
        np.subtract.at(self._counts, np.array(history[self._counted.start : start], np.int64), 1)
        self._counted, tokens = range(start, len(history)), np.flatnonzero(self._counts != 0)
        return tokens, self._counts[tokens]

    def _adjusted(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        penalizes = self.penalizes and len(history)
        if not penalizes and not self._biased.size and not self._repeats:
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if penalizes:
            repeat, presence, frequency = self._penalties
            tokens, counts = self._recent(history, len(logits))
            own = logits[tokens]
            logits[tokens] = np.where(own > 0, own / repeat, own * repeat) - presence - frequency * counts
        if self._repeats and len(history):
            self._repeats.penalize(logits, history)
        return logits

    def sample(self, logits: np.ndarray, history: Sequence[int] = ()) -> int:
        """The token after `history`, from logits that are left unchanged. A logit of minus infinity is never chosen.

        A list that was the last call's `history` may only have grown since.
        """
        if logits.ndim != 1 or logits.size == 0:
            raise Error(f"the logits have shape {logits.shape}, and should be one row")
        logits = self._adjusted(logits, history)
        # argmax stops at the first NaN, so checking its result checks the whole row.
        best = int(logits.argmax())
        if logits[best] == -math.inf and self._biased.size:
            raise Error("the logit bias rules out every token that could come next")
        if not math.isfinite(logits[best]):
            raise Error(f"the logits hold {logits[best]}, so no token can be chosen; the model file may be damaged")
        if self.temperature == 0:
            return best

        tokens = _largest(logits, self.top_k) if 0 < self.top_k < logits.size else np.arange(logits.size)
        scores = logits[tokens].astype(np.float64) - float(logits[best])
        kept = self._filter(np.exp(scores))
        with np.errstate(over="ignore"):
            cumulative = np.exp(scores[kept] / self.temperature).cumsum()
        return int(tokens[kept[cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")]])

    def _filter(self, weights: np.ndarray) -> np.ndarray:
        """The indices that pass top-p and min-p, given probabilities relative to the largest."""
        # Each filter keeps a run of the likeliest tokens, so min-p can go first and leave few to sort, as long as
        # top-p still measures against the mass of all.
        kept = np.flatnonzero(weights >= self.min_p)
        if self.top_p == 1:
            return kept
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        return kept[: weights[kept].cumsum().searchsorted(self.top_p * weights.sum()) + 1]


def log_probabilities(logits: np.ndarray, token: int, n_top_logprobs: int) -> list[tuple[int, float]]:
    """The model's own, before any sampler: first that of `token`, and then those of the `n_top_logprobs` likeliest."""
    top = logits.max()
    total = top + math.log(np.exp(logits - top).sum(dtype=np.float64))
    best = _largest(logits, min(n_top_logprobs, logits.size)).tolist() if n_top_logprobs else []
    return [(each, max(float(logits[each] - total), -9999.0)) for each in (token, *best)]


def _largest(logits: np.ndarray, k: int) -> np.ndarray:
    """The indices of the k largest logits, largest first. Partitioning a whole vocabulary is several times slower."""
    bounds = logits
    if k <= _GROUPS <= logits.size:
        bounds = logits[: logits.size // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    candidates = np.flatnonzero(logits >= np.partition(bounds, -k)[-k])
    return candidates[np.argsort(-logits[candidates], kind="stable")[:k]]
