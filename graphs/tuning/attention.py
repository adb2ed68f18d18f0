"""Attention, for the tuner: the kernels of each path, and the race between the paths."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dequant import Format
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, onednn_layout, plan, split_gpu, tiled_gpu
from graphs.attention.exact_ends import exact_ends_spec
from graphs.attention.planner import GATE_QUERIES, TIMED_QUERIES, may_use_onednn, path_tuning_key
from graphs.cache import BatchIndex, BiasSpan, PagePool, PageTable, store
from graphs.tuning import blocks, centred, reference
from graphs.tuning.benchmark import NARROW_NMSE, Benchmark, Expected, Workload, normal, repeat_start, upload_rows
from sycl_backend import CommandGraph, Device, DeviceFacts, TuningKey, round_up

_KV_HEADS, _QUERIES, _KEYS, _WINDOW = 2, 40, 300, 200  # of a trial
_SPREAD = 3  # of scores; near zero, softmax is an average and hides its errors
_LSE_NMSE = 1e-5
_TIMED_KEYS, _DECODED_KEYS = {"gpu": 4096, "cpu": 1024}, {"gpu": 65536, "cpu": 8192}


def _sized(spec: AttentionSpec, n_queries: int, n_keys: int) -> AttentionSpec:
    spec = replace(spec, cache=replace(spec.cache, exact=0))
    return replace(spec, n_queries=n_queries, n_rows=n_queries, n_keys=n_keys, n_sequences=1, scale=None)


def _with_cache(spec: AttentionSpec, n_kv_heads: int, window: int | None) -> AttentionSpec:
    cache = replace(spec.cache, n_kv_heads=n_kv_heads, window=window)
    return replace(spec, cache=cache, n_heads=n_kv_heads * spec.gqa_ratio)


def _random_side(
    rng: np.random.Generator, format: Format, shape: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Its bytes and its values."""
    if format.centred:
        return centred.random_tokens(rng, int(format.bits), shape)
    stored = blocks.random_blocks(rng, format.name, shape[0] * shape[1], shape[2])
    return stored.reshape(*shape[:2], -1), blocks.dequantize(stored, format.name).reshape(shape)


