"""Time an attention layer of Qwen 4's shape against dense attention: `python -m bench.sparse_attention`.

Both store their K and V in a q8_0 cache with the default exact ends, and attend. The sparse layer also stores its
indexer's keys, scans them and takes the top-k. The matmuls around attention are left out.

The indexer's keys and queries are random and independent, so each query's blocks are scattered over the whole context.
The variants take turns, and a dense one runs before each sparse one, which leaves none of its data in the CPU's caches.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dequant import CACHE_FORMATS
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan
from graphs.cache import BatchIndex, CacheShape, ExactEnds, ExactEndsTable, HeadLayout, PagePool, store
from graphs.cache.block_key import BlockKeyLayout
from graphs.cache.block_pool import BlockPool, store_block_keys
from graphs.cache.open_blocks import OpenBlocks
from graphs.int8 import Int8Prefill
from graphs.norm import Norm
from graphs.recurrent import Checkpoints
from graphs.rope import Rope, rope_table
from graphs.rows import Rows
from graphs.selection import SelectionSpec, select_blocks
from graphs.tuning.benchmark import random_normal, repeat_start, upload_rows
from graphs.tuning.blocks import random_blocks
from sycl_backend import CommandGraph, Device, ExecutableGraph, default_backend, round_up
from syclama.cli.console import Parser, bounded, guarded

# These are the defaults of Qwen4TextConfig and Qwen4MoeTextConfig in `transformers`.
_N_HEADS = 16
_N_KV_HEADS = 2
_HEAD_DIM = 256
_ROPE_DIMS = 64
_INDEXER_HEADS = {"Qwen 4": 16, "Qwen 4 MoE": 4}
_INDEXER_KEY = BlockKeyLayout(256, quantized=True)
_BLOCK_SIZE = 4
_N_BLOCKS = 512

_Q8_0 = CACHE_FORMATS["q8_0"]
_SHAPE = CacheShape(_N_KV_HEADS, HeadLayout(_HEAD_DIM, _HEAD_DIM, _Q8_0, _Q8_0, rotate=True), exact=128)
# A decode step of one layer is so short that the launch would count, which a model pays once for all of its layers.
_DECODE_LAYERS = 4
_DECODE_TURNS_PER_REPETITION = 8


def _fill_with_random_tokens(device: Device, pool: PagePool) -> None:
    """Write one random page, and copy it to all others."""
    shape = pool.shape
    n_rows = shape.page_size * shape.n_kv_heads
    tokens = random_blocks(np.random.default_rng(0), shape.layout.type_k.name, n_rows, 2 * _HEAD_DIM)
    pool.write_tokens(device, [0], tokens.reshape(shape.page_size, shape.n_kv_heads, -1))
    repeat_start(device, pool.page(0).buffer, shape.page_bytes)


def _fill_with_random_keys(device: Device, pool: BlockPool) -> None:
    """Write keys that all differ, since equal ones would be chosen together."""
    layout = pool.layout
    shape = (pool.keys.nbytes // layout.key_bytes, layout.key_bytes)
    keys = np.random.default_rng(1).integers(-127, 128, shape, np.int8)
    keys[:, layout.value_bytes :].view(np.float32)[:] = 1 / 73  # This scale gives the values a variance of 1.
    device.write(pool.keys, keys)
    device.write(pool.open_blocks, np.zeros(pool.open_blocks.nbytes, np.uint8))


class Layers:
    """Some layers' caches with `depth` positions each, and a batch of `n_rows` more."""

    def __init__(self, device: Device, depth: int, n_rows: int, n_layers: int) -> None:
        self.device = device
        self.spec = AttentionSpec(_SHAPE, _N_HEADS, n_rows, depth + n_rows, n_rows)
        page_size = _SHAPE.page_size
        ends = ExactEnds.of(_SHAPE)
        n_fp16_pages = ends.fp16_pages_for(1, max(n_rows, page_size), page_size)
        table = ExactEndsTable(round_up(depth + n_rows, page_size), page_size, None, ends, n_fp16_pages)
        for start in range(0, depth, page_size):
            table.append({0: min(page_size, depth - start)})
        self._index = BatchIndex(1, n_rows, table.n_pages, n_fp16_pages=n_fp16_pages)
        device.allocate(self._index.buffers)
        self._index.write(device, table, {0: n_rows}, table.append({0: n_rows}))
        open_blocks = OpenBlocks(_BLOCK_SIZE, Checkpoints(n_slots=2), n_sequences=1, n_recent=1)
        open_blocks.start_at(0, depth)
        self._block_rows = device.upload(open_blocks.append({0: n_rows}, n_rows))

        self._pools = []
        for _ in range(n_layers):
            pool = PagePool(device.facts, _SHAPE, table.n_pages, n_fp16_pages)
            block_pool = BlockPool(_INDEXER_KEY, _BLOCK_SIZE, _ROPE_DIMS, page_size, table.n_pages, open_blocks.n_slots)
            device.allocate([*pool.buffers, *block_pool.buffers], "the caches")
            assert pool.fp16_pool
            _fill_with_random_tokens(device, pool)
            _fill_with_random_tokens(device, pool.fp16_pool)
            _fill_with_random_keys(device, block_pool)
            self._pools.append((pool, block_pool))

        frequencies = np.geomspace(1, 1e-7, _ROPE_DIMS // 2, dtype=np.float32)
        self._rope = Rope(device.upload(frequencies), _ROPE_DIMS, interleaved=False)
        self._positions = device.upload(np.arange(depth, depth + n_rows, dtype=np.int32))
        self._norm = Norm(device.upload(np.ones(_INDEXER_KEY.head_dim, np.float32)), 1e-6)
        self.chosen = device.buffer(4 * n_rows * (_N_BLOCKS + 1))

    def _random_rows(self, seed: int, width: int) -> Rows:
        return upload_rows(self.device, random_normal(seed, self.spec.n_rows, width))

    def record(self, indexer_heads: int = 0, int8: Int8Prefill = Int8Prefill.OFF) -> ExecutableGraph:
        """Return the batch's pass through all layers. Without `indexer_heads`, attention is dense."""
        index = self._index
        spec = replace(self.spec, int8=int8)
        n_rows = spec.n_rows
        q = self._random_rows(0, _N_HEADS * _HEAD_DIM)
        kv = (self._random_rows(1, _N_KV_HEADS * _HEAD_DIM), self._random_rows(2, _N_KV_HEADS * _HEAD_DIM))
        out = self._random_rows(3, q.width)
        lse = self._random_rows(4, _N_HEADS).place
        if indexer_heads:
            spec = replace(spec, n_blocks=_N_BLOCKS + 1, block_size=_BLOCK_SIZE)

        graph = CommandGraph(self.device.facts)
        table = rope_table(graph, self._rope, self._positions, n_rows)
        for layer, (pool, block_pool) in enumerate(self._pools):
            queries = store(graph, pool, q=q, kv=kv, slots=index.slots(1), fp16_slots=index.fp16_slots(1), table=table)
            if indexer_heads:
                indexer_queries = store_block_keys(
                    graph,
                    block_pool,
                    k=self._random_rows(5, _INDEXER_KEY.head_dim),
                    k_norm=self._norm,
                    q=self._random_rows(6 + layer, indexer_heads * _INDEXER_KEY.head_dim),
                    q_norm=self._norm,
                    table=table,
                    block_rows=self._block_rows,
                    slots=index.slots(1),
                )
                assert indexer_queries
                selection = SelectionSpec(
                    _INDEXER_KEY, indexer_heads, _BLOCK_SIZE, _N_BLOCKS, _SHAPE.page_size, spec.n_keys, n_rows
                )
                select_blocks(
                    graph, selection, indexer_queries, block_pool.keys, block_pool.page_bytes, index, self.chosen
                )
            call = AttentionCall(pool, index, queries, out, lse, blocks=self.chosen)
            attend(graph, plan(spec, graph.facts, Policy()), call)
        return ExecutableGraph(self.device, graph)

    def count_chosen_pages(self) -> float:
        """Return in how many pages a query's blocks lay in the latest sparse run, on average."""
        table = self.device.read(self.chosen, (self.spec.n_rows, _N_BLOCKS + 1), np.int32)
        return statistics.mean(len(np.unique(row[row >= 0] * _BLOCK_SIZE // _SHAPE.page_size)) for row in table)


def _median_seconds(device: Device, graphs: dict[str, ExecutableGraph], n_turns: int) -> dict[str, float]:
    """Run the graphs in turns. The first turn only warms up."""
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(n_turns + 1):
        for name, graph in graphs.items():
            start = time.perf_counter()
            graph.run()
            device.wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def _measure(device: Device, depth: int, n_rows: int, n_repetitions: int) -> None:
    is_decode = n_rows == 1
    n_layers = _DECODE_LAYERS if is_decode else 1
    layers = Layers(device, depth, n_rows, n_layers)
    first_model, second_model = _INDEXER_HEADS
    graphs = {
        "dense": layers.record(),
        first_model: layers.record(_INDEXER_HEADS[first_model]),
        "int8": layers.record(int8=Int8Prefill.IF_FASTER),
        second_model: layers.record(_INDEXER_HEADS[second_model]),
    }
    n_turns = n_repetitions * _DECODE_TURNS_PER_REPETITION if is_decode else n_repetitions
    ms = {name: 1000 * seconds / n_layers for name, seconds in _median_seconds(device, graphs, n_turns).items()}

    phase = "decode" if is_decode else f"prefill of {n_rows}"
    print(f"{phase} at depth {depth}, with a query's blocks in {layers.count_chosen_pages():.0f} pages:")
    print(f"  dense: {ms['dense']:.3f} ms" + ("" if is_decode else f", and {ms['int8']:.3f} ms with int8 prefill"))
    for model in _INDEXER_HEADS:
        line = f"  {model}: {ms[model]:.3f} ms, {ms[model] / ms['dense']:.3f} of dense"
        print(line + ("" if is_decode else f", {ms[model] / ms['int8']:.3f} of int8"), flush=True)


def _run(arguments: argparse.Namespace) -> None:
    device = default_backend().open("cpu")
    for depth in arguments.depth:
        for n_rows in arguments.batch:
            _measure(device, depth, n_rows, arguments.repetitions)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="python -m bench.sparse_attention", description="Time sparse against dense attention on a CPU."
    )
    parser.add_argument("-d", "--depth", type=bounded(int, 1, 1 << 19), nargs="+", default=[32768, 131072])
    parser.add_argument("-b", "--batch", type=bounded(int, 1, 4096), nargs="+", default=[256, 1], help="1 is decode")
    parser.add_argument("-r", "--repetitions", type=bounded(int, 1, 1000), default=3)
    arguments = parser.parse_args(argv)
    return guarded(lambda: _run(arguments))


if __name__ == "__main__":
    sys.exit(main())
