"""What a forward pass takes, and the rounded sizes by which its recording is kept."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sycl_backend import ceil_div, round_up

_FEW = 32  # rows of a lone sequence, up to which each count has a recording of its own


@dataclass(frozen=True)
class Input:
    """The next positions of one sequence. A batch is a list of these."""

    tokens: Sequence[int] | np.ndarray  # or embeddings, float32 [positions, width]
    positions: Sequence[int]  # for RoPE alone; the cache counts its own
    n_logits: int  # the last ones, which want logits or hidden states
    seq_id: Hashable = 0
    n_hidden_only: int = (
        0  # those before them that want hidden states alone, which come after all the batch's wanted ones
    )
    carried: np.ndarray | None = None  # for a draft head: a hidden state for each token

    @property
    def embeddings(self) -> np.ndarray | None:
        return self.tokens if isinstance(self.tokens, np.ndarray) and self.tokens.ndim == 2 else None


def hidden_by_input(batch: Sequence[Input], hidden: np.ndarray) -> list[np.ndarray]:
    """Each one's rows of a pass's hidden states, in the order of its positions."""
    counts = [*(each.n_logits for each in batch), *(each.n_hidden_only for each in batch)]
    parts = np.split(hidden, np.cumsum(counts))
    return [
        np.concatenate([silent, wanted])
        for wanted, silent in zip(parts[: len(batch)], parts[len(batch) :], strict=False)
    ]


def rounded(count: int) -> int:
    """By an eighth at most once it is large, and never past a multiple of a matmul's tile."""
    return count if count <= 2 else round_up(count, min(64, max(4, 1 << max(count.bit_length() - 4, 0))))


class Sizes(NamedTuple):
    n_rows: int
    n_sequences: int
    longest: int  # no sequence has more rows


class RowCounts(NamedTuple):
    """Each sequence's rows. Fillers are sequences with no keys and no state, which bring the sizes to round ones."""

    counts: Mapping[Hashable, int]
    fillers: list[int]
    sizes: Sizes

    @classmethod
    def exact(cls, counts: Mapping[Hashable, int]) -> "RowCounts":
        return cls(counts, [], Sizes(sum(counts.values()), len(counts), max(counts.values(), default=0)))

    @classmethod
    def padded(cls, counts: Mapping[Hashable, int], most_rows: int) -> "RowCounts":
        n_rows, n_sequences, longest = (exact := cls.exact(counts)).sizes
        if n_sequences <= 1 and n_rows <= _FEW:
            return exact
        all_rows = min(rounded(n_rows), most_rows)
        longest = min(rounded(longest), all_rows) if longest <= _FEW else all_rows
        spare = all_rows - n_rows
        all_sequences = rounded(n_sequences + ceil_div(spare, longest))
        fillers = [max(0, min(longest, spare - index * longest)) for index in range(all_sequences - n_sequences)]
        return cls(counts, fillers, Sizes(all_rows, all_sequences, longest))


def most_sequences(n_sequences: int) -> int:
    """With the fillers that a batch of so many may get."""
    return rounded(n_sequences + 3 + n_sequences // 8)


class BatchShape(NamedTuple):
    rows: RowCounts
    wanted: RowCounts
    lengths: Mapping[Hashable, int]  # of each sequence, with its rows

    @classmethod
    def of(cls, *sequences: tuple[int, int, int]) -> "BatchShape":
        """Unpadded, from each sequence's rows, its length with them, and how many of them are wanted."""
        rows, lengths, wanted = (dict[Hashable, int](enumerate(column)) for column in zip(*sequences, strict=True))
        return cls(RowCounts.exact(rows), RowCounts.exact({seq_id: n for seq_id, n in wanted.items() if n}), lengths)
