"""Encodes the images of prompts in the engine's steps, and holds the embeddings until their rows are in the cache.

A tile is encoded only when a batch needs its rows, so one that the prefix cache covers is never encoded again. A step
encodes one tile at the most. A prompt whose next batch needs more sits the step out, and the others go on.
"""

from collections.abc import Iterable, Mapping
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np

from syclama.generation.sequence import Sequence
from syclama.runtime.encoder import EncoderRunner
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.prompt import ImageSpan

# Sequences that wait, such as a request's later answers, may hold on to this much. Most get the rows from the cache.
_MAX_WAITING_BYTES = 64 << 20


class ImageEncoding:
    """Decides whose tiles are encoded in a step. Sequences that have the same tile share its embeddings."""

    def __init__(self, runner: EncoderRunner, cache: KVCacheManager) -> None:
        self._runner = runner
        self._cache = cache
        self.embeddings: dict[bytes, np.ndarray] = {}  # This maps a tile's key to its rows, [n_tokens, span_width].
        self._latest_turns = WeakKeyDictionary[Sequence, int]()
        self._turns = count()

    def missing(self, sequence: Sequence, n_tokens: int) -> list[ImageSpan]:
        """Return the tiles that the sequence's next `n_tokens` need, and that have no embeddings yet."""
        start = self._cache.length(sequence.seq_id)
        spans = sequence.prompt.images_between(start, start + n_tokens)
        return [span for span in spans if span.key not in self.embeddings]

    def whose_turn(self, prefill: Mapping[Sequence, int]) -> Sequence | None:
        """Return the sequence that has waited longest for the encoder, of those whose rows in `prefill` need it."""
        in_need = [sequence for sequence, n_tokens in prefill.items() if self.missing(sequence, n_tokens)]
        return min(in_need, key=lambda sequence: self._latest_turns.get(sequence, -1), default=None)

    def encode_next(self, sequence: Sequence, n_tokens: int) -> None:
        """Encode the first tile that the sequence's next `n_tokens` lack."""
        self._latest_turns[sequence] = next(self._turns)
        span = self.missing(sequence, n_tokens)[0]
        (self.embeddings[span.key],) = self._runner.encode([span.load_tile()])
        sequence.n_encoded = span.end

    def release(self, running: Iterable[Sequence], waiting: Iterable[Sequence]) -> None:
        """Free the embeddings whose rows these sequences have all evaluated."""
        if not self.embeddings:
            return
        kept = {key: self.embeddings[key] for key in self._keys_ahead(running)}
        n_waiting_bytes = 0
        for key in self._keys_ahead(waiting):
            if key not in kept and n_waiting_bytes + self.embeddings[key].nbytes <= _MAX_WAITING_BYTES:
                kept[key] = self.embeddings[key]
                n_waiting_bytes += kept[key].nbytes
        self.embeddings = kept

    def _keys_ahead(self, sequences: Iterable[Sequence]) -> list[bytes]:
        """Return the keys of the encoded tiles that the sequences have yet to pass."""
        keys = []
        for sequence in sequences:
            # A sequence that was preempted has nothing under its id, and will most likely resume where it stopped.
            start = self._cache.length(sequence.seq_id) or sequence.n_evaluated
            spans = sequence.prompt.images_between(start, sequence.n_prompt)
            keys += [span.key for span in spans if span.key in self.embeddings]
        return keys