class _Case:
    """One sequence in a cache of its own, with no exact ends. Past `n_distinct` keys, whole pages of them repeat."""

    def __init__(self, device: Device, spec: AttentionSpec, n_distinct: int) -> None:
        shape, layout, rng = spec.cache, spec.cache.layout, np.random.default_rng(0)
        self.spec, table = spec, PageTable(spec.n_keys, shape.page_size, shape.window)
        pool, batch = PagePool(device.facts, shape, table.n_pages), BatchIndex(1, spec.n_rows, table.n_pages)
        device.allocate([*pool.buffers, batch.buffer], "tuning")
        pool.write_addresses(device)
        table.append({0: spec.n_keys})
        batch.write(device, table, {0: spec.n_rows}, biases=[BiasSpan(0, spec.n_keys, 0)])
        n_stored = round_up(n_distinct, shape.page_size)
        k = _random_side(rng, layout.type_k, (n_stored, shape.n_kv_heads, layout.padded_k))
        v = _random_side(rng, layout.type_v, (n_stored, shape.n_kv_heads, layout.padded_v))
        v = (k[0][..., :0], k[1]) if layout.latent else v
        tokens, self._kv = np.concatenate([k[0], v[0]], axis=2), (k[1][:n_distinct], v[1][:n_distinct])
        pool.write_tokens(device, table[0].pages[: -(-n_distinct // shape.page_size)], tokens)
        if n_distinct < spec.n_keys:
            repeat_start(device, pool.page(0).buffer, n_distinct // shape.page_size * shape.page_bytes)
        self._q = _SPREAD * normal(1, spec.n_rows, spec.n_heads, layout.head_dim)
        self._extras: dict[str, Any] = {
            "sinks": 7 + normal(2, spec.n_heads) if spec.sinks else None,
            "bias": normal(3, 1, spec.n_rows, spec.n_keys) if spec.bias else None,
            "alibi": np.geomspace(0.5, 0.005, spec.n_heads, dtype=np.float32) if spec.alibi else None,
        }
        self._places = [None if values is None else device.upload(values) for values in self._extras.values()]
        self._queries, self._pool, self._batch = upload_rows(device, self._q.reshape(spec.n_rows, -1)), pool, batch
        self._out = upload_rows(device, np.zeros((spec.n_rows, spec.n_heads * layout.head_dim_v)))
        self._lse = upload_rows(device, np.zeros((spec.n_rows, spec.n_heads)), padded=False)

    def record(self, graph: CommandGraph, path: str) -> None:
        queries = store(graph, self._pool, q=self._queries)
        sinks, bias, slopes = self._places
        call = AttentionCall(self._pool, self._batch, queries, self._out, self._lse.place, sinks, bias, slopes)
        attend(graph, plan(self.spec, graph.facts, Policy(path)), call)

    def expected(self) -> list[Expected]:
        spec, layout = self.spec, self.spec.cache.layout
        k, v = self._kv[0][..., : layout.head_dim], self._kv[1][..., : layout.head_dim_v]
        k = reference.rotate(k, "v" if layout.latent else "k", layout.type_k.name) if layout.rotation_k else k
        v = reference.rotate(v, "v", layout.type_v.name) if layout.rotation_v else v
        out, lse = reference.attention(
            self._q, k, v, spec.causal, spec.cache.window, softcap=spec.softcap, **self._extras
        )
        return [Expected(self._out, out.reshape(spec.n_rows, -1), NARROW_NMSE), Expected(self._lse, lse, _LSE_NMSE)]


def _workload(device: Device, spec: AttentionSpec, n_queries: int, path: str | None) -> Workload:
    """With no `path`, each variant is one."""
    kind, layout = device.hardware.kind, spec.cache.layout
    spec = spec if kind == "gpu" else _with_cache(spec, 1, spec.cache.window)
    n_keys = (_DECODED_KEYS if n_queries == 1 else _TIMED_KEYS)[kind]
    n_keys = max(spec.cache.page_size, min(n_keys, (spec.cache.window or n_keys) + n_queries - 1))
    case = _Case(device, _sized(spec, n_queries, n_keys), spec.cache.page_size)
    pairs = n_queries * (n_keys - (n_queries - 1) / 2) if spec.causal else n_queries * n_keys
    flops = (
        2 * min(pairs, n_queries * (spec.cache.window or n_keys)) * spec.n_heads * (layout.head_dim + layout.head_dim_v)
    )

    def record(graph: CommandGraph, variant: str) -> None:
        case.record(graph, path or variant.replace("onednn", "chunked"))

    return Workload(record, flops, n_keys * spec.cache.n_kv_heads * layout.token_bytes)


@dataclass(frozen=True)
class _KernelBenchmark(Benchmark):
    path: str  # tiled, split, or fused for oneDNN
    spec: AttentionSpec

    @property
    def key(self) -> TuningKey:
        if self.path == "fused":
            return TuningKey.of("oneDNN attention", **self.spec.cache.layout.tuning_parameters)
        return (tiled_gpu.tuning_key if self.path == "tiled" else split_gpu.tuning_key)(self.spec)

    def variants(self, facts: DeviceFacts) -> list[str]:
        if self.path == "fused":
            return [onednn_layout.variant_name(self.spec.cache.layout)]
        candidates = tiled_gpu.candidates if self.path == "tiled" else split_gpu.candidates
        return candidates(self.spec, facts) if facts.hardware.family == "gpu" else []

    def has_plain_kernel(self, facts: DeviceFacts) -> bool:
        return self.path != "fused"

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        """oneDNN's reference implementation gives itself away by wanting more scratch memory than the plan has."""
        spec = _with_cache(self.spec, _KV_HEADS, self.spec.cache.window and _WINDOW)
        case = _Case(device, spec, _KEYS)
        case.record(graph, self.path)
        return case.expected()

    def workload(self, device: Device) -> Workload | None:
        n_queries = TIMED_QUERIES[-1] if self.path == "tiled" else self.spec.n_queries
        return None if self.path == "fused" else _workload(device, self.spec, n_queries, self.path)


@dataclass(frozen=True)
class _PathRace(Benchmark):
    is_choice_of_kernels = False

    spec: AttentionSpec
    with_onednn: bool

    @property
    def key(self) -> TuningKey:
        return path_tuning_key(self.spec)

    def variants(self, facts: DeviceFacts) -> list[str]:
        trusted = self.with_onednn and not onednn_layout.why_not_trusted(self.spec, facts)
        return ["onednn"] * trusted + ["tiled", "split"]

    def forcing(self, facts: DeviceFacts, variant: str) -> DeviceFacts:
        return facts

    def workload(self, device: Device) -> Workload:
        return _workload(device, self.spec, self.spec.n_queries, None)


def attention_benchmarks(
    spec: AttentionSpec, facts: DeviceFacts, policy: Policy, smaller_too: bool = False
) -> list[Benchmark]:
    """What a plan for `spec` may take, and with `smaller_too` what those for fewer queries may."""
    unmeasured, small = facts.with_tuning(fastest=frozenset(), rejected=frozenset()), _sized(spec, _QUERIES, _KEYS)
    counts = range(1, min(spec.n_queries, GATE_QUERIES) + 1) if smaller_too else [spec.n_queries]
    # One trial for each kernel, with the most queries that it takes.
    decoding = {tuple(split_gpu.candidates(s := _sized(spec, count, _KEYS), facts)): s for count in counts}
    benchmarks: list[Benchmark] = [_KernelBenchmark("split", each) for variants, each in decoding.items() if variants]
    if spec.n_queries > 1 or not benchmarks:
        benchmarks.append(_KernelBenchmark("tiled", small))
    if spec.cache.has_fp16_pages:
        benchmarks += attention_benchmarks(exact_ends_spec(spec), facts, Policy("split"), smaller_too)
    races = (
        smaller_too
        and policy.mode == "auto"
        and spec.n_queries >= GATE_QUERIES
        and facts.overrides.only_variant is None
    )
    # A CPU is tuned only when that is asked for, and oneDNN's reference implementation then has its chance.
    entrant = policy.onednn_allowed and (facts.hardware.kind == "cpu" or not onednn_layout.why_not_fused(spec, facts))
    if may_use_onednn(spec, unmeasured, policy) or (races and entrant):
        benchmarks.append(_KernelBenchmark("fused", small))
    timed = [count for count in TIMED_QUERIES if races and count // 2 <= spec.n_queries]
    return benchmarks + [_PathRace(_sized(spec, count, _KEYS), entrant) for count in timed]
