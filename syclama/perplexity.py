"""Computes perplexity by llama.cpp's method.

The text is cut into chunks of the context's size. Only the second half of each chunk is scored, so that every scored
token has at least half a context before it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sycl_backend import Error
from syclama.context import Context

_MIN_CHUNK_TOKENS = 3
# Logits are widened to float64 this many rows at a time.
_ROWS_AT_ONCE = 32
# `math.exp` overflows a little above this.
_MAX_EXPONENT = 700


class Estimate(NamedTuple):
    """A perplexity, its standard error, and the number of tokens that it is based on."""

    value: float
    error: float
    n_scored: int


def cut_chunks(tokens: Sequence[int], size: int, bos: int | None) -> list[list[int]]:
    """Cut a text into whole chunks, and drop the remainder. If `bos` is given, it replaces each chunk's first token."""
    if size < _MIN_CHUNK_TOKENS:
        raise Error(f"a chunk of {size} tokens leaves none to score; use -c {_MIN_CHUNK_TOKENS} or more")
    if len(tokens) < size:
        raise Error(f"the text has {len(tokens)} tokens, and a chunk needs {size}; use a longer text or a smaller -c")
    chunks = [list(tokens[start : start + size]) for start in range(0, len(tokens) - size + 1, size)]
    if bos is not None:
        for chunk in chunks:
            chunk[0] = bos
    return chunks


def estimates(context: Context, chunks: Sequence[list[int]], n_batch: int) -> Iterator[Estimate]:
    """Yield the estimate so far after each chunk. Logits are computed for `n_batch` tokens at a time."""
    count = 0
    total = 0.0
    total_of_squares = 0.0
    for chunk in chunks:
        for losses in _negative_log_likelihoods(context, chunk, n_batch):
            count += len(losses)
            total += losses.sum()
            total_of_squares += np.square(losses).sum()
        mean = total / count
        variance = max(total_of_squares / count - mean**2, 0)
        perplexity = math.exp(min(mean, _MAX_EXPONENT))
        yield Estimate(perplexity, perplexity * math.sqrt(variance / max(count - 1, 1)), count)


def _negative_log_likelihoods(context: Context, chunk: list[int], n_batch: int) -> Iterator[np.ndarray]:
    """Yield -log p of each token after the chunk's middle, a few tokens at a time."""
    context.truncate(0)
    middle = len(chunk) // 2
    context.eval(chunk[:middle])
    for start in range(middle, len(chunk) - 1, n_batch):
        end = min(start + n_batch, len(chunk) - 1)
        logits = context.eval(chunk[start:end], all_logits=True)
        next_tokens = chunk[start + 1 : end + 1]
        if not np.isfinite(logits).all():
            raise Error("the model's logits are not finite; its weights may be damaged")
        for first in range(0, len(logits), _ROWS_AT_ONCE):
            rows = logits[first : first + _ROWS_AT_ONCE].astype(np.float64)
            rows -= rows.max(-1, keepdims=True)
            log_sum_exp = np.log(np.exp(rows).sum(-1))
            yield log_sum_exp - rows[np.arange(len(rows)), next_tokens[first : first + _ROWS_AT_ONCE]]
