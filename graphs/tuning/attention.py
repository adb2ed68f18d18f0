"""The tuner's benchmarks for attention: one for the kernels of each path, and one that compares the paths.

The paths are `split` (flash decoding, for few queries), `tiled` (flash attention, for many), oneDNN's `fused` and
`chunked`, and `sparse` (over each query's chosen blocks). A quantized cache may keep its first and last positions in
FP16. These "exact ends" are attended to as a small FP16 cache of their own, so they get benchmarks of their own.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dequant import Format
from graphs.attention import (
    AttentionCall,
    AttentionSpec,
    Policy,
    attend,
    onednn_layout,
    plan,
    sparse_gpu,
    split_gpu,
    tiled_gpu,
    tiled_staged,
)
from graphs.attention.exact_ends import exact_ends_spec
from graphs.attention.launch import split_workspace_bytes
from graphs.attention.planner import GATE_QUERIES, TIMED_QUERIES, may_use_onednn, path_tuning_key
from graphs.cache import BatchIndex, BiasSpan, PagePool, PageTable, store
from graphs.tuning import blocks, centred, reference
from graphs.tuning.benchmark import (
    DISTINCT_TOKENS,
    LOW_PRECISION_NMSE,
    Benchmark,
    Expected,
    Workload,
    random_normal,
    repeat_start,
    sample_of,
    upload_repeated,
)
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, Error, TuningKey, ceil_div, round_up

# A trial, which checks a kernel's results, has these sizes.
_TRIAL_KV_HEADS = 2
_TRIAL_QUERIES = 40
_TRIAL_KEYS = 300
# The `split` path gets more keys, in only two splits, so that each work-group loops over several blocks of them.
_TRIAL_DECODE_KEYS = 1300
_TRIAL_SPLITS = 2
# On the `sparse` path, it has a few queries, which choose this many blocks.
_TRIAL_SPARSE_QUERIES = 2
_TRIAL_BLOCKS = 256
# A trial's sliding window hides this many of the keys.
_TRIAL_HIDDEN_KEYS = 100
# The scores get this standard deviation. Near zero, softmax would be an average, and would hide its errors.
_SCORE_SPREAD = 3
# This limits the normalized mean squared error of the log-sum-exp.
_LSE_NMSE = 1e-5
# Workloads have these sizes, by the kind of device.
_PREFILL_QUERIES = {"gpu": 2048, "cpu": 512}
_PREFILL_KEYS = {"gpu": 4096, "cpu": 1024}
_SPARSE_QUERIES = {"gpu": 512, "cpu": 8}
_DECODE_KEYS = {"gpu": 65536, "cpu": 8192}


def _resized(spec: AttentionSpec, n_queries: int, n_keys: int) -> AttentionSpec:
    """Change `spec` to one sequence of the given size, with no exact ends and the default scale."""
    cache = replace(spec.cache, exact=0)
    return replace(spec, cache=cache, n_queries=n_queries, n_rows=n_queries, n_keys=n_keys, n_sequences=1, scale=None)


def _with_cache(spec: AttentionSpec, n_kv_heads: int, window: int | None) -> AttentionSpec:
    cache = replace(spec.cache, n_kv_heads=n_kv_heads, window=window)
    return replace(spec, cache=cache, n_heads=n_kv_heads * spec.gqa_ratio)


class _CacheData(NamedTuple):
    """Keys or values, as the stored bytes [token][head][byte] and as the numbers [token][head][channel] they hold."""

    stored: np.ndarray
    values: np.ndarray


@lru_cache(maxsize=2)  # The next variant's trial has the same keys and values.
def _random_cache_data(seed: int, format: Format, shape: tuple[int, int, int]) -> _CacheData:
    rng = np.random.default_rng(seed)
    # The centred types, kv4, kv3 and kv2, are our own, so the gguf package cannot make or read them.
    if format.centred:
        return _CacheData(*centred.random_tokens(rng, int(format.bits), shape))
    n_tokens, n_heads, head_dim = shape
    stored = blocks.random_blocks(rng, format.name, n_tokens * n_heads, head_dim)
    return _CacheData(stored.reshape(n_tokens, n_heads, -1), blocks.dequantize(stored, format.name).reshape(shape))


def _random_blocks(spec: AttentionSpec) -> np.ndarray:
    """Return each query's chosen blocks, as [query][n_blocks]. A few are -1, and some may lie after the query."""
    n_choices = max(ceil_div(spec.n_keys, spec.block_size), spec.n_blocks)
    choices = np.tile(np.arange(n_choices, dtype=np.int32), (spec.n_rows, 1))
    choices[:, 1::16] = -1
    return np.random.default_rng(4).permuted(choices, axis=1)[:, : spec.n_blocks].copy()


