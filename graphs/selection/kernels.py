"""Builds the selection's three kernels, and chooses among the forms of the scan."""

from functools import cache
from typing import NamedTuple

from graphs.attention import call
from graphs.cache.block_key import BlockKeyLayout
from graphs.selection.spec import SelectionSpec
from sycl_backend import DeviceFacts, Kernel, ceil_div, constants, read_cl, round_up, xmx_code

XMX_VARIANT = "index scan on XMX"
SCORE_STEP = 64
"""A row of scores is padded to this, which every tile of blocks divides."""

_TILE_HEADS = 8  # XMX multiplies this many rows at once.
_TILE_TAIL_BYTES = 64  # These hold the scales and starts of a `QueryTile` in tiles.cl.
_SCAN_SUB_GROUPS = 8
_TOP_ITEMS = 512
_REGISTER_KEY_BYTES = 512  # A lane of the XMX kernel keeps this much of its keys in registers.


class ScanKernel(NamedTuple):
    """A kernel that scores blocks, and how it divides the work."""

    kernel: Kernel
    tile_blocks: int
    """A CPU's task, or a GPU's sub-group, scores this many blocks at a time."""
    splits_per_task: int
    """A GPU's work-group has this many sub-groups, each with a split of the blocks."""
    uses_xmx: bool = False


def padded_heads(n_heads: int) -> int:
    """A tile of queries holds the heads of two queries, or some of one query's."""
    return _TILE_HEADS // 2 if n_heads <= _TILE_HEADS // 2 else round_up(n_heads, _TILE_HEADS)


def query_bytes(spec: SelectionSpec) -> int:
    """Return the size of the batch's queries, as `index_queries` writes them."""
    n_tiles = ceil_div(spec.n_rows * padded_heads(spec.n_heads), _TILE_HEADS)
    return n_tiles * (_TILE_HEADS * spec.layout.value_bytes + _TILE_TAIL_BYTES)


def _batch_code() -> str:
    # Only `Segment` is needed from call.cl, so its head sizes do not matter.
    segment = constants(HEAD_V=0, PADDED_K=0) + read_cl(call.__file__, "call")
    return segment + constants(SCORE_STEP=SCORE_STEP) + read_cl(__file__, "batch")


def _tile_code(layout: BlockKeyLayout, n_heads: int) -> str:
    return layout.code() + constants(HEADS=n_heads, PADDED_HEADS=padded_heads(n_heads)) + read_cl(__file__, "tiles")


@cache
def queries_kernel(layout: BlockKeyLayout, n_heads: int) -> Kernel:
    return Kernel("index_queries", _tile_code(layout, n_heads), read_cl(__file__, "queries"))


@cache
def _cpu_scan(layout: BlockKeyLayout, n_heads: int, lanes: int) -> ScanKernel:
    # The sums of four heads take half of the vector registers, of which AVX2 has 16 and AVX-512 has 32.
    groups = lanes // 4
    parts = constants(GROUPS=groups), _batch_code(), _tile_code(layout, n_heads), read_cl(__file__, "scan_cpu")
    return ScanKernel(Kernel("index_scan", *parts), groups * lanes, splits_per_task=1)


@cache
def _gpu_scan(layout: BlockKeyLayout, n_heads: int, lanes: int, xmx: bool) -> ScanKernel:
    groups = min(2, _REGISTER_KEY_BYTES // layout.value_bytes) if xmx else 1
    kernel = Kernel(
        "index_scan_gpu",
        constants(GROUPS=groups, SUB_GROUPS=_SCAN_SUB_GROUPS),
        xmx_code(xmx),
        _batch_code(),
        _tile_code(layout, n_heads),
        read_cl(__file__, "scan_gpu"),
        group_size=_SCAN_SUB_GROUPS * lanes,
        large_registers=xmx,
    )
    return ScanKernel(kernel, groups * lanes, _SCAN_SUB_GROUPS, xmx)


def scan_kernel(spec: SelectionSpec, facts: DeviceFacts) -> ScanKernel:
    hardware = facts.hardware
    if hardware.family == "cpu":
        return _cpu_scan(spec.layout, spec.n_heads, hardware.lanes)
    xmx = hardware.xmx and spec.layout.quantized and facts.allows(XMX_VARIANT)
    return _gpu_scan(spec.layout, spec.n_heads, hardware.lanes, xmx)


@cache
def top_kernel(family: str) -> Kernel:
    if family == "cpu":
        return Kernel("top_blocks", _batch_code(), read_cl(__file__, "top_cpu"))
    parts = constants(GROUP_ITEMS=_TOP_ITEMS), _batch_code(), read_cl(__file__, "top_gpu")
    return Kernel("top_blocks_gpu", *parts, group_size=_TOP_ITEMS)
