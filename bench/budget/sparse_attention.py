"""Lists attention over chosen blocks for `syclama-test-ops budget`, at Qwen 4's sizes.

A "sparse decode" row counts one pass of the main loop against the bytes that it reads. A "sparse prefill" row counts
all launches of a batch whole, with the exact ends and the merge. It divides that by the dpas that FP16 products of the
chosen keys would need, so that it compares with a "tiled" row.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from bench.budget.assembly import Assembly
from bench.budget.cards import LIMITS
from bench.budget.costs import KERNELS
from bench.budget.costs.sparse_attention import sparse_pass_loops
from bench.budget.rows import Count, Pass, Row
from bench.budget.timing import count_kernel
from bench.budget.work import Batch, Call, Context, Work
from dequant import CACHE_FORMATS
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan, sparse_gpu
from graphs.attention.gpu import KEY_TILE
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, DeviceFacts, Kernel, ceil_div
from sycl_backend.command_graph import Launch
from sycl_backend.generations import CARDS

_PREFILL_FORMATS = ("q8_0", "q4_0", "f16", "kv4", "kv3", "kv2")
_GQA_RATIOS = (8, 12)
_N_KV_HEADS = 2
_HEAD_SIZE = 256
_N_BLOCKS = 513
_BLOCK_SIZE = 4
_N_QUERIES = 512
_N_KEYS = 32768
_N_PAGES = 512
_DPAS_ROWS = 8


def _spec(name: str, gqa_ratio: int) -> AttentionSpec:
    """Describe a decode step."""
    format = CACHE_FORMATS[name]
    layout = HeadLayout(_HEAD_SIZE, _HEAD_SIZE, format, format, rotate=True)
    cache = CacheShape(_N_KV_HEADS, layout, exact=128)  # The last 128 positions are kept in FP16, as by default.
    return AttentionSpec(cache, _N_KV_HEADS * gqa_ratio, 1, _N_KEYS, 1, n_blocks=_N_BLOCKS, block_size=_BLOCK_SIZE)


def _decode_pass(spec: AttentionSpec, facts: DeviceFacts) -> Pass:
    shape = sparse_gpu.chosen_shape(spec, facts)
    assert shape
    layout = spec.cache.layout
    lanes = facts.hardware.lanes
    n_rows = min(spec.gqa_ratio, shape.rows)
    loops = sparse_pass_loops(shape, layout, shape.keys, n_rows, lanes, sparse_gpu.slots_per_centre(spec))
    n_sub_groups = ceil_div(spec.gqa_ratio, shape.rows) * shape.items // lanes
    return Pass(loops, shape.keys * layout.token_bytes / n_sub_groups)


def _count_prefill(card: str, spec: AttentionSpec, compile: Callable[[Kernel], Assembly]) -> Count:
    """Return the totals for one tile of keys and eight rows."""
    facts = CARDS[card]
    n_fp16_pages = _N_PAGES if spec.cache.has_fp16_pages else 0
    pool = PagePool(facts, spec.cache, _N_PAGES, n_fp16_pages)
    index = BatchIndex(1, _N_QUERIES, _N_PAGES, n_fp16_pages=n_fp16_pages)
    unused = Buffer(1 << 20)
    out = Rows.scratch(_N_QUERIES, spec.n_heads * _HEAD_SIZE)
    graph = CommandGraph(facts)
    attend(graph, plan(spec, facts, Policy()), AttentionCall(pool, index, unused, out, unused, blocks=unused))

    batch = Batch(_N_QUERIES, _N_KEYS - _N_QUERIES, 0)
    fp16_index = index.fp16_index.buffer if index.fp16_index else None
    context = Context(facts, LIMITS[card], batch, layer_attention=spec, fp16_index=fp16_index)
    n_passes = _N_QUERIES * spec.n_heads / _DPAS_ROWS * _N_BLOCKS * _BLOCK_SIZE / KEY_TILE
    instructions = 0.0
    cycles = 0.0
    for launch in graph.steps:
        assert isinstance(launch, Launch)
        call = Call(launch, compile(launch.kernel), context)
        work = KERNELS[launch.kernel.name](call)
        assert isinstance(work, Work)
        count = count_kernel(call.assembly, work.loops)
        instructions += call.n_groups * call.sub_groups * count.instructions
        cycles += call.n_groups * call.sub_groups * count.cycles
    return Count(instructions / n_passes, 2 * _HEAD_SIZE / facts.hardware.lanes, cycles / n_passes)


def rows(card: str) -> Iterator[Row]:
    """Yield the kernels that run before any tuning."""
    facts = CARDS[card]
    for name, gqa_ratio in product(CACHE_FORMATS, _GQA_RATIOS):
        spec = _spec(name, gqa_ratio)
        kernel = sparse_gpu.choose_kernel(spec, facts, n_splits=1).kernel
        label = f"{name} {gqa_ratio} rows"
        yield Row(f"sparse decode {label}", kernel, _decode_pass(spec, facts))
        if name in _PREFILL_FORMATS:
            prefill = replace(spec, n_queries=_N_QUERIES, n_rows=_N_QUERIES)
            yield Row(f"sparse prefill {label}", kernel, count_call=partial(_count_prefill, card, prefill))