def _upload_optional(device: Device, values: np.ndarray | None) -> Buffer | None:
    return None if values is None else device.upload(values)


class _AttentionCase:
    """Random inputs for one sequence, on the device and on the host.

    In a `sampled` case, only one page of keys and a few queries are random, and the others are copies of those. Only a
    sample of its queries is checked.
    """

    def __init__(self, device: Device, spec: AttentionSpec, sampled: bool) -> None:
        self._spec = spec
        self._sample = sample_of(spec.n_rows).tolist() if sampled else None
        self._fill_cache(device, spec.cache.page_size if sampled else spec.n_keys)

        layout = spec.cache.layout
        n_distinct = DISTINCT_TOKENS if sampled else spec.n_rows
        self._q = _SCORE_SPREAD * random_normal(1, n_distinct, spec.n_heads, layout.head_dim)
        # A sink must be about as large as the highest scores to have any effect on the softmax.
        self._sinks = 7 + random_normal(2, spec.n_heads) if spec.sinks else None
        self._bias = random_normal(3, 1, spec.n_rows, spec.n_keys) if spec.bias else None
        self._slopes = np.geomspace(0.5, 0.005, spec.n_heads, dtype=np.float32) if spec.alibi else None
        self._blocks = _random_blocks(spec) if spec.n_blocks else None

        self._device_sinks = _upload_optional(device, self._sinks)
        self._device_bias = _upload_optional(device, self._bias)
        self._device_slopes = _upload_optional(device, self._slopes)
        self._device_blocks = _upload_optional(device, self._blocks)
        self._device_q = upload_repeated(device, self._q.reshape(n_distinct, -1), spec.n_rows)
        self._out = upload_repeated(device, np.zeros((1, spec.n_heads * layout.head_dim_v)), spec.n_rows)
        self._lse = upload_repeated(device, np.zeros((1, spec.n_heads)), spec.n_rows, padded=False)

    def _fill_cache(self, device: Device, n_distinct: int) -> None:
        spec = self._spec
        shape = spec.cache
        layout = shape.layout
        table = PageTable(spec.n_keys, shape.page_size, shape.window)
        self._pool = PagePool(device.facts, shape, table.n_pages)
        self._batch = BatchIndex(1, spec.n_rows, table.n_pages)
        device.allocate([*self._pool.buffers, self._batch.buffer], "tuning")
        self._pool.write_addresses(device)
        table.append({0: spec.n_keys})
        self._batch.write(device, table, {0: spec.n_rows}, biases=[BiasSpan(0, spec.n_keys, 0)])

        n_stored = round_up(n_distinct, shape.page_size)
        k = _random_cache_data(0, layout.type_k, (n_stored, shape.n_kv_heads, layout.padded_k))
        if layout.latent:
            # In multi-head latent attention (MLA), the values are the first channels of the keys.
            v = k
            stored = k.stored
        else:
            v = _random_cache_data(1, layout.type_v, (n_stored, shape.n_kv_heads, layout.padded_v))
            stored = np.concatenate([k.stored, v.stored], axis=2)
        self._k = k.values[:n_distinct, :, : layout.head_dim]
        self._v = v.values[:n_distinct, :, : layout.head_dim_v]

        self._pool.write_tokens(device, table[0].pages[: ceil_div(n_distinct, shape.page_size)], stored)
        if n_distinct < spec.n_keys:
            repeat_start(device, self._pool.page(0).buffer, n_distinct // shape.page_size * shape.page_bytes)

    def record(self, graph: CommandGraph, policy: Policy) -> None:
        queries = store(graph, self._pool, q=self._device_q)
        call = AttentionCall(
            self._pool,
            self._batch,
            queries,
            self._out,
            self._lse.place,
            self._device_sinks,
            self._device_bias,
            self._device_slopes,
            self._device_blocks,
        )
        attend(graph, plan(self._spec, graph.facts, policy), call)

    def expected(self) -> list[Expected]:
        """Compute the output and the log-sum-exp with NumPy."""
        spec = self._spec
        layout = spec.cache.layout
        # A quantized cache holds its rows after a Hadamard rotation. That is its own inverse, so this undoes it.
        k = self._k
        if layout.rotation_k:
            k = reference.rotate(k, "v" if layout.latent else "k", layout.type_k.name)
        v = self._v
        if layout.rotation_v:
            v = reference.rotate(v, "v", layout.type_v.name)
        queries = np.arange(spec.n_rows) if self._sample is None else np.array(self._sample)
        out, lse = reference.attention(
            self._q[queries % len(self._q)],
            k,
            v,
            causal=False,
            sinks=self._sinks,
            bias=self._offsets_of_distinct_keys(queries),
            softcap=spec.softcap,
        )
        return [
            Expected(self._out, out.reshape(len(queries), -1), LOW_PRECISION_NMSE, self._sample),
            Expected(self._lse, lse, _LSE_NMSE, self._sample),
        ]

    def _offsets_of_distinct_keys(self, queries: np.ndarray) -> np.ndarray:
        """Return a bias with which each distinct key weighs as much in the softmax as all its visible copies do."""
        spec = self._spec
        positions = spec.n_keys - spec.n_rows + queries
        bias = None if self._bias is None else self._bias[:, queries]
        offsets = reference.score_offsets(positions, spec.n_keys, spec.causal, spec.cache.window, bias, self._slopes)
        if self._blocks is not None:
            block_of_key = np.arange(spec.n_keys) // spec.block_size
            is_chosen = np.array([np.isin(block_of_key, self._blocks[query]) for query in queries])
            offsets = np.where(is_chosen, offsets, -np.inf)
        n_distinct = len(self._k)
        offsets = np.pad(offsets, ((0, 0), (0, 0), (0, -spec.n_keys % n_distinct)), constant_values=-np.inf)
        return np.logaddexp.reduce(offsets.reshape(*offsets.shape[:2], -1, n_distinct), axis=2)


def _onednn_policy(spec: AttentionSpec, facts: DeviceFacts) -> Policy:
    """Force the one of oneDNN's two paths that the planner would take."""
    try:
        plan(spec, facts, Policy("fused"))
    except Error:
        return Policy("chunked")
    return Policy("fused")


def _workload(device: Device, spec: AttentionSpec, n_queries: int, path: str | None) -> Workload:
    """Make a case to time on `path`. If that is None, the name of the variant that is timed is the path."""
    kind = device.hardware.kind
    layout = spec.cache.layout
    window = spec.cache.window
    page_size = spec.cache.page_size
    if kind == "cpu":
        spec = _with_cache(spec, 1, window)
    n_keys = _DECODE_KEYS[kind] if n_queries == 1 else _PREFILL_KEYS[kind]
    if window:
        n_keys = min(n_keys, window + n_queries - 1)
    # The pages are copied within one allocation.
    n_keys = min(n_keys, device.hardware.max_allocation_bytes // (2 * spec.cache.page_bytes) * page_size)
    n_keys = max(n_keys, page_size, n_queries)
    spec = _resized(spec, n_queries, n_keys)
    case = _AttentionCase(device, spec, sampled=True)

    keys_per_query = n_keys - (n_queries - 1) / 2 if spec.causal else n_keys
    if window:
        keys_per_query = min(keys_per_query, window)
    if spec.n_blocks:
        keys_per_query = min(keys_per_query, spec.n_blocks * spec.block_size)
    flops = 2 * n_queries * keys_per_query * spec.n_heads * (layout.head_dim + layout.head_dim_v)

    def record(graph: CommandGraph, variant: str) -> None:
        name = path or variant
        case.record(graph, _onednn_policy(spec, graph.facts) if name in ("fused", "onednn") else Policy(name))

    return Workload(record, flops, n_keys * spec.cache.n_kv_heads * layout.token_bytes, case.expected())


@dataclass(frozen=True)
class _KernelBenchmark(Benchmark):
    """Chooses among the kernels of one `path`: tiled, split, or fused, whose only variant is oneDNN."""

    path: str
    spec: AttentionSpec

    @property
    def key(self) -> TuningKey:
        if self.path == "fused":
            return TuningKey.of("oneDNN attention", **self.spec.cache.layout.tuning_parameters)
        if self.path == "tiled":
            return tiled_gpu.tuning_key(self.spec)
        return split_gpu.tuning_key(self.spec)

    @property
    def depends_on_size(self) -> bool:
        # oneDNN makes a kernel for each shape. Ours take their sizes as arguments.
        return self.path == "fused"

    def variants(self, facts: DeviceFacts) -> list[str]:
        if self.path == "fused":
            return [onednn_layout.variant_name(self.spec.cache.layout)]
        if facts.hardware.family != "gpu":
            return []
        if self.path == "tiled":
            return tiled_staged.candidates(self.spec, facts)
        return split_gpu.candidates(self.spec, facts)

    def has_plain_kernel(self, facts: DeviceFacts) -> bool:
        return self.path != "fused"

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        # This also fails if oneDNN falls back to its slow reference code, which wants more scratch than is planned.
        window = self.spec.n_keys - _TRIAL_HIDDEN_KEYS if self.spec.cache.window else None
        spec = _with_cache(self.spec, _TRIAL_KV_HEADS, window)
        policy = Policy(self.path)
        if self.path in ("split", "sparse"):
            policy = replace(policy, budget=split_workspace_bytes(spec, _TRIAL_SPLITS))
        case = _AttentionCase(device, spec, sampled=False)
        case.record(graph, policy)
        return case.expected()

    def workload(self, device: Device) -> Workload:
        n_queries = self.spec.n_queries if self.path == "split" else _PREFILL_QUERIES[device.hardware.kind]
        return _workload(device, self.spec, n_queries, self.path)


@dataclass(frozen=True)
class _UnstagedBenchmark(_KernelBenchmark):
    """Checks the tiled kernel that reads the cache directly, since some batches take it even if a staged one won."""

    def variants(self, facts: DeviceFacts) -> list[str]:
        # Only the one that would run is named, because the benchmark of all tiled kernels does the timing.
        candidates = tiled_gpu.candidates(self.spec, facts)
        choice = facts.pick(self.key, candidates)
        return [choice] if choice else candidates


@dataclass(frozen=True)
class _SparseBenchmark(_KernelBenchmark):
    """Chooses among the kernels of the `sparse` path, which serve both prefill and decode."""

    @property
    def key(self) -> TuningKey:
        return sparse_gpu.tuning_key(self.spec)

    def variants(self, facts: DeviceFacts) -> list[str]:
        return sparse_gpu.candidates(self.spec, facts) if facts.hardware.family == "gpu" else []

    def workload(self, device: Device) -> Workload:
        return _workload(device, self.spec, _SPARSE_QUERIES[device.hardware.kind], self.path)


@dataclass(frozen=True)
class _PathBenchmark(Benchmark):
    """Chooses among whole paths, for one number of queries."""

    is_choice_of_kernels = False

    spec: AttentionSpec
    with_onednn: bool

    @property
    def key(self) -> TuningKey:
        return path_tuning_key(self.spec)

    def variants(self, facts: DeviceFacts) -> list[str]:
        if self.with_onednn and not onednn_layout.why_not_trusted(self.spec, facts):
            return ["onednn", "tiled", "split"]
        return ["tiled", "split"]

    def kernel_of(self, facts: DeviceFacts, variant: str) -> str:
        if variant == "onednn":
            return onednn_layout.variant_name(self.spec.cache.layout)
        if facts.hardware.family != "gpu":
            return variant  # A CPU has only one kernel for so many queries, so there is no name for it.
        # With so many queries, the `split` path runs the tiled kernel that reads the cache directly.
        candidates = tiled_staged.candidates if variant == "tiled" else tiled_gpu.candidates
        return facts.pick(tiled_gpu.tuning_key(self.spec), candidates(self.spec, facts)) or variant

    def facts_forcing(self, facts: DeviceFacts, variant: str) -> DeviceFacts:
        # The workload itself names the path, and each path uses its best kernel.
        return facts

    def workload(self, device: Device) -> Workload:
        return _workload(device, self.spec, self.spec.n_queries, None)


def _split_benchmarks(spec: AttentionSpec, facts: DeviceFacts, smaller_too: bool) -> list[Benchmark]:
    """Make one benchmark for each set of `split` kernels, with the most queries that those kernels take."""
    query_counts = range(1, min(spec.n_queries, GATE_QUERIES) + 1) if smaller_too else [spec.n_queries]
    spec_by_variants = {}
    for n_queries in query_counts:
        resized = _resized(spec, n_queries, _TRIAL_DECODE_KEYS)
        if variants := split_gpu.candidates(resized, facts):
            spec_by_variants[tuple(variants)] = resized
    return [_KernelBenchmark("split", resized) for resized in spec_by_variants.values()]


def _sparse_benchmarks(spec: AttentionSpec) -> list[Benchmark]:
    # The kernels depend on the size of a block only as far as whether it is a multiple of 4.
    block_size = 4 if sparse_gpu.slots_per_centre(spec) == 4 else 3
    resized = _resized(spec, _TRIAL_SPARSE_QUERIES, _TRIAL_DECODE_KEYS)
    benchmark = _SparseBenchmark("sparse", replace(resized, n_blocks=_TRIAL_BLOCKS, block_size=block_size))
    if spec.cache.has_fp16_pages:
        return [benchmark, *_sparse_benchmarks(exact_ends_spec(spec))]
    return [benchmark]


def attention_benchmarks(
    spec: AttentionSpec, facts: DeviceFacts, policy: Policy, smaller_too: bool = False
) -> list[Benchmark]:
    """List the benchmarks for all that a plan for `spec` may use. `smaller_too` covers calls with fewer queries too."""
    if spec.n_blocks:
        return _sparse_benchmarks(spec)
    trial_spec = _resized(spec, _TRIAL_QUERIES, _TRIAL_KEYS)
    benchmarks = _split_benchmarks(spec, facts, smaller_too)
    if spec.n_queries > 1 or not benchmarks:
        if tiled_staged.candidates(trial_spec, facts) != tiled_gpu.candidates(trial_spec, facts):
            benchmarks.append(_UnstagedBenchmark("tiled", trial_spec))
        benchmarks.append(_KernelBenchmark("tiled", trial_spec))
    if spec.cache.has_fp16_pages:
        benchmarks += attention_benchmarks(exact_ends_spec(spec), facts, Policy("split"), smaller_too)

    # Paths are timed against each other only where the planner may choose. Below GATE_QUERIES it consults no timing.
    compares_paths = (
        smaller_too
        and policy.mode == "auto"
        and spec.n_queries >= GATE_QUERIES
        and facts.overrides.only_variant is None
    )
    # A CPU is tuned only on request, and then even oneDNN's unfused implementation gets its chance.
    onednn_competes = policy.onednn_allowed and (
        facts.hardware.kind == "cpu" or not onednn_layout.why_not_fused(spec, facts)
    )
    untuned = facts.with_tuning(fastest=frozenset(), rejected=frozenset())
    if may_use_onednn(spec, untuned, policy) or (compares_paths and onednn_competes):
        benchmarks.append(_KernelBenchmark("fused", trial_spec))
    if compares_paths:
        for n_queries in TIMED_QUERIES:
            # A batch follows the timing of the nearest size, so each timing serves batches from half its size on.
            if n_queries // 2 <= spec.n_queries:
                benchmarks.append(_PathBenchmark(_resized(spec, n_queries, _TRIAL_KEYS), onednn_competes))
    return benchmarks
