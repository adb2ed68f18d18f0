"""Choosing the next token from logits, with llama.cpp's samplers in llama.cpp's order."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sycl_backend.errors import Error
from syclama.checks import whole_number, whole_numbers

# Logits are dealt into this many groups, whose maxima bound the k-th largest logit from below.
_GROUPS = 1024
_LARGEST = 1e6  # penalty or bias, with which logits stay finite

_INTEGER = (int, np.integer)
_NUMBER = (*_INTEGER, float, np.floating)


class Sampler:
    """Top-k, top-p and min-p filter the model's own distribution, and temperature then reshapes what is left.

    A temperature of 0 is greedy. `top_k=0`, `top_p=1` and `min_p=0` turn those filters off. A seed of None or -1 is
    a random one. Before all that, `logit_bias` is added, and the last `repeat_last_n` tokens (-1: all) are penalized.
    """

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
        *,
        repeat_penalty: float = 1.0,
        repeat_last_n: int = 64,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature < math.inf:
            raise Error(f"the temperature is {temperature!r}, and should be 0 (greedy) or more")
        if not isinstance(top_k, _INTEGER) or top_k < 0:
            raise Error(f"top-k is {top_k!r}, and should be a whole number, 0 (off) or more")
        for name, value in (("top-p", top_p), ("min-p", min_p)):
            if not isinstance(value, _NUMBER) or not 0 <= value <= 1:
                raise Error(f"{name} is {value!r}, and should be between 0 and 1")
        if seed is not None and (not isinstance(seed, _INTEGER) or seed < -1):
            raise Error(f"the seed is {seed!r}, and should be a whole number, 0 or more, or -1 for a random one")
        if not isinstance(repeat_penalty, _NUMBER) or not 1 / _LARGEST <= repeat_penalty <= _LARGEST:
            raise Error(f"the repeat penalty is {repeat_penalty!r}, and should be above 0, with 1 for none")
        for name, value in (("presence", presence_penalty), ("frequency", frequency_penalty)):
            if not isinstance(value, _NUMBER) or not abs(value) <= _LARGEST:
                raise Error(f"the {name} penalty is {value!r}, and should be a moderate number, with 0 for none")
        self._penalties = repeat_penalty, presence_penalty, frequency_penalty
        self._repeat_last_n = whole_number("the number of tokens to penalize", repeat_last_n, -1)
        self.penalizes = self._penalties != (1, 0, 0) and repeat_last_n != 0
        if not isinstance(logit_bias := logit_bias or {}, Mapping):
            raise Error(f"the logit bias is {type(logit_bias).__name__}, and should map tokens to numbers")
        for token, bias in logit_bias.items():
            if not isinstance(bias, _NUMBER) or not (bias == -math.inf or abs(bias) <= _LARGEST):
                raise Error(f"the bias of token {token} is {bias!r}, and should be a moderate number or minus infinity")
        self._biased = np.array(whole_numbers("biased token", logit_bias, 1 << 30), np.int64)
        self._biases = np.array(list(logit_bias.values()), np.float32)
        self.temperature = temperature
        self.top_k = top_k
        self.top_p = top_p
        self.min_p = min_p
        self._random = np.random.default_rng(None if seed == -1 else seed)

    def check_vocabulary(self, n_vocab: int) -> None:
        whole_numbers("biased token", self._biased, n_vocab - 1)

    def _adjusted(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        penalizes = self.penalizes and len(history)
        if not penalizes and not self._biased.size:
            return logits
        logits = logits.copy()
        logits[self._biased] += self._biases
        if penalizes:
            repeat, presence, frequency = self._penalties
            tokens, counts = np.unique(history[-max(self._repeat_last_n, 0) :], return_counts=True)
            own = logits[tokens]
            logits[tokens] = np.where(own > 0, own / repeat, own * repeat) - presence - frequency * counts
        return logits

    def sample(self, logits: np.ndarray, history: Sequence[int] = ()) -> int:
        """The token after `history`, from logits that are left unchanged. A logit of minus infinity is never chosen."""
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


def log_probabilities(logits: np.ndarray, token: int, n_best: int) -> list[tuple[int, float]]:
    """The model's own, before any sampler: first that of `token`, and then those of the `n_best` likeliest."""
    top = logits.max()
    total = top + math.log(np.exp(logits - top).sum(dtype=np.float64))
    best = _largest(logits, min(n_best, logits.size)).tolist() if n_best else []
    return [(each, max(float(logits[each] - total), -9999.0)) for each in (token, *best)]


def _largest(logits: np.ndarray, k: int) -> np.ndarray:
    """The indices of the k largest logits, largest first. Partitioning a whole vocabulary is several times slower."""
    bounds = logits
    if k <= _GROUPS <= logits.size:
        bounds = logits[: logits.size // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    candidates = np.flatnonzero(logits >= np.partition(bounds, -k)[-k])
    return candidates[np.argsort(-logits[candidates], kind="stable")[:k]]
