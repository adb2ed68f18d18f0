"""Rotary position embedding (RoPE).

This module computes a batch's cosines and sines, once for all layers. `graphs.cache.store` applies them to Q and K.
"""

from dataclasses import dataclass, replace
from functools import cache

from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl


@dataclass(frozen=True)
class Rope:
    """The parameters of one kind of RoPE.

    Attributes:
        frequencies: `dims / 2` floats on the device, in radians per position. Any scaling is in them already.
        dims: The number of a head's leading values that are rotated.
        interleaved: Pairs are neighbours. Otherwise they lie `dims / 2` apart, as in NeoX.
        magnitude: The factor of the cosines and sines, such as YaRN's attention factor.
        query_growth: A query is multiplied by `1 + query_growth * log(1 + position // original_length)`.
        original_length: The context length that the model was first trained on.
        long_frequencies: The frequencies for a context that is longer than that, as in LongRoPE.
        sections: With multimodal RoPE (M-RoPE), the numbers of pairs that follow an image's rows and its columns.
    """

    frequencies: Place
    dims: int
    interleaved: bool
    magnitude: float = 1.0
    query_growth: float = 0.0
    original_length: int = 1
    long_frequencies: Place | None = None
    sections: tuple[int, int] | None = None

    def for_context(self, n_ctx: int) -> "Rope":
        """Return this RoPE with the frequencies that a context of `n_ctx` tokens uses."""
        is_long = n_ctx > self.original_length
        return replace(self, frequencies=self.long_frequencies) if is_long and self.long_frequencies else self


@dataclass(frozen=True)
class RopeTable:
    """A batch's table. Each token's row is [`dims` cosines][`dims` signed sines][the factor of its queries]."""

    rope: Rope
    rows: Rows


@cache
def _kernel() -> Kernel:
    return Kernel("rope_table", read_cl(__file__, "rope"))


def rope_table(
    graph: CommandGraph, rope: Rope, positions: Place, n_tokens: int, grid_offsets: Place | None = None
) -> RopeTable:
    """Compute the table for `positions`, which is an int for each token, on the device.

    `grid_offsets` has two ints for each token, its row and its column in an image, which M-RoPE adds to its position.
    Text needs none, since for it M-RoPE is the ordinary RoPE.
    """
    n_row_pairs, n_column_pairs = rope.sections if rope.sections and grid_offsets else (0, 0)
    # The table outlives its layer. As a kind of its own, it does not change which slots the layers' rows take.
    rows = Rows.scratch(n_tokens, 2 * rope.dims + 1, kind="RoPE table")
    graph.launch(
        _kernel(),
        n_tokens * rope.dims // 2,
        grain=64,
        positions=positions,
        frequencies=rope.frequencies,
        dims=rope.dims,
        interleaved=rope.interleaved,
        magnitude=rope.magnitude,
        query_growth=rope.query_growth,
        original_length=rope.original_length,
        table=rows.place,
        stride=rows.stride,
        grid_offsets=grid_offsets,
        n_row_pairs=n_row_pairs,
        n_column_pairs=n_column_pairs,
    )
    return RopeTable(rope, rows)
