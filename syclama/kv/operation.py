"""`syclama.attention` and `syclama.plan_attention`: attention from a caller's queries to a `KVCache`.

A call checks its arguments and makes a plan, which says which kernels will run and how much workspace they need. It
then records a command graph for this call alone, runs it, and waits for it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from graphs.attention import AttentionCall, AttentionSpec, Plan, Policy, attend, plan
from graphs.cache import BiasSpan, store
from graphs.int8 import Int8Prefill
from graphs.rows import Rows
from graphs.tuning import attention_benchmarks, tuner_of
from sycl_backend import CommandGraph, DeviceFacts, Error
from syclama.kv.arguments import (
    ChosenBlocks,
    Sequences,
    VisibleBias,
    checked_heads,
    chosen_blocks,
    finite_number,
    per_head_values,
    row_counts,
    two_way_spans,
    visible_biases,
)
from syclama.kv.arrays import CallerArray
from syclama.kv.cache import KVCache
from syclama.kv.range_checks import RangeCheck, check_ranges
from syclama.kv.storage import CacheStorage
from syclama.kv.transfers import download, input_rows, output_place, upload

_OVERFLOW = (
    "the result is not finite: a score has overflowed, or a key or value was too large for the cache's type; "
    "bf16 and f32 caches hold any magnitude"
)


@dataclass(frozen=True)
class _Request:
    """A call's checked arguments, and its plan.

    Attributes:
        facts: The device's facts, with the tuning results that the plan was made for.
        counts: The number of queries of each sequence that has any.
        biases: The bias of each of those sequences, or none.
        two_way: The positions that all see each other, in some of those sequences.
        chosen: The blocks that each query sees, or None if attention is dense.
    """

    plan: Plan
    facts: DeviceFacts
    q: CallerArray
    counts: dict[Hashable, int]
    sinks: np.ndarray | None
    alibi: np.ndarray | None
    biases: list[VisibleBias]
    two_way: dict[Hashable, range]
    chosen: ChosenBlocks | None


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
    int8: bool = False,
    two_way: range | Mapping[Any, range] | None = None,
    blocks: Any = None,
    block_size: int | None = None,
) -> Plan:
    """Return what `attention` would do with the same arguments: its path, its workspace, and the reasons."""
    storage = _storage_of(cache)
    with storage.lock:
        policy = Policy.parse(path, workspace_mib)
        request = _plan_request(
            q, storage, seq, causal, scale, sinks, bias, softcap, alibi, policy, int8, two_way, blocks, block_size
        )
        return request.plan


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
    int8: bool = False,
    two_way: range | Mapping[Any, range] | None = None,
    blocks: Any = None,
    block_size: int | None = None,
) -> Any:
    """Attend from `q`, [queries, heads, head_dim] at the newest positions of `seq`, to `cache`.

    A score is `softcap * tanh(scale * q.k / softcap) + bias + alibi * (key position - query position)`. The result is
    float32 [queries, heads, head_dim_v], with each row's natural log-sum-exp, sinks included, if `return_lse`.
    It is an array of `q`'s kind: NumPy, dpnp or PyTorch.
    For several sequences, `seq` maps each to its number of rows in `q`, in order, and `bias` is a list.
    `int8` lets prefill over a quantized cache multiply 8-bit integers, which is faster and less exact.
    The positions in `two_way`, such as an image's, see each other's keys despite `causal`.
    With `blocks`, integers [queries, n], a query sees only those blocks of `block_size` positions. -1 is no block.
    """
    storage = _storage_of(cache)
    with storage.lock:
        policy = Policy.parse(path, workspace_mib)
        request = _plan_request(
            q, storage, seq, causal, scale, sinks, bias, softcap, alibi, policy, int8, two_way, blocks, block_size
        )
        out, lse = _run(storage, request)
        return (out.unwrap(), lse.unwrap()) if return_lse else out.unwrap()


def _storage_of(cache: KVCache) -> CacheStorage:
    if not isinstance(cache, KVCache):
        raise Error(f"cache is a {type(cache).__name__}, and must be a syclama.KVCache")
    return cache.storage


def _plan_request(
    q: Any,
    storage: CacheStorage,
    seq: Sequences,
    causal: bool,
    scale: float | None,
    sinks: ArrayLike | None,
    bias: Any,
    softcap: float | None,
    alibi: ArrayLike | None,
    policy: Policy,
    int8: bool,
    two_way: Any,
    blocks: Any,
    block_size: int | None,
) -> _Request:
    """Check the arguments of `attention`, and plan the call."""
    shape = storage.shape
    queries = checked_heads("q", q, None, shape.layout.head_dim)
    n_rows, n_heads, _ = queries.shape
    if not n_rows or not n_heads or n_heads % shape.n_kv_heads:
        raise Error(
            f"q has shape {queries.shape}, and needs a query or more, with a multiple of the cache's "
            f"{shape.n_kv_heads} heads"
        )
    all_counts = row_counts(seq, n_rows)
    counts = {name: count for name, count in all_counts.items() if count}
    keys = {name: storage.table.visible(name, count, causal) for name, count in counts.items()}

    biases = [] if bias is None else visible_biases(bias, seq, n_heads, all_counts, keys)
    lengths = {name: visible.stop for name, visible in keys.items()}
    spans = two_way_spans(two_way, seq, lengths)
    chosen = chosen_blocks(blocks, block_size, counts, lengths)
    cap = 0.0 if softcap is None else finite_number("softcap", softcap)
    if cap < 0:
        raise Error(f"softcap must be positive, not {softcap}")
    if not isinstance(int8, bool | np.bool_):
        raise Error(f"int8 must be True or False, not {int8!r}")
    # A sink of minus infinity is no sink.
    sink_logits = None if sinks is None else per_head_values("sinks", sinks, n_heads, allow_minus_infinity=True)
    slopes = None if alibi is None else per_head_values("alibi", alibi, n_heads)
    spec = AttentionSpec(
        shape,
        n_heads,
        n_queries=max(counts.values()),
        n_keys=max(len(visible) for visible in keys.values()),
        n_rows=n_rows,
        n_sequences=len(counts),
        causal=bool(causal),
        scale=None if scale is None else finite_number("scale", scale),
        softcap=cap,
        sinks=sinks is not None,
        bias=bias is not None,
        alibi=alibi is not None,
        int8=Int8Prefill.ALWAYS if int8 else Int8Prefill.OFF,
        n_blocks=chosen.table.shape[1] if chosen else 0,
        block_size=chosen.block_size if chosen else 0,
    )

    # On a GPU, the tuner checks each kernel's results before its first use. Timing the kernels too would cost more
    # than it could save in one call.
    tuner = tuner_of(storage.device)
    if tuner.is_active:
        tuner.tune(attention_benchmarks(spec, tuner.facts(), policy), timing=False)
    facts = tuner.facts()
    return _Request(plan(spec, facts, policy), facts, queries, counts, sink_logits, slopes, biases, spans, chosen)


def _concatenate_biases(biases: list[VisibleBias]) -> tuple[np.ndarray, list[BiasSpan]]:
    """Return all `biases` as one flat float32 array, and where each lies in it."""
    flat = np.empty(sum(bias.values.size for bias in biases), np.float32)
    spans = []
    start = 0
    for values, first_key in biases:
        with np.errstate(over="ignore"):  # float64's lowest value, used as a mask, becomes minus infinity.
            flat[start : start + values.size].reshape(values.shape)[...] = values
        n_heads, n_queries, n_keys = values.shape
        head_stride = n_queries * n_keys if n_heads > 1 else 0
        spans.append(BiasSpan(origin=start - first_key, row_stride=n_keys, head_stride=head_stride))
        start += values.size
    if not np.isfinite(flat.max(initial=0)):
        raise Error("bias holds NaN or plus infinity")
    return flat, spans


def _run(storage: CacheStorage, request: _Request) -> tuple[CallerArray, CallerArray]:
    """Run the call, and return its output and each row's log-sum-exp."""
    q = request.q
    storage.adapt_to(q)
    device = storage.device
    index = storage.prepare_to_attend(request.counts)
    n_rows, n_heads, _ = q.shape
    head_dim_v = storage.shape.layout.head_dim_v
    out = q.new_result((n_rows, n_heads, head_dim_v))
    lse = q.new_result((n_rows, n_heads))
    flat_bias, bias_spans = _concatenate_biases(request.biases)

    graph = CommandGraph(request.facts)
    sinks = None if request.sinks is None else upload(graph, "sinks", request.sinks)
    slopes = None if request.alibi is None else upload(graph, "alibi", request.alibi)
    bias = upload(graph, "bias", flat_bias) if bias_spans else None
    blocks = upload(graph, "blocks", request.chosen.table) if request.chosen else None
    q_rows = input_rows(graph, device, "q", q)
    # With no K and V, this only pads Q and gives it the rotation that the keys have.
    queries = store(graph, storage.pool, q=q_rows)
    out_width = n_heads * head_dim_v
    out_rows = Rows(output_place(device, "out", out), n_rows, out_width, out_width)
    lse_place = output_place(device, "lse", lse)
    call = AttentionCall(storage.pool, index, queries, out_rows, lse_place, sinks, bias, slopes, blocks)
    attend(graph, request.plan, call)
    errors = check_ranges(graph, RangeCheck(q_rows, "q holds NaN or infinity"), RangeCheck(out_rows, _OVERFLOW))
    download(graph, out_rows.place, out)
    download(graph, lse_place, lse)

    executable = storage.finalize(graph)
    index.write(device, storage.table, request.counts, biases=bias_spans, two_way=request.two_way)
    executable.run()
    device.wait()
    if errors:
        raise errors[0]
    return out, lse
