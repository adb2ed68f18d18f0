"""A prompt: its tokens, the spans that are given as embeddings, and the keys by which the prefix cache compares it."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sycl_backend import Error


class EmbeddingSpan(NamedTuple):
    """A stretch of a prompt whose input rows are given, such as an image's, and not looked up by token."""

    start: int  # This is the index of the first token that the span replaces.
    embeddings: np.ndarray  # The shape is [n_tokens, Network.span_width].
    is_two_way: bool = False  # The span's tokens attend to each other in both directions.
    grid: tuple[int, int] | None = None  # An image has this many rows and columns of tokens. Only M-RoPE reads it.
    offset: int = 0  # If the span was cut from a longer one, this many of that one's tokens came before it.

    @property
    def end(self) -> int:
        return self.start + len(self.embeddings)


def spans_between(spans: Sequence[EmbeddingSpan], start: int, end: int) -> list[EmbeddingSpan]:
    """Cut `spans` to the tokens from `start` to `end`, and count their starts from `start`."""
    parts = []
    for span in spans:
        first = max(span.start, start)
        last = min(span.end, end)
        if first < last:
            n_skipped = first - span.start
            embeddings = span.embeddings[n_skipped : last - span.start]
            parts.append(span._replace(start=first - start, embeddings=embeddings, offset=span.offset + n_skipped))
    return parts


class Prompt:
    """The input of one sequence. It does not change once it is made."""

    def __init__(
        self, tokens: Sequence[int], spans: Sequence[EmbeddingSpan] = (), positions: Sequence[int] | None = None
    ) -> None:
        """Make a prompt of `tokens`, which include a placeholder for each row of each span.

        `spans` are in order and do not overlap. `positions` are what RoPE sees, and by default count from 0.
        """
        self.tokens = tuple(tokens)
        self.spans = tuple(span._replace(embeddings=np.array(span.embeddings, np.float32)) for span in spans)
        self._positions = None if positions is None else tuple(positions)
        self._check()

    def _check(self) -> None:
        n_tokens = len(self.tokens)
        if self._positions is not None and len(self._positions) != n_tokens:
            raise Error(f"the prompt has {n_tokens} tokens but {len(self._positions)} positions; give one for each")
        previous_end = 0
        for span in self.spans:
            if span.embeddings.ndim != 2:
                raise Error(f"a span's embeddings have the shape {span.embeddings.shape}; give [n_tokens, n_embd]")
            if span.start < previous_end or span.end > n_tokens:
                raise Error(
                    f"a span covers tokens {span.start} to {span.end}, and only {previous_end} to {n_tokens} are "
                    "free; give the spans in order, with a placeholder token for each row"
                )
            previous_end = span.end

    def __len__(self) -> int:
        return len(self.tokens)

    def positions(self, start: int, end: int) -> Sequence[int]:
        """Return RoPE's positions for the tokens from `start` to `end`. Generated tokens count on from the last."""
        if not self._positions:
            return range(start, end)
        shift = self._positions[-1] + 1 - len(self)
        return [*self._positions[start:end], *range(max(start, len(self)) + shift, end + shift)]

    def spans_between(self, start: int, end: int) -> list[EmbeddingSpan]:
        """Return the parts of the spans that lie from `start` to `end`, with their starts counted from `start`."""
        return spans_between(self.spans, start, end)

    @cached_property
    def keys(self) -> np.ndarray:
        """One int64 for each token. Two prompts can share a cache for as long as their keys are equal.

        An ordinary token's key is its id. The key is a negative hash for a row of a span, and for a token whose
        position is not one more than the position before it.
        """
        keys = np.array(self.tokens, np.int64)
        for span in self.spans:
            # Each row's key covers the whole span, so that spans which differ anywhere share no row.
            digest = hashlib.sha256(span.embeddings.tobytes()).hexdigest() + repr(span[2:])
            for index in range(span.start, span.end):
                keys[index] = _hashed_key(f"token {keys[index]} is row {index - span.start} of {digest}")
        if self._positions:
            for index in np.flatnonzero(np.diff(self._positions, prepend=-1) != 1).tolist():
                keys[index] = _hashed_key(f"key {keys[index]} is at {self._positions[index]}")
        return keys


def mrope_positions(n_tokens: int, images: Sequence[tuple[int, tuple[int, int]]]) -> list[int]:
    """Return a prompt's positions under M-RoPE. `images` has each one's first token and its grid, in order.

    All tokens of an image have one position, to which RoPE adds their row or their column. The text after the image
    goes on after the highest of those sums.
    """
    steps = np.ones(n_tokens, np.int64)  # The next token's position is this much higher than each token's.
    for start, (n_rows, n_columns) in images:
        last = start + n_rows * n_columns - 1
        steps[start:last] = 0
        steps[last] = max(n_rows, n_columns)
    positions: list[int] = (np.cumsum(steps) - steps).tolist()
    return positions


def _hashed_key(text: str) -> int:
    """Return a negative int64, which no token's id can equal."""
    digest = hashlib.sha256(text.encode()).digest()
    return -1 - (int.from_bytes(digest[:8], "little") >> 1)


def are_plain_tokens(keys: np.ndarray) -> bool:
    """Say whether all `keys` are token ids, so that the tokens alone describe the sequence."""
    return not (keys < 0).any()


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the leading keys, or tokens, that two arrays have in common."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
