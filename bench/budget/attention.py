"""The budget's rows for attention, and for the kernels around it."""

from collections.abc import Iterator
from itertools import product

from bench.budget.rows import Pass, Row, Trips, recorded
from dequant import CACHE_FORMATS
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan, split_gpu, tiled_gpu
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, quantize_pages, store
from graphs.cache.shape import CENTRED_PAGE_SIZE
from graphs.rope import Rope, rope_table
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, DeviceFacts, ceil_div

_FORMATS, _HEAD_SIZES = ("q8_0", "q4_0", "f16", "kv4", "kv3", "kv2"), (64, 128, 256, 512)
_HEADS, _KV_HEADS, _KEYS, _PAGES = 32, 8, 8192, 256


def _record(facts: DeviceFacts, spec: AttentionSpec, path: str) -> CommandGraph:
    graph, shape, anything = CommandGraph(facts), spec.cache, Buffer(1 << 20)
    size, n_tokens, n_fp16_pages = shape.layout.head_dim, spec.n_rows, _PAGES * shape.has_fp16_pages
    pool, table = (
        PagePool(facts, shape, _PAGES, n_fp16_pages),
        rope_table(graph, Rope(anything, size, False), anything, 1),
    )
    q, kv = Rows.scratch(n_tokens, _HEADS * size), Rows.scratch(n_tokens, _KV_HEADS * size)
    queries = store(graph, pool, q=q, kv=(kv, kv), slots=anything, table=table)
    index = BatchIndex(1, n_tokens, _PAGES, n_fp16_pages=n_fp16_pages)
    if shape.layout.centred:
        quantize_pages(graph, pool, index, 1)
    pool.fp16_pool = None  # their kernels are those of an f16 cache
    attend(graph, plan(spec, facts, Policy(path)), AttentionCall(pool, index, queries, q, anything))
    return graph


def _tiled_pass(shape: tiled_gpu.TiledShape, size: int) -> Pass:
    """Opening the keys, and then sixteen at a time for a slice of K and of V."""
    steps = shape.keys // 16
    return Pass([Trips(steps)], dpas=steps * size / shape.slices / 4)


def _split_pass(shape: split_gpu.SplitShape, layout: HeadLayout, lanes: int) -> Pass:
    """Scores, a few runs of K at a time, and then values. The kernel is the same for any group of up to eight heads."""
    runs, sub_groups = layout.head_dim // 32, shape.items // lanes
    strips, turns = shape.keys // shape.items, ceil_div(runs, lanes // 4)
    scores = Trips(strips, Trips(turns)) if min(strips, turns) > 1 else Trips(strips * turns)
    centres = [Trips(shape.keys // CENTRED_PAGE_SIZE)] * layout.type_k.centred
    return Pass(
        [scores, *centres, Trips(shape.keys // 16 * runs // sub_groups)],
        nbytes=shape.keys * layout.token_bytes / sub_groups,
    )


def rows(facts: DeviceFacts) -> Iterator[Row]:
    """Each kernel is the first candidate for its job."""
    for name, size in product(_FORMATS, _HEAD_SIZES):
        format = CACHE_FORMATS[name]
        layout = HeadLayout(size, size, format, format, rotate=format.quantized)
        prompt, decode = (
            AttentionSpec(CacheShape(_KV_HEADS, layout, exact=128), _HEADS, n, _KEYS, n) for n in (512, 1)
        )
        tiled, split = tiled_gpu.chosen_shape(prompt, facts), split_gpu.chosen_shape(decode, facts)
        assert tiled and split
        tiles, step = _record(facts, prompt, "tiled"), _record(facts, decode, "split")
        yield Row(f"tiled {name} {size}", recorded(tiles, "attention_tiled"), _tiled_pass(tiled, size))
        yield Row(
            f"split {name} {size}", recorded(step, "attention_split"), _split_pass(split, layout, facts.hardware.lanes)
        )
        yield Row(f"store {name} {size}", recorded(step, "store"))
        if format.centred:
            yield Row(f"quantize {name} {size}", recorded(step, "quantize_rows"))
        if name == _FORMATS[0]:
            yield Row(f"merge {size}", recorded(step, "merge"))
