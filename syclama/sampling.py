"""Choosing the next token from logits, with llama.cpp's samplers in llama.cpp's order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sycl_backend.errors import Error
from syclama.checks import whole_numbers
from syclama.dry import BreakersOf, DryPenalty
from syclama.options import SamplingOptions

_N_GROUPS = 1024
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.


class Sampler:
    """Samples the tokens of one sequence.

    First `logit_bias` is added, and recent tokens and repeated passages are penalized. Top-k, top-p and min-p then
    filter that distribution, and the temperature reshapes what is left. A temperature of 0 is greedy.
    """

    def __init__(
        self, options: SamplingOptions | None = None, breakers_of: BreakersOf = lambda texts: (), **keywords: Any
    ) -> None:
        """The `keywords` replace fields of `options`. `breakers_of` tokenizes the DRY sampler's sequence breakers."""
        options = (options or SamplingOptions()).with_keywords(keywords)
        self.options = options
        penalties = (options.repeat_penalty, options.presence_penalty, options.frequency_penalty)
        self._has_penalties = penalties != (1, 0, 0) and options.repeat_last_n != 0
        self._dry: DryPenalty | None = None
        if options.dry_multiplier and options.dry_base >= 1 and options.dry_penalty_last_n:
            self._dry = DryPenalty(options, breakers_of(options.dry_sequence_breakers))
        biases = options.logit_bias or {}
        self._biased_tokens = np.array(list(biases), np.int64)
        self._biases = np.array(list(biases.values()), np.float32)
        self._random = np.random.default_rng(None if options.seed == -1 else options.seed)
        # `_counts` says how often each token occurs in the `_counted` positions of `_history`.
        self._history: Sequence[int] = ()
        self._counted = range(0)
        self._counts = np.zeros(0, np.int32)

    def check_vocabulary(self, n_vocab: int) -> None:
        whole_numbers("biased token", self._biased_tokens, n_vocab - 1)

    def sample(self, logits: np.ndarray, history: Sequence[int] = ()) -> int:
        """Return the token after `history`, from float32 `logits` of shape [n_vocab], which are left unchanged.

        If `history` is the same list as in the last call, it may only have grown since.
        """
        if logits.ndim != 1 or logits.size == 0:
            raise Error(f"the logits have shape {logits.shape}, and should be one row")
        logits = self._penalized(logits, history)
        # argmax stops at the first NaN, so checking its result checks the whole row.
        best = int(logits.argmax())
        if logits[best] == -math.inf and self._biased_tokens.size:
            raise Error("the logit bias rules out every token that could come next")
        if not math.isfinite(logits[best]):
            raise Error(f"the logits hold {logits[best]}, so no token can be chosen; the model file may be damaged")
        if self.options.temperature == 0:
            return best

        top_k = self.options.top_k
        tokens = _top_k(logits, top_k) if 0 < top_k < logits.size else np.arange(logits.size)
        scores = logits[tokens].astype(np.float64) - float(logits[best])
        kept = self._top_p_and_min_p(np.exp(scores))
        with np.errstate(over="ignore"):
            cumulative = np.exp(scores[kept] / self.options.temperature).cumsum()
        drawn = cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")
        return int(tokens[kept[drawn]])

    def _penalized(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        """Return the logits with the bias and the penalties applied. They are copied only if anything changes."""
        penalizes = self._has_penalties and len(history) > 0
        if not penalizes and not self._biased_tokens.size and not self._dry:
            return logits
        options = self.options
        logits = logits.copy()
        logits[self._biased_tokens] += self._biases
        if penalizes:
            tokens, counts = self._recent_tokens(history, len(logits))
            recent = logits[tokens]
            scaled = np.where(recent > 0, recent / options.repeat_penalty, recent * options.repeat_penalty)
            logits[tokens] = scaled - options.presence_penalty - options.frequency_penalty * counts
        if self._dry and len(history):
            self._dry.penalize(logits, history)
        return logits

    def _recent_tokens(self, history: Sequence[int], n_vocab: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens to penalize, and how often each came. Only what changed since the last call is counted."""
        last_n = self.options.repeat_last_n
        start = 0 if last_n < 0 else max(0, len(history) - last_n)
        if history is not self._history or not start <= self._counted.stop <= len(history):
            self._history = history
            self._counted = range(start, start)
            self._counts = np.zeros(n_vocab, np.int32)
        entered = np.array(history[self._counted.stop :], np.int64)
        expired = np.array(history[self._counted.start : start], np.int64)
        np.add.at(self._counts, entered, 1)
        np.subtract.at(self._counts, expired, 1)
        self._counted = range(start, len(history))
        tokens = np.flatnonzero(self._counts != 0)
        return tokens, self._counts[tokens]

    def _top_p_and_min_p(self, weights: np.ndarray) -> np.ndarray:
        """Return the indices that pass both filters, given probabilities relative to the largest."""
        # Each filter keeps the likeliest tokens, so min-p can go first and leave few to sort. Top-p must still
        # measure against the mass of all.
        kept = np.flatnonzero(weights >= self.options.min_p)
        if self.options.top_p == 1:
            return kept
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        n_kept = weights[kept].cumsum().searchsorted(self.options.top_p * weights.sum()) + 1
        return kept[:n_kept]


def log_probabilities(logits: np.ndarray, token: int, n_top_logprobs: int) -> list[tuple[int, float]]:
    """Return (token, log probability) for `token`, and then for the likeliest tokens, before any sampler."""
    largest = logits.max()
    log_sum_exp = largest + math.log(np.exp(logits - largest).sum(dtype=np.float64))
    likeliest = _top_k(logits, min(n_top_logprobs, logits.size)).tolist() if n_top_logprobs else []
    return [(each, max(float(logits[each] - log_sum_exp), _LOWEST_LOGPROB)) for each in (token, *likeliest)]


def _top_k(logits: np.ndarray, k: int) -> np.ndarray:
    """Return the indices of the k largest logits, largest first."""
    # Partitioning a whole vocabulary is several times slower than this. The k-th largest of the groups' maxima is
    # a lower bound for the k-th largest logit, and few logits reach it.
    maxima = logits
    if k <= _N_GROUPS <= logits.size:
        n_grouped = logits.size // _N_GROUPS * _N_GROUPS
        maxima = logits[:n_grouped].reshape(-1, _N_GROUPS).max(axis=0)
    lower_bound = np.partition(maxima, -k)[-k]
    candidates = np.flatnonzero(logits >= lower_bound)
    return candidates[np.argsort(-logits[candidates], kind="stable")[:k]]
