"""Cases for n-gram embeddings: NGRAM_HISTORY for the hash and the convolution, FETCH_ROWS and STREAM_GATE."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import gguf
import numpy as np

from bench.ops.case import NMSE, Case, require_close, require_equal, run
from bench.ops.transfer import read_rows, upload_rows
from dequant import FORMATS
from graphs.fetched_rows import fetch_rows
from graphs.norm import Norm
from graphs.recurrent import Checkpoints, StateUpdate
from graphs.recurrent.ngram import (
    BatchTokens,
    NgramPool,
    NgramShape,
    convolve_ngrams,
    hash_ngrams,
    replay_ngram_journal,
)
from graphs.stream_gate import stream_gate
from sycl_backend import CommandGraph, Device, HostStep, Place

_EOS_TOKEN = 0
_IMAGE_TOKEN = 248_056
_TOKENS = (_EOS_TOKEN, 1, 77, 151_000, 248_319)
_N_REJECTED = 2


def _hashes(shape: NgramShape, tokens: np.ndarray) -> np.ndarray:
    """Return the table's rows, [token, head], computed in Python's integers."""
    heads_per_ngram = shape.n_heads // (shape.ngram_size - 1)
    indices = np.empty((len(tokens), shape.n_heads), np.int64)
    earlier: list[int] = []  # These tokens came since the last end of sequence, the newest first.
    for position, token in enumerate(tokens.tolist()):
        ngram = [token, *earlier, *[shape.eos_token] * shape.ngram_size]
        for head, (start, size) in enumerate(zip(shape.head_starts, shape.head_sizes, strict=True)):
            mixed = 0
            for age in range(2 + head // heads_per_ngram):
                mixed ^= ngram[age] * shape.multipliers[age]
            indices[position, head] = start + mixed % size
        earlier = [] if token == shape.eos_token else [token, *earlier]
    return indices


def _convolution(shape: NgramShape, x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    padded = np.pad(x.astype(np.float64), [((shape.taps - 1) * shape.ngram_size, 0), (0, 0)])
    total = np.sum([weights * padded[tap * shape.ngram_size :][: len(x)] for tap, weights in enumerate(taps)], axis=0)
    return total / (1 + np.exp(-total))


@dataclass(frozen=True)
class NgramHistory(Case):
    """Runs several sequences through several batches, with ends of sequence and image rows among their tokens."""

    OP = "NGRAM_HISTORY"

    ngram_size: int
    heads_per_ngram: int
    channels: int
    taps: int
    batches: str
    """The first sequence's number of tokens in each batch, joined by "+". Each further sequence has one more."""
    n_seqs: int
    rolls_back: bool = False
    """Whether each batch ends in rejected drafts, which the journal must undo."""

    def _shape(self) -> NgramShape:
        n_heads = (self.ngram_size - 1) * self.heads_per_ngram
        multipliers = tuple((1 << 44) + 9_876_543_211 * age + 1 for age in range(self.ngram_size))
        sizes = tuple(20_000_003 + 20 * head for head in range(n_heads))
        starts = tuple(sum(sizes[:head]) for head in range(n_heads))
        return NgramShape(multipliers, sizes, starts, _EOS_TOKEN, _IMAGE_TOKEN, self.channels, self.taps)

    def check(self, device: Device) -> str:
        rng = self.rng()
        shape = self._shape()
        n_rejected = _N_REJECTED if self.rolls_back else 0
        lengths = [int(length) for length in self.batches.split("+")]
        n_journaled = self.n_seqs * (max(lengths) + self.n_seqs + n_rejected) if self.rolls_back else 0
        # A lone sequence without drafts updates its one slot in place.
        n_slots = 1 if self.n_seqs == 1 and not self.rolls_back else 2 * self.n_seqs
        pool = NgramPool(shape, n_slots, n_journaled)
        device.allocate(pool.buffers)
        slots = Checkpoints(n_slots, n_journaled)
        taps = rng.standard_normal((self.taps, self.channels), np.float32)
        # For each sequence and batch, this has the accepted rows' tokens, inputs, table rows and outputs.
        kept: list[list[list[np.ndarray]]] = [[] for _ in range(self.n_seqs)]
        for length in lengths:
            counts: dict[Hashable, int] = {seq: length + seq + n_rejected for seq in range(self.n_seqs)}
            updates = slots.append(counts)
            arrays = self._run_batch(device, pool, updates, taps, rng)
            for seq, update in enumerate(updates):
                kept[seq].append([array[update.first_row :][: update.n_rows - n_rejected] for array in arrays])
                if shortened := slots.truncate(seq, slots.sequences[seq][-1].length - n_rejected):
                    graph = CommandGraph(device.facts)
                    replay_ngram_journal(graph, pool, device.upload(np.array(shortened, np.int32)), 1)
                    run(device, graph)

        for seq, batches in enumerate(kept):
            tokens, x, indices, out = map(np.concatenate, zip(*batches, strict=True))
            require_equal(f"the hash of sequence {seq}", indices, _hashes(shape, tokens))
            note = require_close(f"the convolution of sequence {seq}", out, _convolution(shape, x, taps), NMSE)
        return note

    def _run_batch(
        self, device: Device, pool: NgramPool, updates: list[StateUpdate], taps: np.ndarray, rng: np.random.Generator
    ) -> list[np.ndarray]:
        n_rows = sum(update.n_rows for update in updates)
        tokens = rng.choice(_TOKENS, n_rows).astype(np.int32)
        is_image = rng.random(n_rows) < 0.2
        embedding_rows = np.where(is_image, np.arange(n_rows), -1).astype(np.int32)
        x = rng.standard_normal((n_rows, self.channels), np.float32)
        moves = device.upload(np.array(updates, np.int32))
        graph = CommandGraph(device.facts)
        batch = BatchTokens(device.upload(tokens), device.upload(embedding_rows))
        indices = hash_ngrams(graph, pool, moves, len(updates), batch, n_rows)
        out = convolve_ngrams(graph, pool, moves, len(updates), device.upload(taps), upload_rows(device, x))
        results: list[np.ndarray] = []

        def read(device: Device, places: dict[str, Place]) -> None:
            results.append(device.read(places["indices"], (n_rows, pool.shape.n_heads), np.int32))
            results.append(device.read(places["out"], (n_rows, out.stride))[:, : out.width])

        graph.steps.append(HostStep("read", read, {"indices": indices, "out": out.place}))
        run(device, graph)
        return [np.where(is_image, _IMAGE_TOKEN, tokens), x, *results]


