"""Lists the kernels of sparse attention's indexer for `syclama-test-ops budget`, at the shapes of Qwen 4's models."""

from collections.abc import Iterator

from bench.budget.rows import Pass, Row, Trips, last_kernel
from graphs.cache import BatchIndex
from graphs.cache.block_key import BlockKeyLayout
from graphs.rows import Rows
from graphs.selection import SelectionSpec, select_blocks
from graphs.selection.kernels import scan_kernel
from sycl_backend import Buffer, CommandGraph, DeviceFacts

_HEADS_AND_SIZES = ((16, 256), (4, 256), (4, 128))
_N_KEYS = 131072
_PREFILL_ROWS = 32


def _spec(n_heads: int, head_size: int, quantized: bool = True) -> SelectionSpec:
    layout = BlockKeyLayout(head_size, quantized)
    return SelectionSpec(layout, n_heads, block_size=4, n_blocks=512, page_size=64, n_keys=_N_KEYS, n_rows=1)


def _record(facts: DeviceFacts, spec: SelectionSpec) -> CommandGraph:
    graph = CommandGraph(facts)
    unused = Buffer(1 << 20)
    queries = Rows.scratch(1, spec.n_heads * spec.layout.head_dim)
    select_blocks(graph, spec, queries, unused, 0, BatchIndex(1, 1, 1), unused)
    return graph


def _scan_rows(facts: DeviceFacts, spec: SelectionSpec, label: str) -> Iterator[Row]:
    """A pass is a sub-group's work on one sequence: it finds the sequence, and scores one tile of blocks."""
    scan = scan_kernel(spec, facts)
    n_turns = _PREFILL_ROWS * min(spec.n_heads, 8) // 8
    n_products = _PREFILL_ROWS * spec.n_heads * spec.layout.head_dim * scan.tile_blocks
    prefill = Pass([Trips(1), Trips(1, Trips(n_turns))], dpas=n_products / (8 * 32 * facts.hardware.lanes))
    yield Row(f"index scan {label} prefill", scan.kernel, prefill)
    decode = Pass([Trips(1), Trips(1, Trips(1))], nbytes=scan.tile_blocks * spec.layout.key_bytes)
    yield Row(f"index scan {label} decode", scan.kernel, decode)


def rows(facts: DeviceFacts) -> Iterator[Row]:
    for n_heads, head_size in _HEADS_AND_SIZES:
        spec = _spec(n_heads, head_size)
        label = f"{n_heads} x {head_size}"
        yield Row(f"index queries {label}", last_kernel(_record(facts, spec), "index_queries"))
        yield from _scan_rows(facts, spec, label)
    graph = _record(facts, _spec(16, 256, quantized=False))
    yield Row("index queries f32", last_kernel(graph, "index_queries"))
    yield Row("index scan f32", last_kernel(graph, "index_scan"))
    yield Row("index top-k", last_kernel(graph, "top_blocks"))
