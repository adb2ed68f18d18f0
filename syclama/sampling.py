"""Choosing the next token from logits, with llama.cpp's samplers in llama.cpp's order."""

import math

import numpy as np

from sycl_backend.errors import Error

# Logits are dealt into this many groups, whose maxima bound the k-th largest logit from below.
_GROUPS = 1024

_INTEGER = (int, np.integer)
_NUMBER = (*_INTEGER, float, np.floating)


class Sampler:
    """Top-k, top-p and min-p filter the model's own distribution, and temperature then reshapes what is left.

    A temperature of 0 is greedy. `top_k=0`, `top_p=1` and `min_p=0` turn those filters off. A seed of None or -1 is
    a random one.
    """

    def __init__(
        self,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        seed: int | None = None,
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
        self.temperature = temperature
        self.top_k = top_k
        self.top_p = top_p
        self.min_p = min_p
        self._random = np.random.default_rng(None if seed == -1 else seed)

    def sample(self, logits: np.ndarray) -> int:
        """One token from a row of logits, which is left unchanged. A logit of minus infinity is never chosen."""
        if logits.ndim != 1 or logits.size == 0:
            raise Error(f"the logits have shape {logits.shape}, and should be one row")
        # argmax stops at the first NaN, so checking its result checks the whole row.
        best = int(logits.argmax())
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


def _largest(logits: np.ndarray, k: int) -> np.ndarray:
    """The indices of the k largest logits, largest first. Partitioning a whole vocabulary is several times slower."""
    bounds = logits
    if k <= _GROUPS <= logits.size:
        bounds = logits[: logits.size // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    candidates = np.flatnonzero(logits >= np.partition(bounds, -k)[-k])
    return candidates[np.argsort(-logits[candidates], kind="stable")[:k]]
