"""Perplexity by llama.cpp's method: the text is cut into chunks of the context's size, and the second half of each
is scored, so that every scored token has half a context before it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sycl_backend import Error
from syclama.context import Context

SHORTEST_CHUNK = 3
_ROWS_AT_ONCE = 32  # of logits in float64


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error
    n_scored: int


def cut_chunks(tokens: Sequence[int], size: int, bos: int | None) -> list[list[int]]:
    """Whole chunks only. With a `bos`, it takes the place of each one's first token."""
    if size < SHORTEST_CHUNK:
        raise Error(f"a chunk of {size} tokens leaves none to score; use -c {SHORTEST_CHUNK} or more")
    if len(tokens) < size:
        raise Error(f"the text has {len(tokens)} tokens, and a chunk needs {size}; use a longer text or a smaller -c")
    starts = range(0, len(tokens) - size + 1, size)
    return [[tokens[start] if bos is None else bos, *tokens[start + 1 : start + size]] for start in starts]


def _surprises(context: Context, chunk: list[int], n_batch: int) -> Iterator[np.ndarray]:
    """The negative log-likelihoods of the tokens past the middle."""
    context.truncate(0)
    middle = len(chunk) // 2
    context.eval(chunk[:middle])
    for start in range(middle, len(chunk) - 1, n_batch):
        end = min(start + n_batch, len(chunk) - 1)
        logits, following = context.eval(chunk[start:end], all_logits=True), chunk[start + 1 : end + 1]
        if not np.isfinite(logits).all():
            raise Error("the model's logits are not finite; its weights may be damaged")
        for first in range(0, len(logits), _ROWS_AT_ONCE):
            rows = logits[first : first + _ROWS_AT_ONCE].astype(np.float64)
            rows -= rows.max(-1, keepdims=True)
            yield np.log(np.exp(rows).sum(-1)) - rows[np.arange(len(rows)), following[first : first + _ROWS_AT_ONCE]]


def estimates(context: Context, chunks: Sequence[list[int]], n_batch: int) -> Iterator[Estimate]:
    """The estimate so far, after each chunk."""
    count, total, squares = 0, 0.0, 0.0
    for chunk in chunks:
        for values in _surprises(context, chunk, n_batch):
            count, total, squares = count + len(values), total + values.sum(), squares + np.square(values).sum()
        mean = total / count
        value = math.exp(min(mean, 700))
        yield Estimate(value, value * math.sqrt(max(squares / count - mean**2, 0) / max(count - 1, 1)), count)
