"""syclama.attention and syclama.plan_attention"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphs.attention import AttentionCall, AttentionSpec, Plan, Policy, attend, plan
from graphs.cache import BiasSpan, store
from graphs.rows import Rows
from graphs.tuning import attention_benchmarks, tuner_of
from sycl_backend import CommandGraph, DeviceFacts, Error
from syclama.kv.arrays import (
    RangeCheck,
    check_ranges,
    checked_heads,
    deliver,
    input_rows,
    output_place,
    real_array,
    row_counts,
    upload,
)
from syclama.kv.cache import KVCache, Sequences
from syclama.kv.kinds import Given

_OVERFLOW = (
    "the result is not finite: a score has overflowed, or a key or value was too large for the cache's type; "
    "bf16 and f32 caches hold any magnitude"
)


@dataclass(frozen=True)
class _Request:
    """A call's arguments, checked."""

    plan: Plan
    facts: DeviceFacts
    q: Given
    counts: dict[Hashable, int]
    per_head: dict[str, np.ndarray]
    biases: list[tuple[np.ndarray, int]]  # each sequence's visible columns, and the position of the first


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or abs(float(value)) > 1e30:
        raise Error(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _per_head(name: str, values: ArrayLike, n_heads: int) -> np.ndarray:
    array = real_array(name, values)
    if array.shape not in ((n_heads,), (1, n_heads, 1, 1)):
        raise Error(f"{name} has shape {array.shape}, and {n_heads} heads need ({n_heads},) or (1, {n_heads}, 1, 1)")
    if np.isnan(array).any():
        raise Error(f"{name} holds NaN")
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)
    # A sink of minus infinity is no sink.
    if np.isposinf(narrow).any() or (name == "alibi" and np.isinf(narrow).any()):
        raise Error(f"{name} holds infinity")
    return narrow


def _visible_bias(bias: ArrayLike, n_heads: int, n_rows: int, keys: range) -> tuple[np.ndarray, int]:
    array = real_array("bias", bias)
    if array.ndim != 3 or array.shape[0] not in (1, n_heads) or array.shape[1] != n_rows:
        raise Error(f"bias has shape {array.shape}, and must be ({n_heads} or 1, {n_rows}, {keys.stop} or more)")
    if array.shape[2] < keys.stop:
        raise Error(
            f"bias covers {array.shape[2]} key positions, and the sequence has {keys.stop}, counting evicted ones"
        )
    return array[:, :, keys.start : keys.stop], keys.start


def _turn_at(cache: KVCache) -> Any:
    if not isinstance(cache, KVCache):
        raise Error(f"cache is a {type(cache).__name__}, and must be a syclama.KVCache")
    return cache._lock


def _check(
    q: Any,
    cache: KVCache,
    seq: Sequences,
    causal: bool,
    scale: float | None,
    sinks: ArrayLike | None,
    bias: Any,
    softcap: float | None,
    alibi: ArrayLike | None,
    policy: Policy,
) -> _Request:
    shape = cache._pool.shape
    q = checked_heads("q", q, None, shape.layout.head_dim)
    n_rows, n_heads, _ = q.shape
    if not n_rows or not n_heads or n_heads % shape.n_kv_heads:
        raise Error(
            f"q has shape {q.shape}, and needs a query or more, with a multiple of the cache's {shape.n_kv_heads} heads"
        )
    listed = row_counts(seq, n_rows)
    counts = {name: count for name, count in listed.items() if count}
    keys = {name: cache._table.visible(name, count, causal) for name, count in counts.items()}

    biases = []
    if bias is not None:
        each = bias if isinstance(seq, Mapping) else [bias]
        if not isinstance(each, list | tuple) or len(each) != len(listed):
            raise Error(f"seq names {len(listed)} sequences, so bias must be a list of {len(listed)} arrays")
        biases = [_visible_bias(b, n_heads, listed[n], keys[n]) for n, b in zip(listed, each, strict=True) if listed[n]]
        if (total := sum(array.size for array, _ in biases)) >> 30:
            raise Error(f"the visible part of bias has {total} values, and the limit is {1 << 30}; pass fewer queries")
    if (cap := 0.0 if softcap is None else _finite("softcap", softcap)) < 0:
        raise Error(f"softcap must be positive, not {softcap}")
    given = {"sinks": sinks, "alibi": alibi}
    per_head = {name: _per_head(name, values, n_heads) for name, values in given.items() if values is not None}
    spec = AttentionSpec(
        shape,
        n_heads,
        n_queries=max(counts.values()),
        n_keys=max(map(len, keys.values())),
        n_rows=n_rows,
        n_sequences=len(counts),
        causal=bool(causal),
        scale=None if scale is None else _finite("scale", scale),
        softcap=cap,
        sinks=sinks is not None,
        bias=bias is not None,
        alibi=alibi is not None,
    )
    if (tuner := tuner_of(cache._device)).is_active:
        tuner.tune(attention_benchmarks(spec, tuner.facts(), policy), timing=False)
    return _Request(plan(spec, facts := tuner.facts(), policy), facts, q, counts, per_head, biases)


