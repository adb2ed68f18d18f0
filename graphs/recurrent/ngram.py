"""The two operations of n-gram embeddings that need a sequence's history: the hash, and a dilated convolution.

That history is a recurrent state. It lies in the slots that `Checkpoints` hands out, and has a journal for drafts.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from graphs.rows import Rows
from sycl_backend import Argument, Buffer, CommandGraph, Kernel, Place, Pointer, Scratch, constants, read_cl, round_up

CHANNEL_STEP = 16  # The number of channels must be a multiple of this.
_WORD_BYTES = 4


@dataclass(frozen=True)
class NgramShape:
    """The hash of a layer of n-gram embeddings, and the size of its convolution.

    Attributes:
        multipliers: The hash's factor for each token of the longest n-gram, the newest first.
        head_sizes: The number of table rows of each head. The heads of 2-grams come first, then those of 3-grams.
        head_starts: Each head's first row in the table.
        eos_token: An n-gram does not reach back past this token.
        image_token: This token is hashed for a row that is given as an embedding.
        taps: The length of the convolution. Its taps are `ngram_size` tokens apart.
    """

    multipliers: tuple[int, ...]
    head_sizes: tuple[int, ...]
    head_starts: tuple[int, ...]
    eos_token: int
    image_token: int
    channels: int
    taps: int

    @property
    def ngram_size(self) -> int:
        return len(self.multipliers)

    @property
    def n_heads(self) -> int:
        return len(self.head_sizes)

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's history: the convolution's last inputs, and the last tokens."""
        n_inputs = (self.taps - 1) * self.ngram_size * self.channels
        return _WORD_BYTES * (n_inputs + round_up(self.ngram_size - 1, CHANNEL_STEP))


class BatchTokens(NamedTuple):
    """Two int32 for each row: its token, and a number that is negative unless the row is given as an embedding."""

    tokens: Place
    embedding_rows: Place | None = None


class NgramPool:
    """One layer's histories on the device, one in each slot. The caller allocates `buffers`.

    The journals have the tokens and the convolution's inputs of the latest batch's first `n_journaled` rows.
    """

    def __init__(self, shape: NgramShape, n_slots: int, n_journaled: int = 0) -> None:
        self.shape = shape
        self.buffer = Buffer(n_slots * shape.state_bytes)
        self.token_journal = Buffer(_WORD_BYTES * n_journaled)
        self.input_journal = Rows.persistent(n_journaled, shape.channels)
        self.buffers = [self.buffer]
        if n_journaled:
            self.buffers += [self.token_journal, self.input_journal.place.buffer]

    def slot(self, index: int) -> Pointer:
        return self.buffer.at(index * self.shape.state_bytes)


@cache
def _kernel(name: str, shape: NgramShape) -> Kernel:
    defines = constants(
        NGRAM_SIZE=shape.ngram_size,
        HEADS_PER_NGRAM=shape.n_heads // (shape.ngram_size - 1),
        MULTIPLIERS=", ".join(f"{factor}UL" for factor in shape.multipliers),
        HEAD_SIZES=", ".join(map(str, shape.head_sizes)),
        HEAD_STARTS=", ".join(map(str, shape.head_starts)),
        EOS_TOKEN=shape.eos_token,
        IMAGE_TOKEN=shape.image_token,
        CHANNELS=shape.channels,
        TAPS=shape.taps,
        SLOT_WORDS=shape.state_bytes // _WORD_BYTES,
    )
    return Kernel(name, defines, read_cl(__file__, "update"), read_cl(__file__, "ngram"))


def _token_arguments(pool: NgramPool, updates: Place, batch: BatchTokens) -> dict[str, Argument]:
    return {
        "slots": pool.buffer,
        "updates": updates,
        "tokens": batch.tokens,
        "embedding_rows": batch.embedding_rows,
        "has_embeddings": batch.embedding_rows is not None,
    }


def _save_tokens(graph: CommandGraph, pool: NgramPool, updates: Place, n_updates: int, batch: BatchTokens) -> None:
    kernel = _kernel("ngram_save_tokens", pool.shape)
    graph.launch(kernel, n_updates, grain=256, independent=False, **_token_arguments(pool, updates, batch))


def _save_inputs(graph: CommandGraph, pool: NgramPool, updates: Place, n_updates: int, x: Rows) -> None:
    graph.launch(
        _kernel("ngram_save_inputs", pool.shape),
        n_updates * pool.shape.channels // CHANNEL_STEP,
        grain=128,
        slots=pool.buffer,
        updates=updates,
        x=x.place,
        x_stride=x.stride,
    )


def hash_ngrams(
    graph: CommandGraph, pool: NgramPool, updates: Place, n_updates: int, batch: BatchTokens, n_tokens: int
) -> Scratch:
    """Return the table's row for each token and head, as int32 [n_tokens][heads], and remember the last tokens.

    `updates` has a `StateUpdate` for each sequence, on the device.
    """
    indices = Scratch("n-gram indices", _WORD_BYTES * n_tokens * pool.shape.n_heads)
    n_journaled = pool.input_journal.count
    graph.launch(
        _kernel("ngram_hash", pool.shape),
        n_tokens,
        grain=256,
        independent=False,
        **_token_arguments(pool, updates, batch),
        journal=pool.token_journal if n_journaled else None,
        n_journaled=n_journaled,
        indices=indices,
    )
    _save_tokens(graph, pool, updates, n_updates, batch)
    return indices


def convolve_ngrams(graph: CommandGraph, pool: NgramPool, updates: Place, n_updates: int, taps: Place, x: Rows) -> Rows:
    """Return SiLU of the causal convolution of `x` with `taps`, f32 [taps][channels], and remember the last inputs."""
    out = Rows.scratch(x.count, pool.shape.channels)
    journal = pool.input_journal
    graph.launch(
        _kernel("ngram_convolve", pool.shape),
        x.count * pool.shape.channels // CHANNEL_STEP,
        grain=256,
        slots=pool.buffer,
        updates=updates,
        x=x.place,
        x_stride=x.stride,
        taps=taps,
        journal=journal.place if journal.count else None,
        n_journaled=journal.count,
        out=out.place,
        stride=out.stride,
    )
    _save_inputs(graph, pool, updates, n_updates, x)
    return out


def replay_ngram_journal(graph: CommandGraph, pool: NgramPool, updates: Place, n_updates: int) -> None:
    """Write the histories that follow from the journal's rows that `updates` name."""
    _save_tokens(graph, pool, updates, n_updates, BatchTokens(pool.token_journal))
    _save_inputs(graph, pool, updates, n_updates, pool.input_journal)
