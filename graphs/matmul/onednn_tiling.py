"""How a product is cut into oneDNN calls of few shapes, whose staged weights stay in a GPU's L2."""

from collections.abc import Iterator
from typing import NamedTuple

from graphs.matmul.onednn_forms import Form
from graphs.matmul.product import Product
from graphs.rows import ROW_STEP
from sycl_backend import DeviceFacts, ceil_div, round_up

MOST_PLACES = 1024  # in one call; with more, oneDNN may want room to copy both operands on Alchemist
_MOST_ROWS = 4096
_FEWEST_IN_TILE, _TILE_STEP = 32, 256
_SLAB_BYTES, _SHARED_SLAB_BYTES = 12 << 20, 4 << 20  # a card's L2 has 16 MiB or more, and an integrated GPU's 4 or 8


class Block(NamedTuple):
    """The inputs of one call: `n_tiles` of `tile` places each. A place holds a token, a choice or nothing."""

    first_place: int
    n_tiles: int
    tile: int

    @property
    def n_places(self) -> int:
        return self.n_tiles * self.tile


def _power_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _power_below(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def _bucket(n_tokens: int) -> int:
    return max(_power_above(n_tokens), 64) if n_tokens < _TILE_STEP else round_up(n_tokens, _TILE_STEP)


class Tiling:
    """A dense layer's tokens are one tile, or several if they are very many.

    The host never learns how many choices an expert got. Each expert's fill tiles of one size, each tile gets a copy of
    its expert's weights, and the calls cover as many tiles as any routing can need.
    """

    def __init__(self, facts: DeviceFacts, product: Product) -> None:
        self._slab_bytes = _SLAB_BYTES if facts.hardware.discrete else _SHARED_SLAB_BYTES
        self._columns, self._n_tokens, self.routed = product.matrix.padded_columns, product.x.x.count, False
        self.tile = self.most_in_call = min(_bucket(self._n_tokens), MOST_PLACES)
        self.most_places = round_up(self._n_tokens, _TILE_STEP)
        if routes := product.routes:
            usual = ceil_div(3 * routes.n_choices, 2 * routes.n_experts)
            self.tile = min(max(_power_above(usual), _FEWEST_IN_TILE), _TILE_STEP)
            self.n_tiles = (routes.n_choices + routes.n_ranges * (self.tile - 1)) // self.tile
            # These grow with the batch, so that the largest one's memory serves all.
            self.most_places = round_up(routes.n_choices + routes.n_ranges * self.tile, _TILE_STEP) + MOST_PLACES
            self.routed, self.most_in_call = True, MOST_PLACES

    @property
    def most_tiles(self) -> int:
        return self.most_places // _FEWEST_IN_TILE

    def _rows_in_slab(self, form: Form) -> int:
        return self._slab_bytes // sum(form.row_bytes(self._columns).values())

    def rows_in_call(self, form: Form, n_rows: int) -> int:
        """All, or else a power of two, which a GPU's work-groups share out evenly."""
        most = min(max(self._rows_in_slab(form), ROW_STEP), _MOST_ROWS)
        return n_rows if n_rows <= most else _power_below(most)

    def most_tiles_in_call(self, form: Form, n_rows: int) -> int:
        fitting = self._rows_in_slab(form) // self.rows_in_call(form, n_rows)
        return min(_power_below(fitting), MOST_PLACES // _FEWEST_IN_TILE) if self.routed else 1

    def blocks(self, form: Form, n_rows: int) -> Iterator[Block]:
        if not self.routed:
            for first in range(0, self._n_tokens, MOST_PLACES):
                yield Block(first, 1, min(_bucket(self._n_tokens - first), MOST_PLACES))
            return
        count = min(self.most_tiles_in_call(form, n_rows), MOST_PLACES // self.tile, _power_above(self.n_tiles))
        for first in range(0, self.n_tiles, count):
            yield Block(first * self.tile, count, self.tile)
