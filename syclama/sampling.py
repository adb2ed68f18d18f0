"""Choosing the next token from logits, with llama.cpp's samplers in llama.cpp's order.

A GPU gives only a row's largest logits, its candidates. They are used where they are certain to give the token that the
whole row would give, and otherwise the row is read.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphs.sampling import MAX_CANDIDATES, Pick
from sycl_backend.errors import Error
from syclama.checks import whole_numbers
from syclama.dry import BreakersOf, DryPenalty
from syclama.logits import Candidates, Logits, whole_row
from syclama.options import SamplingOptions

_N_GROUPS = 1024
_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.

# Each pair is a token and its log probability. The chosen token comes first, and then the likeliest ones.
Logprobs = list[tuple[int, float]]
_FEW_CANDIDATES = 64
# A wrong prediction wastes a whole step, and a right one saves a small share of one. So at most one in this many may be
# wrong.
_PREDICTIONS_PER_MISS = 50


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
        self._draws = deque[float]()  # These random numbers were made early, for the device, and are used next.
        self._n_predictions = 0
        self._n_misses = 0
        # `_counts` says how often each token occurs in the `_counted` positions of `_history`.
        self._history: Sequence[int] = ()
        self._counted = range(0)
        self._counts = np.zeros(0, np.int32)

    def check_vocabulary(self, n_vocab: int) -> None:
        whole_numbers("biased token", self._biased_tokens, n_vocab - 1)

    @property
    def n_candidates(self) -> int:
        """How many of a row's largest logits the device should find. Penalties and biases may push some down."""
        n_needed = self._n_best + self._biased_tokens.size
        if self._has_penalties or self._dry or n_needed > _FEW_CANDIDATES:
            return MAX_CANDIDATES
        return _FEW_CANDIDATES

    @property
    def _n_best(self) -> int:
        """Only this many of the largest logits can be chosen. It is 0 if there is no limit."""
        return self.options.top_k if self.options.temperature else 1

    def pick(self, n_before: int = 0) -> Pick:
        """Tell the device how to predict the token that is sampled after `n_before` others."""
        options = self.options
        if options.temperature == 0:
            return Pick()
        while len(self._draws) <= n_before:
            self._draws.append(self._random.random())
        temperature = min(options.temperature, float(np.finfo(np.float32).max))
        top_k = min(options.top_k, MAX_CANDIDATES)
        return Pick(temperature, options.top_p, options.min_p, self._draws[n_before], top_k)

    def record_prediction(self, logits: Logits, token: int) -> None:
        """Note whether the device predicted the `token` that was chosen from `logits`."""
        if isinstance(logits, Candidates):
            self._n_predictions += 1
            self._n_misses += 0 if logits.predicted == token else 1

    @property
    def is_predictable(self) -> bool:
        """Whether it pays to start the next step from the device's prediction, which knows no penalty or grammar."""
        return self._n_misses * _PREDICTIONS_PER_MISS <= self._n_predictions

    def sample(self, logits: Logits, history: Sequence[int] = ()) -> int:
        """Return the token after `history`. A row of `logits` is float32, [n_vocab], and is left unchanged.

        If `history` is the same list as in the last call, it may only have grown since.
        """
        if isinstance(logits, Candidates) and (best := self._best_candidates(logits, history)):
            return self._draw(*best)
        return self._draw(*self._best_of_row(whole_row(logits), history))

    def _best_candidates(self, candidates: Candidates, history: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return what `_best_of_row` would, or None if the rest of the row might change that."""
        n_best = self._n_best
        tokens = candidates.tokens
        logits = candidates.logits
        if not 0 < n_best <= len(tokens) or n_best == candidates.n_vocab or not math.isfinite(logits[0]):
            return None
        if not self._changes_logits(history):
            return tokens[:n_best], logits[:n_best]
        # No other logit is above the last candidate's. Penalties and biases never raise a logit past what they make of
        # a larger one, so they turn this row into upper bounds for the others.
        bounds = np.full(candidates.n_vocab, logits[-1])
        bounds[tokens] = logits
        bounds = self._penalized(bounds, history)
        logits = bounds[tokens]
        bounds[tokens] = -np.inf
        best = np.lexsort((tokens, -logits))[:n_best]
        if math.isfinite(logits.max()) and logits[best[-1]] > bounds.max():
            return tokens[best], logits[best]
        return None

    def _best_of_row(self, logits: np.ndarray, history: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens that pass top-k, and their logits after the bias and the penalties."""
        if logits.ndim != 1 or logits.size == 0:
            raise Error(f"the logits have shape {logits.shape}, and should be one row")
        logits = self._penalized(logits, history)
        # argmax stops at the first NaN, so checking its result checks the whole row.
        best = int(logits.argmax())
        if logits[best] == -math.inf and self._biased_tokens.size:
            raise Error("the logit bias rules out every token that could come next")
        if not math.isfinite(logits[best]):
            raise Error(f"the logits hold {logits[best]}, so no token can be chosen; the model file may be damaged")
        top_k = self.options.top_k
        if self.options.temperature == 0:
            tokens = np.array([best])
        elif 0 < top_k < logits.size:
            tokens = _top_k(logits, top_k)
        else:
            tokens = np.arange(logits.size)
        return tokens, logits[tokens]

    def _draw(self, tokens: np.ndarray, logits: np.ndarray) -> int:
        """Apply top-p, min-p and the temperature, and draw one of `tokens`."""
        if self.options.temperature == 0:
            return int(tokens[0])
        scores = logits.astype(np.float64) - float(logits.max())
        kept = self._top_p_and_min_p(np.exp(scores))
        with np.errstate(over="ignore"):
            cumulative = np.exp(scores[kept] / self.options.temperature).cumsum()
        draw = self._draws.popleft() if self._draws else self._random.random()
        drawn = cumulative.searchsorted(draw * cumulative[-1], side="right")
        return int(tokens[kept[drawn]])

    def _changes_logits(self, history: Sequence[int]) -> bool:
        return bool(self._biased_tokens.size or (len(history) and (self._has_penalties or self._dry)))

    def _penalized(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        """Return the logits with the bias and the penalties applied. They are copied only if anything changes."""
        if not self._changes_logits(history):
            return logits
        options = self.options
        logits = logits.copy()
        logits[self._biased_tokens] += self._biases
        if self._has_penalties and len(history):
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


def log_probabilities(logits: Logits, token: int, n_top_logprobs: int) -> Logprobs:
    """Return (token, log probability) for `token`, and then for the likeliest tokens, before any sampler."""
    if isinstance(logits, Candidates) and token in logits.tokens and n_top_logprobs <= len(logits.tokens):
        places = [int((logits.tokens == token).argmax()), *range(n_top_logprobs)]
        tokens = logits.tokens[places].tolist()
        values = logits.logits[places] - logits.log_sum_exp
    else:
        row = whole_row(logits)
        largest = row.max()
        log_sum_exp = largest + math.log(np.exp(row - largest).sum(dtype=np.float64))
        likeliest = _top_k(row, min(n_top_logprobs, row.size)).tolist() if n_top_logprobs else []
        tokens = [token, *likeliest]
        values = row[tokens] - log_sum_exp
    return [(each, max(value, _LOWEST_LOGPROB)) for each, value in zip(tokens, values.tolist(), strict=True)]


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
