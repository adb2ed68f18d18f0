"""The operations of an image encoder that a language model lacks. Each has a row for each patch of a tile.

A patch's `coordinates` are two ints on the device: its row and its column, counted in patches.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from graphs.rope import Rope, RopeTable
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, read_cl

_COLOURS = ("red", "green", "blue")


class PatchRope(NamedTuple):
    """RoPE in two dimensions, over a whole head of `dims` values. Its pairs lie half a head apart, as in NeoX."""

    frequencies: Place
    """These are `dims / 4` floats, which serve both rows and columns."""
    dims: int
    columns_first: bool
    """The first half of the pairs turns with a patch's column, and the second with its row. Otherwise, the reverse."""


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, name))


def patch_pixels(
    graph: CommandGraph,
    pixels: Place,
    tile_width: Place,
    coordinates: Place,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    out: Rows,
) -> Rows:
    """Fill `out` with (pixel / 255 - mean) / std for patches of `size` by `size`, each as [channel][y][x].

    `pixels` are uint8 [height, width, 3], and `tile_width` is that width as an int on the device.
    """
    normalization: dict[str, Any] = {}
    for colour, colour_mean, colour_std in zip(_COLOURS, mean, std, strict=True):
        normalization[f"{colour}_scale"] = 1 / (255 * colour_std)
        normalization[f"{colour}_offset"] = -colour_mean / colour_std
    graph.launch(
        _kernel("patch_pixels"),
        out.count * size * size,
        grain=4096,
        pixels=pixels,
        tile_width=tile_width,
        coordinates=coordinates,
        size=size,
        **normalization,
        out=out.place,
        stride=out.stride,
    )
    return out


def add_table_rows(graph: CommandGraph, x: Rows, table: Place, indices: Place, weights: Place, n_terms: int) -> Rows:
    """Add to each row of `x`, in place, a weighted sum of rows of f32 [rows, x.width] `table`.

    `indices` and `weights` are [x.count, n_terms]. That serves lookups, sums of lookups and interpolation.
    """
    graph.launch(
        _kernel("add_table_rows"),
        x.count * ceil_div(x.width, 16),
        grain=512,
        x=x.place,
        stride=x.stride,
        width=x.width,
        table=table,
        indices=indices,
        weights=weights,
        n_terms=n_terms,
    )
    return x


def patch_rope_table(graph: CommandGraph, rope: PatchRope, coordinates: Place, n_patches: int) -> RopeTable:
    """Compute the cosines and sines that `graphs.cache.store` applies to Q and K."""
    rows = Rows.scratch(n_patches, 2 * rope.dims + 1, kind="RoPE table")
    graph.launch(
        _kernel("patch_rope_table"),
        n_patches * rope.dims // 2,
        grain=64,
        coordinates=coordinates,
        frequencies=rope.frequencies,
        dims=rope.dims,
        columns_first=rope.columns_first,
        table=rows.place,
        stride=rows.stride,
    )
    return RopeTable(Rope(rope.frequencies, rope.dims, interleaved=False), rows)