def _join_biases(biases: list[tuple[np.ndarray, int]]) -> tuple[np.ndarray, list[BiasSpan]]:
    joined, spans, start = np.empty(sum(array.size for array, _ in biases), np.float32), [], 0
    for array, first_key in biases:
        with np.errstate(over="ignore"):  # float64's lowest value, used as a mask, becomes minus infinity
            joined[start : start + array.size].reshape(array.shape)[...] = array
        spans.append(BiasSpan(start - first_key, array.shape[2], array[0].size if len(array) > 1 else 0))
        start += array.size
    if not np.isfinite(joined.max(initial=0)):
        raise Error("bias holds NaN or plus infinity")
    return joined, spans


def plan_attention(
    q: Any,
    cache: KVCache,
    seq: Sequences = 0,
    causal: bool = True,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi: ArrayLike | None = None,
    path: str = "auto",
    workspace_mib: float = 256,
    return_lse: bool = False,
) -> Plan:
    """What `attention` would do with the same arguments: its path, its workspace, and the reasons."""
    with _turn_at(cache):
        return _check(q, cache, seq, causal, scale, sinks, bias, softcap, alibi, Policy.parse(path, workspace_mib)).plan


def attention(
    q: Any,
    cache: KVCache,
    seq: Sequences = 0,
    causal: bool = True,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi: ArrayLike | None = None,
    path: str = "auto",
    workspace_mib: float = 256,
    return_lse: bool = False,
) -> Any:
    """Attend from `q`, [queries, heads, head_dim] at the newest positions of `seq`, to `cache`.

    A score is `softcap * tanh(scale * q.k / softcap) + bias + alibi * (key position - query position)`. The result is
    float32 [queries, heads, head_dim_v], with each row's natural log-sum-exp, sinks included, if `return_lse`.
    It is an array of `q`'s kind: NumPy, dpnp or PyTorch.
    For several sequences, `seq` maps each to its number of rows in `q`, in order, and `bias` is a list.
    """
    with _turn_at(cache):
        request = _check(q, cache, seq, causal, scale, sinks, bias, softcap, alibi, Policy.parse(path, workspace_mib))
        return _attend(cache, request, return_lse)


def _attend(cache: KVCache, request: _Request, return_lse: bool) -> Any:
    cache._meet(q := request.q)
    device, index, (n_rows, n_heads, _) = cache._device, cache._reach(request.counts), q.shape
    size = cache._pool.shape.layout.head_dim_v
    out, lse = q.empty_like((n_rows, n_heads, size)), q.empty_like((n_rows, n_heads))
    joined, spans = _join_biases(request.biases)

    graph = CommandGraph(request.facts)
    extras = {name: upload(graph, name, array) for name, array in request.per_head.items()}
    bias_place = upload(graph, "bias", joined) if spans else None
    queries = store(graph, cache._pool, q=(given := input_rows(graph, device, "q", q)))
    rows = Rows(output_place(device, "out", out), n_rows, n_heads * size, n_heads * size)
    call = AttentionCall(
        cache._pool,
        index,
        queries,
        rows,
        output_place(device, "lse", lse),
        extras.get("sinks"),
        bias_place,
        extras.get("alibi"),
    )
    attend(graph, request.plan, call)
    faults = check_ranges(graph, RangeCheck(given, "q holds NaN or infinity"), RangeCheck(rows, _OVERFLOW))
    deliver(graph, rows.place, out)
    deliver(graph, call.lse.at(0), lse)
    executable = cache._prepare(graph)
    index.write(device, cache._table, request.counts, biases=spans)
    executable.run()
    device.wait()
    if faults:
        raise faults[0]
    return (out.result(), lse.result()) if return_lse else out.result()
