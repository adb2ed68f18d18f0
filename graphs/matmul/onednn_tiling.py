"""Cuts a matmul into oneDNN calls.

oneDNN builds a kernel for each shape, so the shapes must be few. The weights of a call are first copied into a layout
that oneDNN takes, and that copy should stay in the GPU's L2 cache.

A call is a batch of equal products, here called tiles. A tile has a fixed number of slots for input rows. A slot holds
a token, or in an MoE layer a choice (one token's use of one expert), or nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

from graphs.matmul.onednn_formats import StagedFormat
from graphs.matmul.problem import MatmulProblem
from graphs.rows import ROW_STEP
from sycl_backend import DeviceFacts, ceil_div, round_up

# With more slots in a call than this, oneDNN may want room to copy both operands on Alchemist.
_MAX_CALL_SLOTS = 1024
_MAX_CALL_ROWS = 4096
_MIN_DENSE_TILE = 64
_MIN_EXPERT_TILE = 32
_TILE_STEP = 256  # Smaller tiles are powers of two, and larger ones are multiples of this.
# A call's staged weights take this much at the most. A card's L2 has 16 MiB or more, and an integrated GPU's 4 or 8.
_DISCRETE_WEIGHT_BYTES = 12 << 20
_INTEGRATED_WEIGHT_BYTES = 4 << 20


class CallSlots(NamedTuple):
    """The input rows of one call."""

    first_slot: int
    n_tiles: int
    tile_size: int

    @property
    def n_slots(self) -> int:
        return self.n_tiles * self.tile_size


def _power_of_two_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _power_of_two_below(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def _dense_tile_size(n_tokens: int) -> int:
    """Round `n_tokens` up to one of a few sizes, as far as one call can take them."""
    if n_tokens < _TILE_STEP:
        return max(_power_of_two_above(n_tokens), _MIN_DENSE_TILE)
    return min(round_up(n_tokens, _TILE_STEP), _MAX_CALL_SLOTS)


class Tiling:
    """The calls of one matmul.

    In a dense layer, a call is one tile of tokens. In an MoE layer, Python never learns how many choices an expert
    got. Each expert's choices fill tiles of one size, each tile gets a copy of its expert's weights, and the calls
    cover as many tiles as any routing can need.

    The `max_` figures size buffers. They never shrink as the batch grows, so the largest batch's memory serves all.
    """

    def __init__(self, facts: DeviceFacts, problem: MatmulProblem) -> None:
        self._weight_bytes = _DISCRETE_WEIGHT_BYTES if facts.hardware.discrete else _INTEGRATED_WEIGHT_BYTES
        self._columns = problem.matrix.padded_columns
        self._n_tokens = problem.n_input_rows
        routes = problem.routes
        self.routed = routes is not None
        if routes:
            # A tile has room for one and a half times the mean number of choices, so most experts need only one.
            roomy_size = _power_of_two_above(ceil_div(3 * routes.n_choices, 2 * routes.n_experts))
            self.tile_size = min(max(roomy_size, _MIN_EXPERT_TILE), _TILE_STEP)
            # At most `n_ranges` experts are in use, and each may leave all but one slot of its last tile empty.
            self.n_tiles = (routes.n_choices + routes.n_ranges * (self.tile_size - 1)) // self.tile_size
            # All calls have the same number of tiles, so the last one may reach past `n_tiles`.
            self.max_slots = round_up(routes.n_choices + routes.n_ranges * self.tile_size, _TILE_STEP) + _MAX_CALL_SLOTS
            self.max_call_slots = _MAX_CALL_SLOTS
        else:
            self.tile_size = _dense_tile_size(self._n_tokens)
            self.max_slots = round_up(self._n_tokens, _TILE_STEP)
            self.max_call_slots = self.tile_size

    @property
    def max_tiles(self) -> int:
        return self.max_slots // _MIN_EXPERT_TILE

    def _rows_that_fit(self, staged: StagedFormat) -> int:
        return self._weight_bytes // sum(staged.row_bytes(self._columns).values())

    def rows_per_call(self, staged: StagedFormat, n_rows: int) -> int:
        """Return all `n_rows` if they fit, or else a power of two, which a GPU's work-groups share out evenly."""
        max_rows = min(max(self._rows_that_fit(staged), ROW_STEP), _MAX_CALL_ROWS)
        return n_rows if n_rows <= max_rows else _power_of_two_below(max_rows)

    def max_call_tiles(self, staged: StagedFormat, n_rows: int) -> int:
        """Return the most tiles that a call can have, given that each has its own copy of the weights."""
        if not self.routed:
            return 1
        n_copies = self._rows_that_fit(staged) // self.rows_per_call(staged, n_rows)
        return min(_power_of_two_below(n_copies), _MAX_CALL_SLOTS // _MIN_EXPERT_TILE)

    def calls(self, staged: StagedFormat, n_rows: int) -> Iterator[CallSlots]:
        """Yield the slots of each call that is needed to multiply the whole batch by one set of weight rows."""
        if not self.routed:
            for first_token in range(0, self._n_tokens, _MAX_CALL_SLOTS):
                yield CallSlots(first_token, 1, _dense_tile_size(self._n_tokens - first_token))
            return
        tiles_per_call = min(
            self.max_call_tiles(staged, n_rows), _MAX_CALL_SLOTS // self.tile_size, _power_of_two_above(self.n_tiles)
        )
        for first_tile in range(0, self.n_tiles, tiles_per_call):
            yield CallSlots(first_tile * self.tile_size, tiles_per_call, self.tile_size)
