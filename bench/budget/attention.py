"""The budget's rows for attention, and for the kernels around it."""

from collections.abc import Iterator
from itertools import product

from bench.budget.rows import Pass, Row, Trips, recorded
from dequant import FORMATS, Format
from graphs.attention import AttentionSpec, Call, Policy, attend, plan
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, store
from graphs.rope import Rope, rope_table
from graphs.rows import Rows
from sycl_backend import Buffer, DeviceFacts, Recording

_FORMATS, _HEAD_SIZES = ("q8_0", "q4_0", "f16"), (64, 128, 256, 512)
_HEADS, _KV_HEADS, _KEYS, _PAGES = 32, 8, 8192, 256


def _record(facts: DeviceFacts, layout: HeadLayout, size: int, n_tokens: int, policy: Policy) -> Recording:
    recording, shape, anything = Recording(facts), CacheShape(_KV_HEADS, layout), Buffer(1 << 20)
    pool, table = PagePool(facts, shape, _PAGES), rope_table(recording, Rope(anything, size, False), anything, 1)
    q, kv = Rows.scratch(n_tokens, _HEADS * size), Rows.scratch(n_tokens, _KV_HEADS * size)
    queries = store(recording, pool, q=q, kv=(kv, kv), slots=anything, table=table)
    chosen = plan(AttentionSpec(shape, _HEADS, n_tokens, _KEYS, n_tokens), facts, policy)
    attend(recording, chosen, Call(pool, BatchIndex(1, n_tokens, _PAGES), queries, q, anything))
    return recording


def _tiled_pass(format: Format, size: int) -> Pass:
    """Opening K and V and then sixteen keys at a time; or for a sliced head, bounds, opening, and adding up scores."""
    if size <= 128:
        return Pass([Trips(2), Trips(2)] * (size == 128) + [Trips(4)], dpas=size)
    bounds = [Trips(size // 32)] * 2 * format.quantized
    return Pass(bounds + [Trips(2), Trips(2)] * (size == 512) + [Trips(size // 64)], dpas=16)


def _split_pass(format: Format, size: int, lanes: int) -> Pass:
    """256 keys among 128 work-items: scores, two loops of softmax, and values."""
    keys = Trips(8 if size == 64 else 16)
    rows = Trips(1, Trips(size // 128, keys) if size > 128 else keys)
    softmax = Trips(256 // lanes)
    return Pass([rows, softmax, softmax, rows], nbytes=256 * 2 * format.row_bytes(size) * lanes / 128)


def rows(facts: DeviceFacts) -> Iterator[Row]:
    for name, size in product(_FORMATS, _HEAD_SIZES):
        format = FORMATS[name]
        layout = HeadLayout(size, size, format, format, rotate=format.quantized)
        prompt, decode = (
            _record(facts, layout, size, 512, Policy("tiled")),
            _record(facts, layout, size, 1, Policy("split")),
        )
        yield Row(f"tiled {name} {size}", recorded(prompt, "attention_tiled"), _tiled_pass(format, size))
        yield Row(f"split {name} {size}", recorded(decode, "attention_split"), _split_pass(format, size, facts.lanes))
        yield Row(f"store {name} {size}", recorded(decode, "store"))
        if name == _FORMATS[0]:
            yield Row(f"merge {size}", recorded(decode, "merge"))
