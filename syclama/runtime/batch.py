"""The input of a forward pass, and the padding that lets batches of similar sizes share one command graph.

A batch has one row for each new token. Its "output rows" are those that need logits or a hidden state. The padding
comes as "fillers", which are dummy sequences that bring the numbers of rows and of sequences up to round ones.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from sycl_backend import Error, ceil_div, round_up
from syclama.runtime.hidden_pool import HiddenState
from syclama.runtime.prompt import EmbeddingSpan

_MAX_UNPADDED_ROWS = 32  # Up to this many rows of a lone sequence, each count has a graph of its own.
_MATMUL_TILE_ROWS = 64


@dataclass(frozen=True)
class Input:
    """The next rows of one sequence. A batch is a list of these."""

    tokens: Sequence[int]  # Any of these may be a `PendingToken`.
    positions: Sequence[int]  # Only RoPE sees these. The cache counts its own.
    n_logits: int  # This many of the last rows need logits, and can have hidden states too.
    seq_id: Hashable = 0
    n_hidden_only: int = 0  # This many rows before those need hidden states alone.
    spans: Sequence[EmbeddingSpan] = ()  # These replace the embeddings of some tokens. They count from the first row.
    target_hidden: Sequence[HiddenState] = ()  # A draft head takes one of its model's hidden states for each row.
    n_trailing: int = 0  # This many rows after those with logits need no outputs, as in a block drafter's block.
    is_two_way: bool = False  # All rows see each other, as those of a two-way span do.

    def as_plain(self) -> list[Any]:
        """Convert to lists and numbers, for another rank. Draft heads run on one rank, so their input is left out."""
        spans = [[span.start, span.embeddings.tolist(), *span[2:]] for span in self.spans]
        tokens = np.asarray(self.tokens).tolist()
        return [tokens, list(self.positions), self.n_logits, self.seq_id, self.n_hidden_only, spans]

    @classmethod
    def from_plain(cls, plain: Sequence[Any]) -> "Input":
        tokens, positions, n_logits, seq_id, n_hidden_only, plain_spans = plain
        spans = [EmbeddingSpan(start, np.array(rows, np.float32), *rest) for start, rows, *rest in plain_spans]
        return cls(tokens, positions, n_logits, seq_id, n_hidden_only, spans)


def output_rows_by_input(batch: Sequence[Input]) -> list[list[int]]:
    """Return the indices of each input's output rows, in the order of their positions.

    A pass outputs the rows with logits of all inputs first, and then the hidden-only rows of all inputs.
    """
    counts = [each.n_logits for each in batch] + [each.n_hidden_only for each in batch]
    parts = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
    return [[*parts[len(batch) + index], *parts[index]] for index in range(len(batch))]


def two_way_positions(batch: Sequence[Input], starts: Mapping[Hashable, int]) -> dict[Hashable, range]:
    """Return where each input's two-way span lies in its sequence, which had `starts` tokens before the batch."""
    positions = {}
    for each in batch:
        start = starts[each.seq_id]
        if each.is_two_way:
            positions[each.seq_id] = range(start, start + len(each.tokens))
        for span in each.spans:
            if not span.is_two_way:
                continue
            if span.offset:
                raise Error("a batch begins inside a span that attends both ways; give the whole span in one batch")
            if each.seq_id in positions:
                raise Error("a batch has two spans of one sequence that attend both ways; end it before the second")
            positions[each.seq_id] = range(start + span.start, start + span.end)
    return positions


def padded_count(count: int) -> int:
    """Round a count up, by at most an eighth once it is large, and never past a multiple of a matmul's tile."""
    if count <= 2:
        return count
    eighth = 1 << max(count.bit_length() - 4, 0)
    return round_up(count, min(_MATMUL_TILE_ROWS, max(4, eighth)))


def max_padded_sequences(n_sequences: int) -> int:
    """Return the most sequences that a batch of `n_sequences` can have once its fillers are added."""
    # Padding adds at most 3 rows or an eighth of the rows, and each filler can take as many as the longest sequence.
    return padded_count(n_sequences + 3 + n_sequences // 8)


class Sizes(NamedTuple):
    """The sizes of a batch, fillers included."""

    n_rows: int
    n_sequences: int
    longest: int  # No sequence has more rows than this.


class RowCounts(NamedTuple):
    """The number of rows of each sequence in a batch, and the padding."""

    counts: Mapping[Hashable, int]
    fillers: list[int]  # Each is the number of rows of a dummy sequence, which has no keys and no state.
    sizes: Sizes

    @classmethod
    def exact(cls, counts: Mapping[Hashable, int]) -> "RowCounts":
        """Describe a batch without padding."""
        return cls(counts, [], Sizes(sum(counts.values()), len(counts), max(counts.values(), default=0)))

    @classmethod
    def padded(cls, counts: Mapping[Hashable, int], max_rows: int) -> "RowCounts":
        """Add fillers that bring the batch to round sizes, within `max_rows`."""
        exact = cls.exact(counts)
        n_rows, n_sequences, longest = exact.sizes
        if n_sequences <= 1 and n_rows <= _MAX_UNPADDED_ROWS:
            return exact
        padded_rows = min(padded_count(n_rows), max_rows)
        longest = min(padded_count(longest), padded_rows) if longest <= _MAX_UNPADDED_ROWS else padded_rows
        n_filler_rows = padded_rows - n_rows
        padded_sequences = padded_count(n_sequences + ceil_div(n_filler_rows, longest))
        fillers = []
        for _ in range(padded_sequences - n_sequences):
            fillers.append(min(longest, n_filler_rows))
            n_filler_rows -= fillers[-1]
        return cls(counts, fillers, Sizes(padded_rows, padded_sequences, longest))


class BatchShape(NamedTuple):
    """All that the cache and the attention planner need to know of a batch."""

    rows: RowCounts
    outputs: RowCounts  # These count only the output rows, and only the sequences that have any.
    lengths: Mapping[Hashable, int]  # Each sequence has this length once the batch is appended.
    is_undoable: bool = False  # Even a recurrent state must be able to go back to before this batch.
    is_streamed: bool = False  # The cards multiply the weights in host memory too.
    two_way: Mapping[Hashable, range] | None = None  # These positions of each sequence all see each other.

    @classmethod
    def of(cls, *sequences: tuple[int, int, int]) -> "BatchShape":
        """Describe an unpadded batch, for planning. Each sequence is (rows, length with those rows, output rows)."""
        rows: dict[Hashable, int] = {}
        lengths: dict[Hashable, int] = {}
        outputs: dict[Hashable, int] = {}
        for seq_id, (n_rows, length, n_outputs) in enumerate(sequences):
            rows[seq_id] = n_rows
            lengths[seq_id] = length
            if n_outputs:
                outputs[seq_id] = n_outputs
        return cls(RowCounts.exact(rows), RowCounts.exact(outputs), lengths)
