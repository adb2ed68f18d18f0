"""The case for FLASH_ATTN_EXT. It tests the KV cache and attention together, through the public API.

Two of syclama's terms appear here. A quantized cache with "exact ends" also keeps a sequence's first and last positions
in FP16. The "centred" types kv4, kv3 and kv2 store the mean (the centre) of each group of 64 positions, and quantize
the differences from it.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import syclama
from bench.ops import reference
from bench.ops.case import F32_ATTENTION_NMSE, NARROW_NMSE, Case, Mismatch, Workload, require_close, require_equal
from dequant import CACHE_FORMATS
from graphs.attention import AttentionSpec, Plan
from graphs.attention.tiled import why_not_int8
from graphs.cache import CacheShape, HeadLayout
from graphs.int8 import Int8Prefill
from graphs.tuning import blocks, centred
from sycl_backend import Device, Error, ceil_div, round_up

_INPUT_TYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
# This is the standard deviation of the scores. With scores near zero, softmax is an average and hides its errors.
_SCORE_SPREAD = 3.0
# With a single key, the log-sum-exp is one score. Rounding Q and K to 8 bits gives that a variance of up to 1e-3 at
# this spread, and the worst of many rows has 30 times as much, which is this limit's allowance for one row.
_INT8_LSE_NMSE = 3e-3
_BEYOND_FP16 = 1e5
_DEFAULT_WORKSPACE_MIB = 256


def _centred_values(rng: np.random.Generator, bits: int, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return values for a centred cache, and the values that it must hold for them. Both are already rotated.

    The values lie so near to quantization levels that rounding on the device cannot change a code. Each group is some
    levels and their opposites, whose mean is zero, plus a centre and a little noise. A row's "step" is its scale.
    """
    n_keys, n_heads, head_size = shape
    half_groups = (ceil_div(n_keys, centred.GROUP), centred.GROUP // 2, n_heads, head_size)
    drawn = rng.standard_normal(half_groups) * rng.uniform(0.5, 1.1, (*half_groups[:3], 1))
    codes, steps, centres = centred.quantize(np.concatenate([drawn, -drawn], 1), bits)
    steps = np.abs(steps)
    # The centre is made of levels too, so that a row of twice the centre can be stored exactly.
    centres = rng.normal(0, 0.8, centres.shape)
    centres = centred.values_of(*centred.quantize(np.concatenate([centres, -centres], 1), bits), bits)[:, :1]
    # A negative step marks a row that is stored without the centre. Each group gets two such rows, and two rows of
    # twice the centre keep the mean where it was.
    steps[:, 5::32] *= -0.5
    values = centred.values_of(codes, steps, centres, bits)
    values[:, 6::32] = 2 * centres
    noise = steps * rng.uniform(-0.08, 0.08, codes.shape)
    values = (values + noise).astype(np.float16).astype(np.float64)
    stored = centred.values_of(*centred.quantize(values, bits), bits)
    return values.reshape(-1, n_heads, head_size)[:n_keys], stored.reshape(-1, n_heads, head_size)[:n_keys]


@dataclass(frozen=True)
class CachedSequence:
    """One sequence's data. Each array is [keys, KV heads, head size]."""

    k: np.ndarray
    v: np.ndarray
    stored_k: np.ndarray
    """The values that K has after quantization. If the cache rotates, they are rotated back."""
    stored_v: np.ndarray
    n_queries: int


@dataclass(frozen=True)
class Attention(Case):
    """Fills a cache, runs attention over it, and checks both the output and the log-sum-exp."""

    OP = "FLASH_ATTN_EXT"

    hsk: int
    """The head size of K."""
    hsv: int
    """The head size of V."""
    nh: int
    """The number of KV heads."""
    nr: int
    """The number of query heads for each KV head."""
    kv: int
    """The number of keys in the longest sequence."""
    nb: int
    """The number of queries of that sequence."""
    type_K: str = "f16"
    type_V: str = "f16"
    path: str = "auto"
    """The implementation of attention to ask for, such as oneDNN's "fused" graph or our "tiled" kernel."""
    causal: bool = True
    window: int = 0
    sinks: bool = False
    bias: str = "none"
    """One of "none", "shared" by all heads, one for each of the "heads", or "holes", which also masks keys and rows."""
    alibi: bool = False
    softcap: int = 0
    page: int = 64
    rotate: bool = False
    seqs: int = 1
    input: str = "f32"
    """The type of the arrays that are passed in."""
    permute: bool = False
    """Whether those arrays are strided views."""
    huge: bool = False
    """Whether Q and V exceed FP16's range."""
    stage_f16: bool = False
    """Whether oneDNN gets FP16 operands on a CPU, as it does on a GPU."""
    budget: int = 100
    """The workspace limit, as a percentage of what the path would take by default."""
    exact: int = 0
    """The cache's `kv_exact`: how many recent positions it keeps in FP16."""

    @property
    def is_centred(self) -> bool:
        return CACHE_FORMATS[self.type_K].centred or CACHE_FORMATS[self.type_V].centred

    @property
    def n_heads(self) -> int:
        """The number of query heads."""
        return self.nh * self.nr

    @property
    def _kernel_options(self) -> dict[str, Any]:
        """The arguments of `attention` that choose its kernel."""
        return {"path": self.path}

    def _nmse_limits(self, plan: Plan) -> tuple[float, float]:
        """Return the limits for the output, and for the exponential of the log-sum-exp."""
        # 16-bit integer operands are narrower than f32, but they must meet its limit all the same.
        limit = NARROW_NMSE if plan.detail.startswith("f16") else F32_ATTENTION_NMSE
        return limit, limit

    def why_unsupported(self, device: Device) -> str | None:
        try:
            HeadLayout(self.hsk, self.hsv, CACHE_FORMATS[self.type_K], CACHE_FORMATS[self.type_V])
        except Error as error:
            return str(error)
        return None

    def check(self, device: Device) -> str:
        rng = self.rng()
        sequences = self._sequences(rng)
        counts = {index: sequence.n_queries for index, sequence in enumerate(sequences)}
        q_gain = _BEYOND_FP16 if self.huge else 1.0
        q_shape = (sum(counts.values()), self.n_heads, self.hsk)
        q = self._as_input(_SCORE_SPREAD * q_gain * rng.standard_normal(q_shape, np.float32))
        # The reference takes these options too.
        score_options: dict[str, Any] = {
            "causal": self.causal,
            "scale": self.hsk**-0.5 / q_gain if self.huge else None,
            # The sinks are near the keys' own log-sum-exp, so that they take a real share of each row.
            "sinks": rng.normal(7, 2, self.n_heads) if self.sinks else None,
            "softcap": self.softcap or None,
            "alibi": 2.0 ** (-8 * np.arange(1, self.n_heads + 1) / self.n_heads) if self.alibi else None,
        }
        biases = [self._bias(rng, sequence) for sequence in sequences]

        options: dict[str, Any] = score_options | self._kernel_options | {"seq": counts}
        options["bias"] = None if self.bias == "none" else biases
        key_options, biases = self._restrict_keys(rng, sequences, biases)
        options |= key_options
        spans = [self._two_way_span(sequence) for sequence in sequences]
        options["two_way"] = dict(enumerate(spans))
        with self._staging(device):
            cache = self._filled_cache(device, sequences)
            options["workspace_mib"] = self._workspace_mib(q, cache, options)
            plan = syclama.plan_attention(q, cache, **options)
            out, lse = syclama.attention(q, cache, **options, return_lse=True)
        if self.path in ("fused", "chunked", "tiled", "sparse") and self.nb > 1 and plan.path != self.path:
            raise Mismatch(f"{plan.path} ran in place of {self.path}")

        q_by_sequence = np.split(q, np.cumsum(list(counts.values()))[:-1])
        score_options["window"] = self.window or None
        expected = [
            self._expected(queries, sequence, score_options | {"bias": bias, "two_way": span})
            for queries, sequence, bias, span in zip(q_by_sequence, sequences, biases, spans, strict=True)
        ]
        want_out, want_lse = (np.concatenate(parts) for parts in zip(*expected, strict=True))
        limit, lse_limit = self._nmse_limits(plan)
        _check_lse(lse, want_lse, lse_limit)
        return f"{plan.path}, {require_close('the output', out, want_out, limit)}"

    def _two_way_span(self, sequence: CachedSequence) -> range:
        """Return the positions that all see each other."""
        return range(0)

    def _restrict_keys(
        self, rng: np.random.Generator, sequences: list[CachedSequence], biases: list[np.ndarray | None]
    ) -> tuple[dict[str, Any], list[np.ndarray | None]]:
        """Return arguments of `attention` that hide keys, and the biases with which the reference hides the same."""
        return {}, biases

    def _as_input(self, array: np.ndarray, keep_f32: bool = False) -> np.ndarray:
        """Give an array the type and the strides that this case passes in."""
        array = array.astype(np.float32 if keep_f32 else _INPUT_TYPES[self.input])
        if self.permute:
            return np.ascontiguousarray(array.swapaxes(0, 1)).swapaxes(0, 1)
        return array

    def _k_or_v(self, rng: np.random.Generator, side: str, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the input for the side "k" or "v", and the values that it has after quantization."""
        type_name = self.type_K if side == "k" else self.type_V
        shape = (n_keys, self.nh, self.hsk if side == "k" else self.hsv)
        spread = 1.0
        if self.huge and side == "v":
            # These types store a value, or a block's minimum, in FP16, so their values must stay within its range.
            spread = _BEYOND_FP16 / 8 if type_name in ("f16", "q4_1", "q5_1") else _BEYOND_FP16

        # The rotation is its own inverse. Rotating an input here makes the cache's rotation restore the drawn values.
        if CACHE_FORMATS[type_name].centred:
            values, stored = _centred_values(rng, int(CACHE_FORMATS[type_name].bits), shape)
            values = reference.rotate(values, side, type_name)
            return self._as_input(values, keep_f32=True), reference.rotate(stored, side, type_name)
        if self.rotate or type_name == "iq4_nl":
            # Rounding in the rotation must not change a code, so start from values that the cache holds exactly.
            stored = blocks.storable(rng, type_name, shape, spread * 0.75)
            if self.rotate:
                stored = reference.rotate(stored, side, type_name)
            return self._as_input(stored, keep_f32=True), stored
        values = self._as_input(spread * rng.standard_normal(shape, np.float32).clip(-4, 4))
        return values, blocks.dequantize(blocks.quantize(values, type_name), type_name)

    def _sequences(self, rng: np.random.Generator) -> list[CachedSequence]:
        """Return the sequences. The last has the case's sizes, and the others have random smaller ones."""
        sizes = [(self.kv, self.nb)]
        for _ in range(self.seqs - 1):
            n_keys = int(rng.integers(1, self.kv + 1))
            n_queries = int(rng.integers(1, min(n_keys, self.nb) + 1))
            sizes.insert(0, (n_keys, n_queries))
        sequences = []
        for n_keys, n_queries in sizes:
            k, stored_k = self._k_or_v(rng, "k", n_keys)
            v, stored_v = self._k_or_v(rng, "v", n_keys)
            sequences.append(CachedSequence(k, v, stored_k, stored_v, n_queries))
        return sequences

    def _new_cache(self, device: Device, capacity: int) -> syclama.KVCache:
        return syclama.KVCache(
            self.nh,
            self.hsk,
            capacity,
            type_k=self.type_K,
            type_v=self.type_V,
            head_dim_v=self.hsv,
            window=self.window or None,
            page_size=self.page,
            rotate=self.rotate,
            device=device,
            kv_exact=self.exact,
        )

    def _filled_cache(self, device: Device, sequences: list[CachedSequence]) -> syclama.KVCache:
        """Return a cache that holds the sequences.

        They grow together in up to three appends, so that their pages are interleaved. A cache with a window gets
        only the capacity that it needs, so that it must evict pages.
        """
        append_size = max(self.nb, ceil_div(self.kv, 3))
        page_size = centred.GROUP if self.is_centred else self.page
        n_cached = min(self.kv, self.window + append_size + page_size) if self.window else self.kv
        cache = self._new_cache(device, self.seqs * round_up(n_cached, page_size))
        for n_later_appends in reversed(range(ceil_div(self.kv, append_size))):
            k_parts = []
            v_parts = []
            for sequence in sequences:
                end = max(len(sequence.k) - n_later_appends * append_size, 0)
                start = max(end - append_size, 0)
                k_parts.append(sequence.k[start:end])
                v_parts.append(sequence.v[start:end])
            counts: dict[Hashable, int] = {index: len(part) for index, part in enumerate(k_parts)}
            if self.seqs == 1:
                # Concatenation would lose the strides of a permuted input.
                cache.append(k_parts[0], v_parts[0], counts)
            else:
                cache.append(np.concatenate(k_parts), np.concatenate(v_parts), counts)
        return cache

    def _bias(self, rng: np.random.Generator, sequence: CachedSequence) -> np.ndarray | None:
        """Return a bias of shape [heads or 1, queries, keys + 3]. Attention must ignore the extra columns."""
        if self.bias == "none":
            return None
        n_keys = len(sequence.k)
        n_bias_heads = 1 if self.bias == "shared" else self.n_heads
        bias = 2 * rng.standard_normal((n_bias_heads, sequence.n_queries, n_keys + 3), np.float32)
        if self.bias == "holes":
            # Mask a long range for every other query, a fifth of all keys, and one whole row.
            bias[:, ::2, : n_keys * 3 // 4] = -np.inf
            bias[rng.random(bias.shape) < 0.2] = -np.inf
            bias[-1, -1] = -np.inf
        return bias

    @contextmanager
    def _staging(self, device: Device) -> Iterator[None]:
        """Apply `stage_f16` to the device for a while."""
        facts = device.facts
        device.facts = facts.with_overrides(stage_f16=self.stage_f16)
        try:
            yield
        finally:
            device.facts = facts

    def _workspace_mib(self, q: np.ndarray, cache: syclama.KVCache, options: dict[str, Any]) -> float:
        """Return the case's workspace limit. If the path cannot run within it, raise it in steps of 10%."""
        full_mib = syclama.plan_attention(q, cache, **options).workspace_bytes / 2**20
        for percent in range(self.budget, 100, 10):
            limit_mib = full_mib * percent / 100
            try:
                syclama.plan_attention(q, cache, **options, workspace_mib=limit_mib)
            except Error:
                continue
            return limit_mib
        return _DEFAULT_WORKSPACE_MIB

    def _exact_values(self, values: np.ndarray, stored: np.ndarray, side: str, type_name: str) -> np.ndarray:
        """Return the values that the exact ends hold for K or V. A side with a float type keeps that type."""
        cache_format = CACHE_FORMATS[type_name]
        if not cache_format.quantized:
            return stored
        if not self.rotate and not cache_format.centred:
            return values.astype(np.float16)
        rotated = reference.rotate(values, side, type_name).astype(np.float16)
        return reference.rotate(rotated, side, type_name)

    def _expected(
        self, q: np.ndarray, sequence: CachedSequence, options: dict[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference output and log-sum-exp of one sequence."""
        if not self.exact and not self.is_centred:
            return reference.attention(q, sequence.stored_k, sequence.stored_v, **options)
        # A centred type keeps its newest positions in FP16 even when `exact` is 0.
        exact_k = self._exact_values(sequence.k, sequence.stored_k, "k", self.type_K)
        exact_v = self._exact_values(sequence.v, sequence.stored_v, "v", self.type_V)
        # The recent FP16 keys start at a multiple of `step`, so a query may see more than `exact` of them.
        is_exact = reference.exact_keys(len(q), len(sequence.k), self.exact, step=128 if self.is_centred else 64)
        quantized = (sequence.stored_k, sequence.stored_v)
        return reference.attention_with_exact_ends(q, quantized, (exact_k, exact_v), is_exact, **options)

    def random_inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return Q, K and V for timing, each [tokens, heads, head size]."""
        rng = self.rng()
        q = _SCORE_SPREAD * rng.standard_normal((self.nb, self.n_heads, self.hsk), np.float32)
        k = rng.standard_normal((self.kv, self.nh, self.hsk), np.float32)
        v = rng.standard_normal((self.kv, self.nh, self.hsv), np.float32)
        return q, k, v

    def workload(self, device: Device) -> Workload:
        """Time the whole public call, including its copies of Q and the output. Only unmasked keys count as work."""
        q, k, v = self.random_inputs()
        cache = self._new_cache(device, self.kv)
        for first in range(0, self.kv, 4096):
            cache.append(k[first : first + 4096], v[first : first + 4096])
        sinks = np.ones(self.n_heads) if self.sinks else None
        options: dict[str, Any] = {"sinks": sinks, "softcap": self.softcap or None} | self._kernel_options
        if self.path == "fused":
            options["workspace_mib"] = device.hardware.max_allocation_bytes >> 20
        n_query_key_pairs = self.nb * self.kv - self.nb * (self.nb - 1) // 2
        flops = 2 * n_query_key_pairs * self.n_heads * (self.hsk + self.hsv)
        return Workload(lambda: syclama.attention(q, cache, **options), flops, cache.nbytes)


@dataclass(frozen=True)
class Int8Attention(Attention):
    """The same, with prefill in 8-bit integers."""

    int8: bool = True

    @property
    def _kernel_options(self) -> dict[str, Any]:
        return {"path": self.path, "int8": self.int8}

    def _nmse_limits(self, plan: Plan) -> tuple[float, float]:
        if not plan.detail.startswith("8-bit integers"):
            raise Mismatch(f"{plan.detail} ran in place of 8-bit integers")
        return NARROW_NMSE, _INT8_LSE_NMSE

    def why_unsupported(self, device: Device) -> str | None:
        if reason := super().why_unsupported(device):
            return reason
        layout = HeadLayout(self.hsk, self.hsv, CACHE_FORMATS[self.type_K], CACHE_FORMATS[self.type_V])
        shape = CacheShape(self.nh, layout)
        spec = AttentionSpec(shape, self.n_heads, self.nb, self.kv, self.nb, int8=Int8Prefill.ALWAYS)
        if reason := why_not_int8(spec, device.facts):
            return f"not 8-bit integers: {reason}"
        return None


@dataclass(frozen=True)
class TwoWayAttention(Attention):
    """Causal attention with a span of positions that all see each other, as an image's do in Gemma."""

    two_way: int = 0
    """The length of the span, which may begin before the first query."""
    after: int = 0
    """The number of queries that follow it. A sequence with fewer queries has fewer of these too."""

    def _two_way_span(self, sequence: CachedSequence) -> range:
        end = len(sequence.k) - self.after * sequence.n_queries // self.nb
        return range(max(end - self.two_way, 0), end)


@dataclass(frozen=True)
class TwoWayInt8Attention(TwoWayAttention, Int8Attention):
    """The same, with prefill in 8-bit integers."""


def _check_lse(lse: np.ndarray, want: np.ndarray, limit: float) -> None:
    sees_no_key = np.isinf(want)
    require_equal("the set of rows that see no key", lse == -np.inf, sees_no_key)
    # A merge weighs each part by the exponential of its log-sum-exp, so the error of that exponential is what counts.
    with np.errstate(over="ignore"):
        ratios = np.exp(lse[~sees_no_key] - want[~sees_no_key])[:, None]
    require_close("the exponential of the log-sum-exp", ratios, np.ones_like(ratios), limit)
