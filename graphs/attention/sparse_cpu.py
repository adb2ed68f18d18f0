"""Sizes the CPU kernel of the `sparse` path, sparse_cpu.cl. A row is one query and one head."""

from functools import cache

from graphs.attention import split, tiled
from graphs.attention.call import call_code
from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, Scratch, ceil_div, constants, read_cl, round_up

_BLOCK_KEYS = 64
_MAX_ROWS = 32
_MIN_KEYS_PER_SPLIT = 128
_TASKS_PER_UNIT = 4
_CACHE_LINE_BYTES = 64


def _max_rows(decode_rows: int) -> int:
    return round_up(_MAX_ROWS, split.cpu_tile_rows(decode_rows))


def _tile_bytes(layout: HeadLayout) -> int:
    """Return the room for a worker's copy of some keys' K or V. A centred type's reader may read past the last row."""
    row_bytes = max(layout.type_k.row_bytes(layout.padded_k), layout.v_row_bytes)
    return _BLOCK_KEYS * row_bytes + _CACHE_LINE_BYTES


@cache
def _kernel(layout: HeadLayout, decode_rows: int) -> Kernel:
    return Kernel(
        "attention_sparse",
        call_code(layout),
        split.cpu_step_code(layout, decode_rows, _max_rows(decode_rows), _BLOCK_KEYS, scattered=True),
        constants(TILE_BYTES=_tile_bytes(layout)),
        read_cl(__file__, "sparse"),
        read_cl(__file__, "sparse_cpu"),
    )


def count_splits(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """Return into how many splits to divide each query's blocks. More queries never get more splits."""
    splits_to_fill = ceil_div(_TASKS_PER_UNIT * facts.hardware.compute_units, spec.n_rows * spec.cache.n_kv_heads)
    max_splits = min(spec.n_blocks * spec.block_size // _MIN_KEYS_PER_SPLIT, spec.n_blocks)
    return max(min(splits_to_fill, max_splits), 1)


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    layout = spec.cache.layout
    decode_rows = split.cpu_decode_rows(spec.gqa_ratio, facts.hardware.lanes)
    tasks_per_query = spec.cache.n_kv_heads * ceil_div(spec.gqa_ratio, _max_rows(decode_rows))
    tiles = Scratch(("chosen keys", _tile_bytes(layout)), facts.hardware.compute_units * _tile_bytes(layout))
    detail = tiled.describe_cpu_operands(layout)
    return KernelChoice(_kernel(layout, decode_rows), spec.n_rows * tasks_per_query, detail, ({"tiles": tiles},))
