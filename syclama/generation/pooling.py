"""Jobs that generate nothing: a text's embedding, or a reranker's scores for it."""

from collections import abc

import numpy as np

from syclama.generation.sequence import FinishReason, Sequence
from syclama.sampling import Sampler

_UNUSED = Sampler(temperature=0)


class PoolingSequence(Sequence):
    generates = False

    def __init__(self, tokens: abc.Sequence[int], pooling: str, positions: abc.Sequence[int] | None = None) -> None:
        """`pooling` is mean, last, cls, or rank for the scores. An encoder's tokens come with their `positions`."""
        if positions and pooling in ("cls", "rank"):
            # An encoder does not mind the order, and the last row is the one that a pass can want alone.
            tokens, positions = [*tokens[1:], tokens[0]], [*positions[1:], positions[0]]
            pooling = pooling.replace("cls", "last")
        super().__init__(tokens[:1] if pooling == "cls" else tokens, _UNUSED)
        self._pooling, self.result = pooling, np.zeros(0, np.float32)
        if positions:
            self.positions = lambda start, end: positions[start:end]

    def wants(self, start: int, end: int) -> tuple[int, int]:
        is_last = int(end == len(self.tokens))
        return (is_last, 0) if self._pooling == "rank" else (0, end - start if self._pooling == "mean" else is_last)

    def take_hidden(self, start: int, rows: np.ndarray) -> None:
        if self._pooling == "mean":
            self.result = rows.sum(0) / len(self.tokens) + (self.result if start else 0)
        elif self._pooling != "rank" and len(rows):
            self.result = rows[-1]

    def choose(self, logits: np.ndarray, n_ctx: int) -> FinishReason | None:
        self.result = logits.copy()
        return "stop"