@dataclass(frozen=True)
class FetchRows(Case):
    """Dequantizes several rows of a table in host memory for each token."""

    OP = "FETCH_ROWS"

    type: str
    row_length: int
    n_heads: int
    n_tokens: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        ggml_type = gguf.GGMLQuantizationType[self.type.upper()]
        blocks = gguf.quants.quantize(rng.standard_normal((50, self.row_length), np.float32), ggml_type)
        indices = rng.integers(len(blocks), size=(self.n_tokens, self.n_heads), dtype=np.int32)
        out = upload_rows(device, np.zeros((self.n_tokens, self.n_heads * self.row_length)))

        def fetch(rows: np.ndarray, device: Device, target: Place) -> None:
            device.write(target, blocks[rows])

        graph = CommandGraph(device.facts)
        fetch_rows(graph, fetch, FORMATS[self.type], device.upload(indices), out, self.row_length, 0.5)
        run(device, graph)
        want = 0.5 * gguf.quants.dequantize(blocks, ggml_type)[indices].reshape(self.n_tokens, -1)
        return require_close("the rows", read_rows(device, out), want, NMSE)


@dataclass(frozen=True)
class StreamGate(Case):
    """Gates a value for each residual stream. The first token's streams are zeros, so its scores are 0."""

    OP = "STREAM_GATE"

    size: int
    n_streams: int
    n_tokens: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        keys, streams = 3 * rng.standard_normal((2, self.n_tokens, self.n_streams, self.size), np.float32)
        streams[0] = 0
        value = rng.standard_normal((self.n_tokens, 1, self.size), np.float32)
        weights = rng.standard_normal((2, self.n_streams, self.size), np.float32)
        rows = [upload_rows(device, each.reshape(self.n_tokens, -1)) for each in (keys, streams, value)]
        norms = [Norm(device.upload(each), 1e-6, per_slice=True) for each in weights]
        graph = CommandGraph(device.facts)
        out = stream_gate(graph, rows[0], rows[1], rows[2], norms[0], norms[1])
        run(device, graph)

        both = np.stack([keys, streams]).astype(np.float64)
        both *= weights[:, None] / np.sqrt(np.mean(both**2, axis=-1, keepdims=True) + 1e-6)
        scores = np.sum(both[0] * both[1], axis=-1, keepdims=True) / np.sqrt(self.size)
        want = value / (1 + np.exp(-np.sign(scores) * np.sqrt(np.maximum(np.abs(scores), 1e-6))))
        return require_close("the gated values", read_rows(device, out), want.reshape(self.n_tokens, -1), NMSE)


def cases() -> Iterator[Case]:
    # Each shape is the n-gram's length, its heads, the channels and the taps.
    for shape in (3, 8, 80, 4), (2, 1, 16, 1), (5, 2, 32, 2):
        yield NgramHistory(*shape, "1+1+1+1+1+1+1+1+1+1+1+1", n_seqs=1)
        yield NgramHistory(*shape, "2+70+1+5", n_seqs=3)
        yield NgramHistory(*shape, "1+3+12+1", n_seqs=2, rolls_back=True)
    for type, row_length, n_heads in (
        ("f32", 3, 2),
        ("f16", 5, 7),
        ("bf16", 160, 16),
        ("q8_0", 160, 16),
        ("q4_0", 32, 3),
    ):
        yield FetchRows(type, row_length, n_heads, n_tokens=9)
    yield StreamGate(2560, 4, 3)
    yield StreamGate(48, 3, 70)
