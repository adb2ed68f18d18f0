"""What a cache setting costs: how far its predictions lie from those with an f16 cache, on the same tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sycl_backend import Error
from syclama.context import Context

SHORTEST_RECALL = 8
_ROWS_AT_ONCE = 16  # of logits, so that they stay in the CPU's cache
_BLOCKS = 32  # neighbouring tokens' errors go together, so the error is estimated from the means of so many stretches


class Mean(NamedTuple):
    value: float
    error: float  # one standard error

    @classmethod
    def of(cls, values: np.ndarray) -> "Mean":
        means = [block.mean() for block in np.array_split(values, min(_BLOCKS, len(values)))]
        return cls(float(values.mean()), float(np.std(means) / np.sqrt(max(len(means) - 1, 1))))


class Divergence(NamedTuple):
    kl: Mean
    kl_99: float  # its 99th percentile
    same_top: Mean  # how often the likeliest token is that of the f16 cache
    right: Mean  # and how often it is the text's next
    n_scored: int


def recall_chunks(candidates: Sequence[int], size: int, count: int, bos: int | None) -> list[list[int]]:
    """Random tokens, said twice. The second time, only keys from half a context back can predict them."""
    if size < SHORTEST_RECALL:
        raise Error(f"a context of {size} tokens is too short to say a passage twice; use -c {SHORTEST_RECALL} or more")
    rng, lead = np.random.default_rng(0), [] if bos is None else [bos]
    return [lead + 2 * rng.choice(candidates, (size - len(lead)) // 2).tolist() for _ in range(count)]


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise Error("the model's logits are not finite; its weights may be damaged")
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)).astype(np.float32)


def _scores(exact: np.ndarray, logits: np.ndarray, following: np.ndarray) -> Iterator[np.ndarray]:
    """For each token: its KL, whether the likeliest tokens agree, and whether ours is right."""
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        rows = np.s_[first : first + _ROWS_AT_ONCE]
        p, q = _log_probabilities(exact[rows]), _log_probabilities(logits[rows])
        kl, top = (np.exp(p) * (p - q)).sum(-1, dtype=np.float64), q.argmax(-1)
        yield np.stack([kl.clip(0), top == p.argmax(-1), top == following[rows]])


def divergences(contexts: Sequence[Context], chunks: Sequence[list[int]], n_batch: int) -> Iterator[list[Divergence]]:
    """Each context's from the first, after each chunk. They run in turns, so no logits are kept past a batch."""
    scores: list[list[np.ndarray]] = [[] for _ in contexts]
    for chunk in chunks:
        middle = len(chunk) // 2
        for context in contexts:
            context.truncate(0)
            context.eval(chunk[:middle])
        for start in range(middle, len(chunk) - 1, n_batch):
            batch = np.array(chunk[start : start + n_batch + 1])
            exact = contexts[0].eval(batch[:-1].tolist(), all_logits=True)
            for context, own in zip(contexts, scores, strict=True):
                logits = exact if context is contexts[0] else context.eval(batch[:-1].tolist(), all_logits=True)
                own += _scores(exact, logits, batch[1:])
        joined = (np.concatenate(own, axis=1) for own in scores)
        yield [
            Divergence(Mean.of(kl), np.quantile(kl, 0.99), Mean.of(same), Mean.of(right), len(kl))
            for kl, same, right in joined
        ]
