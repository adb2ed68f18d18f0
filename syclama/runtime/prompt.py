"""A prompt: its tokens, the spans that are given as embeddings, and the keys by which the prefix cache compares it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sycl_backend import Error
from syclama.vision import Tile

_KEY_MASK = (1 << 62) - 1  # This leaves room to count a tile's rows on from its hash.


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


class ImageSpan(NamedTuple):
    """A stretch of a prompt that stands for one tile of an image. It is encoded only if a batch needs its rows."""

    start: int
    grid: tuple[int, int]  # It has this many rows and columns of tokens.
    key: bytes  # This is the tile's key.
    is_two_way: bool
    load_tile: Callable[[], Tile]

    @property
    def n_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.n_tokens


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
        self,
        tokens: Sequence[int],
        spans: Sequence[EmbeddingSpan | ImageSpan] = (),
        positions: Sequence[int] | None = None,
    ) -> None:
        """Make a prompt of `tokens`, which include a placeholder for each row of each span.

        `spans` are in order and do not overlap. `positions` are what RoPE sees, and by default count from 0.
        """
        self.tokens = tuple(tokens)
        self.spans = tuple(map(_own_copy, spans))
        self._positions = None if positions is None else tuple(positions)
        self._check()

    def _check(self) -> None:
        n_tokens = len(self.tokens)
        if self._positions is not None and len(self._positions) != n_tokens:
            raise Error(f"the prompt has {n_tokens} tokens but {len(self._positions)} positions; give one for each")
        previous_end = 0
        for span in self.spans:
            if isinstance(span, EmbeddingSpan) and span.embeddings.ndim != 2:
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

    def images_between(self, start: int, end: int) -> list[ImageSpan]:
        """Return the tiles that have any token from `start` to `end`."""
        return [span for span in self._overlapping(start, end) if isinstance(span, ImageSpan)]

    def spans_between(
        self, start: int, end: int, encoded: Mapping[bytes, np.ndarray] | None = None
    ) -> list[EmbeddingSpan]:
        """Return the parts of the spans that lie from `start` to `end`, with their starts counted from `start`.

        `encoded` has the embeddings of `images_between` those, by their keys.
        """
        spans = []
        for span in self._overlapping(start, end):
            if isinstance(span, ImageSpan):
                assert encoded
                span = EmbeddingSpan(span.start, encoded[span.key], span.is_two_way, span.grid)
            spans.append(span)
        return spans_between(spans, start, end)

    def _overlapping(self, start: int, end: int) -> list[EmbeddingSpan | ImageSpan]:
        if start >= min(end, len(self)):  # Each decode step comes here.
            return []
        return [span for span in self.spans if span.start < end and span.end > start]

    def prefix(self, length: int) -> "Prompt":
        """Return a prompt of the first `length` tokens, or of fewer if that would cut a span."""
        length = min([length, *(span.start for span in self.spans if span.end > length)])
        spans = [span for span in self.spans if span.end <= length]
        return Prompt(self.tokens[:length], spans, self._positions and self._positions[:length])

    def followed_by(self, tokens: Sequence[int]) -> "Prompt":
        """Return a prompt that goes on with `tokens`, as if they had been generated."""
        positions = self.positions(0, len(self) + len(tokens)) if self._positions else None
        return Prompt([*self.tokens, *tokens], self.spans, positions)

    @cached_property
    def keys(self) -> np.ndarray:
        """One int64 for each token. Two prompts can share a cache for as long as their keys are equal.

        An ordinary token's key is its id. The key is a negative hash for a row of a span, and for a token whose
        position is not one more than the position before it.
        """
        keys = np.array(self.tokens, np.int64)
        positions = np.array(self._positions or np.arange(len(self)), "<i8")
        is_shifted = np.diff(positions, prepend=-1) != 1
        # Each row's key covers the whole span, so that spans which differ anywhere share no row.
        for span in self.spans:
            rows = slice(span.start, span.end)
            if isinstance(span, ImageSpan):
                # A history may have a hundred thousand such rows, so one hash serves a tile and its positions.
                digest = hashlib.sha256(span.key + positions[rows].tobytes()).hexdigest()
                keys[rows] = -1 - (_hashed_key(digest) & _KEY_MASK) - np.arange(span.n_tokens)
                is_shifted[rows] = False
            else:
                digest = hashlib.sha256(span.embeddings.tobytes()).hexdigest() + repr(span[2:])
                for index in range(span.start, span.end):
                    keys[index] = _hashed_key(f"token {keys[index]} is row {index - span.start} of {digest}")
        for index in np.flatnonzero(is_shifted).tolist():
            keys[index] = _hashed_key(f"key {keys[index]} is at {positions[index]}")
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


def _own_copy(span: EmbeddingSpan | ImageSpan) -> EmbeddingSpan | ImageSpan:
    if isinstance(span, ImageSpan):
        return span
    return span._replace(embeddings=np.array(span.embeddings, np.float32))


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
