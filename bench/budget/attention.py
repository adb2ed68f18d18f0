"""The budget's rows for the attention kernels, and for those that write the KV cache.

Each kernel is obtained by recording its operation at a real model's sizes. Nothing is allocated or run. The "centred"
cache types are kv4, kv3 and kv2, which store a mean (the centre) for each page and quantize the differences from it.
"""

from collections.abc import Iterator
from itertools import product

from bench.budget.rows import Pass, Row, Trips, last_kernel
from dequant import CACHE_FORMATS
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan, split_gpu, tiled_gpu
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, quantize_pages, store
from graphs.cache.shape import CENTRED_PAGE_SIZE
from graphs.rope import Rope, rope_table
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, DeviceFacts, ceil_div

_FORMATS = ("q8_0", "q4_0", "f16", "kv4", "kv3", "kv2")
_HEAD_SIZES = (64, 128, 256, 512)
_N_HEADS = 32
_N_KV_HEADS = 8
_N_KEYS = 8192
_N_PAGES = 256


def _record(facts: DeviceFacts, spec: AttentionSpec, path: str) -> CommandGraph:
    """Record one layer's RoPE, its writes to the cache, and its attention on `path`."""
    graph = CommandGraph(facts)
    unused = Buffer(1 << 20)
    shape = spec.cache
    head_size = shape.layout.head_dim
    n_tokens = spec.n_rows
    n_fp16_pages = _N_PAGES if shape.has_fp16_pages else 0
    pool = PagePool(facts, shape, _N_PAGES, n_fp16_pages)
    table = rope_table(graph, Rope(unused, head_size, False), unused, 1)
    q = Rows.scratch(n_tokens, _N_HEADS * head_size)
    kv = Rows.scratch(n_tokens, _N_KV_HEADS * head_size)
    queries = store(graph, pool, q=q, kv=(kv, kv), slots=unused, table=table)
    index = BatchIndex(1, n_tokens, _N_PAGES, n_fp16_pages=n_fp16_pages)
    if shape.layout.centred:
        quantize_pages(graph, pool, index, 1)
    # Attention over the FP16 pages uses the kernels of an f16 cache, which has rows of its own.
    pool.fp16_pool = None
    attend(graph, plan(spec, facts, Policy(path)), AttentionCall(pool, index, queries, q, unused))
    return graph


def _tiled_pass(shape: tiled_gpu.TiledShape, head_size: int) -> Pass:
    """A pass dequantizes a tile of keys. Its inner loop takes 16 of them at a time, for one slice of K and of V."""
    n_steps = shape.keys // 16
    return Pass([Trips(n_steps)], dpas=n_steps * head_size / shape.slices / 4)


def _split_pass(shape: split_gpu.SplitShape, layout: HeadLayout, lanes: int) -> Pass:
    """A pass computes the scores of a tile of keys, and then the weighted sum of their values.

    The kernel is the same for any GQA group of up to eight query heads.
    """
    n_sub_blocks = layout.head_dim // 32
    n_sub_groups = shape.items // lanes
    keys_per_lane = shape.keys // shape.items
    steps_per_key = ceil_div(n_sub_blocks, lanes // 4)
    # The compiler removes a loop that has only one trip.
    if keys_per_lane > 1 and steps_per_key > 1:
        loops = [Trips(keys_per_lane, Trips(steps_per_key))]
    else:
        loops = [Trips(keys_per_lane * steps_per_key)]
    if layout.type_k.centred:
        loops.append(Trips(shape.keys // CENTRED_PAGE_SIZE))  # This loop handles each page's centre.
    loops.append(Trips(shape.keys // 16 * n_sub_blocks // n_sub_groups))  # This loop handles the values.
    return Pass(loops, nbytes=shape.keys * layout.token_bytes / n_sub_groups)


def rows(facts: DeviceFacts) -> Iterator[Row]:
    """Yield the kernels that run by default, before any tuning."""
    for name, head_size in product(_FORMATS, _HEAD_SIZES):
        format = CACHE_FORMATS[name]
        layout = HeadLayout(head_size, head_size, format, format, rotate=format.quantized)
        cache = CacheShape(_N_KV_HEADS, layout, exact=128)
        prefill_spec = AttentionSpec(cache, _N_HEADS, 512, _N_KEYS, 512)
        decode_spec = AttentionSpec(cache, _N_HEADS, 1, _N_KEYS, 1)
        tiled_shape = tiled_gpu.chosen_shape(prefill_spec, facts)
        split_shape = split_gpu.chosen_shape(decode_spec, facts)
        assert tiled_shape and split_shape
        prefill = _record(facts, prefill_spec, "tiled")
        decode = _record(facts, decode_spec, "split")

        label = f"{name} {head_size}"
        yield Row(f"tiled {label}", last_kernel(prefill, "attention_tiled"), _tiled_pass(tiled_shape, head_size))
        split_pass = _split_pass(split_shape, layout, facts.hardware.lanes)
        yield Row(f"split {label}", last_kernel(decode, "attention_split"), split_pass)
        yield Row(f"store {label}", last_kernel(decode, "store"))
        if format.centred:
            yield Row(f"quantize {label}", last_kernel(decode, "quantize_rows"))
        if name == _FORMATS[0]:  # The merge kernel does not depend on the cache type.
            yield Row(f"merge {head_size}", last_kernel(decode, "merge"))
