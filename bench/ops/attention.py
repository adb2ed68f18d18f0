"""FLASH_ATTN_EXT: the cache and the attention operation, through the public API."""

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
from graphs.cache import HeadLayout
from graphs.tuning import blocks, centred
from sycl_backend import Device, Error, round_up

_INPUT_TYPES: dict[str, Any] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_PEAK = 3.0  # the spread of scores. With scores near zero softmax is an average, and hides its errors.
_HUGE = 1e5  # past FP16


def _centred_side(rng: np.random.Generator, bits: int, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Rotated values, and what the cache should make of them. They lie near enough to levels that rounding cannot tip
    a code over: each group is some levels and their opposites, with a centre and a little noise."""
    groups = -(-shape[0] // centred.GROUP), centred.GROUP // 2, *shape[1:]
    drawn = rng.standard_normal(groups) * rng.uniform(0.5, 1.1, (*groups[:3], 1))
    codes, steps, centres = centred.quantize(np.concatenate([drawn, -drawn], 1), bits)
    centres, steps = rng.normal(0, 0.8, centres.shape), np.abs(steps)
    # Two rows go without the centre. Two at twice the centre, which is on levels too, make up for them in the mean.
    centres = centred.values_of(*centred.quantize(np.concatenate([centres, -centres], 1), bits), bits)[:, :1]
    steps[:, 5::32] *= -0.5
    values = centred.values_of(codes, steps, centres, bits)
    values[:, 6::32] = 2 * centres
    values = (values + steps * rng.uniform(-0.08, 0.08, codes.shape)).astype(np.float16)
    kept = centred.values_of(*centred.quantize(values.astype(np.float64), bits), bits)
    return values.astype(np.float64).reshape(-1, *shape[1:])[: shape[0]], kept.reshape(-1, *shape[1:])[: shape[0]]


@dataclass(frozen=True)
class _Sequence:
    k: np.ndarray  # as appended
    v: np.ndarray
    kept_k: np.ndarray  # as the cache should hold them, turned back if it rotates
    kept_v: np.ndarray
    n_queries: int


@dataclass(frozen=True)
class Attention(Case):
    OP = "FLASH_ATTN_EXT"

    hsk: int
    hsv: int
    nh: int  # KV heads
    nr: int  # query heads for each
    kv: int  # keys of the longest sequence
    nb: int  # its queries
    type_K: str = "f16"
    type_V: str = "f16"
    path: str = "auto"
    causal: bool = True
    window: int = 0
    sinks: bool = False
    bias: str = "none"  # or shared, heads, or holes: one with minus infinity over whole rows and ranges
    alibi: bool = False
    softcap: int = 0
    page: int = 64
    rotate: bool = False
    seqs: int = 1
    input: str = "f32"
    permute: bool = False  # inputs are strided views
    huge: bool = False  # Q and V pass FP16's range
    stage_f16: bool = False  # also on a CPU
    budget: int = 100  # percent of the workspace that the path would like
    exact: int = 0  # kv_exact

    @property
    def is_centred(self) -> bool:
        return CACHE_FORMATS[self.type_K].centred or CACHE_FORMATS[self.type_V].centred

    def why_unsupported(self, device: Device) -> str | None:
        try:
            HeadLayout(self.hsk, self.hsv, CACHE_FORMATS[self.type_K], CACHE_FORMATS[self.type_V])
        except Error as error:
            return str(error)
        return None

    def _passed(self, array: np.ndarray, narrow: bool = True) -> np.ndarray:
        array = array.astype(_INPUT_TYPES[self.input] if narrow else np.float32)
        return np.ascontiguousarray(array.swapaxes(0, 1)).swapaxes(0, 1) if self.permute else array

    def _side(self, rng: np.random.Generator, side: str, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        size, name = (self.hsk, self.type_K) if side == "k" else (self.hsv, self.type_V)
        shape, spread = (n_keys, self.nh, size), _HUGE / 8 if self.huge and side == "v" else 1.0
        if self.huge and name not in ("f16", "q4_1", "q5_1"):  # these hold a value, or a minimum, as FP16
            spread *= 8 if side == "v" else 1
        if CACHE_FORMATS[name].centred:
            values, kept = _centred_side(rng, int(CACHE_FORMATS[name].bits), shape)
            return self._passed(reference.rotate(values, side, name), narrow=False), reference.rotate(kept, side, name)
        if self.rotate or name == "iq4_nl":
            # Rounding in the rotation must not tip a code over, so start from values that the cache holds exactly.
            kept = blocks.storable(rng, name, shape, spread * 0.75)
            kept = reference.rotate(kept, side, name) if self.rotate else kept
            return self._passed(kept, narrow=False), kept
        values = self._passed(spread * rng.standard_normal(shape, np.float32).clip(-4, 4))
        return values, blocks.dequantize(blocks.quantize(values, name), name)

    def _sequences(self, rng: np.random.Generator) -> list[_Sequence]:
        sizes = [(self.kv, self.nb)]
        for _ in range(self.seqs - 1):
            n_keys = int(rng.integers(1, self.kv + 1))
            sizes.insert(0, (n_keys, int(rng.integers(1, min(n_keys, self.nb) + 1))))
        sides = [(self._side(rng, "k", n_keys), self._side(rng, "v", n_keys), count) for n_keys, count in sizes]
        return [_Sequence(k, v, kept_k, kept_v, count) for (k, kept_k), (v, kept_v), count in sides]

    def _cache(self, device: Device, capacity: int) -> syclama.KVCache:
        settings = self.type_K, self.type_V, self.hsv, self.window or None, self.page, self.rotate
        return syclama.KVCache(self.nh, self.hsk, capacity, *settings, device, self.exact)

    def _filled(self, device: Device, sequences: list[_Sequence]) -> syclama.KVCache:
        """Sequences grow in turns, so that their pages are scattered, and a windowed cache has room for no more."""
        step = max(self.nb, -(-self.kv // 3))
        page = centred.GROUP if self.is_centred else self.page
        held = min(self.kv, self.window + step + page) if self.window else self.kv
        cache = self._cache(device, self.seqs * round_up(held, page))
        for turn in reversed(range(-(-self.kv // step))):
            parts = [np.s_[max(len(s.k) - (turn + 1) * step, 0) : max(len(s.k) - turn * step, 0)] for s in sequences]
            k, v = ([getattr(s, side)[part] for s, part in zip(sequences, parts, strict=True)] for side in "kv")
            counts: dict[Hashable, int] = {index: len(piece) for index, piece in enumerate(k)}
            all_k, all_v = (pieces[0] if self.seqs == 1 else np.concatenate(pieces) for pieces in (k, v))
            cache.append(all_k, all_v, counts)
        return cache

    def _bias(self, rng: np.random.Generator, sequence: _Sequence) -> np.ndarray | None:
        if self.bias == "none":
            return None
        n_keys = len(sequence.k)
        bias = 2 * rng.standard_normal(
            (1 if self.bias == "shared" else self.nh * self.nr, sequence.n_queries, n_keys + 3), np.float32
        )
        if self.bias == "holes":
            bias[:, ::2, : n_keys * 3 // 4] = -np.inf
            bias[rng.random(bias.shape) < 0.2] = -np.inf
            bias[-1, -1] = -np.inf
        return bias

    @contextmanager
    def _staging(self, device: Device) -> Iterator[None]:
        facts = device.facts
        device.facts = facts.with_overrides(stage_f16=self.stage_f16)
        try:
            yield
        finally:
            device.facts = facts

    def _workspace_mib(self, q: np.ndarray, cache: syclama.KVCache, options: dict[str, Any]) -> float:
        liked = syclama.plan_attention(q, cache, **options).workspace_bytes / 2**20
        for percent in range(self.budget, 100, 10):
            try:
                syclama.plan_attention(q, cache, **options, workspace_mib=liked * percent / 100)
            except Error:
                continue
            return liked * percent / 100
        return 256

    def _exact_rows(self, values: np.ndarray, kept: np.ndarray, side: str, name: str) -> np.ndarray:
        if not (format := CACHE_FORMATS[name]).quantized:
            return kept
        if not self.rotate and not format.centred:
            return values.astype(np.float16)
        return reference.rotate(reference.rotate(values, side, name).astype(np.float16), side, name)

    def _expected(self, q: np.ndarray, s: _Sequence, rules: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        if not self.exact and not self.is_centred:
            return reference.attention(q, s.kept_k, s.kept_v, **rules)
        exact = self._exact_rows(s.k, s.kept_k, "k", self.type_K), self._exact_rows(s.v, s.kept_v, "v", self.type_V)
        seen = reference.exact_keys(len(q), len(s.k), self.exact, 128 if self.is_centred else 64)
        return reference.attention_in_two_forms(q, (s.kept_k, s.kept_v), exact, seen, **rules)

    def check(self, device: Device) -> str:
        rng, n_heads = self.rng(), self.nh * self.nr
        sequences = self._sequences(rng)
        counts = {index: sequence.n_queries for index, sequence in enumerate(sequences)}
        gain = _HUGE if self.huge else 1.0
        q = self._passed(_PEAK * gain * rng.standard_normal((sum(counts.values()), n_heads, self.hsk), np.float32))
        rules: dict[str, Any] = {
            "causal": self.causal,
            "scale": self.hsk**-0.5 / gain if self.huge else None,
            # Sinks stand near the keys' own log-sum-exp, so that they take a real share of each row.
            "sinks": rng.normal(7, 2, n_heads) if self.sinks else None,
            "softcap": self.softcap or None,
            "alibi": 2.0 ** (-8 * np.arange(1, n_heads + 1) / n_heads) if self.alibi else None,
        }
        biases = [self._bias(rng, sequence) for sequence in sequences]
        options: dict[str, Any] = rules | {
            "seq": counts,
            "bias": None if self.bias == "none" else biases,
            "path": self.path,
        }
        with self._staging(device):
            cache = self._filled(device, sequences)
            options["workspace_mib"] = self._workspace_mib(q, cache, options)
            plan = syclama.plan_attention(q, cache, **options)
            out, lse = syclama.attention(q, cache, **options, return_lse=True)
        if self.path in ("fused", "chunked", "tiled") and self.nb > 1 and plan.path != self.path:
            raise Mismatch(f"{plan.path} ran in place of {self.path}")

        rows = np.split(q, np.cumsum(list(counts.values()))[:-1])
        results = [
            self._expected(queries, s, rules | {"window": self.window or None, "bias": bias})
            for queries, s, bias in zip(rows, sequences, biases, strict=True)
        ]
        want_out, want_lse = (np.concatenate(part) for part in zip(*results, strict=True))
        # 16-bit integers are narrower than f32, but are held to its limit all the same.
        limit = NARROW_NMSE if plan.detail.startswith("f16") else F32_ATTENTION_NMSE
        blind = np.isinf(want_lse)
        require_equal("the set of rows that see no key", lse == -np.inf, blind)
        # A merge weighs each part by the exponential of its log-sum-exp, so the error of that is what counts.
        with np.errstate(over="ignore"):
            ratios = np.exp(lse[~blind] - want_lse[~blind])[:, None]
        require_close("the exponential of the log-sum-exp", ratios, np.ones_like(ratios), limit)
        return f"{plan.path}, {require_close('the output', out, want_out, limit)}"

    def random_inputs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rng = self.rng()
        shapes = (self.nb, self.nh * self.nr, self.hsk), (self.kv, self.nh, self.hsk), (self.kv, self.nh, self.hsv)
        q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)
        return _PEAK * q, k, v

    def workload(self, device: Device) -> Workload:
        """The whole public call, with the copies of Q and of the output. Only visible keys count as work."""
        (q, k, v), cache = self.random_inputs(), self._cache(device, self.kv)
        for first in range(0, self.kv, 4096):
            cache.append(k[first : first + 4096], v[first : first + 4096])
        sinks = np.ones(q.shape[1]) if self.sinks else None
        options: dict[str, Any] = {"sinks": sinks, "softcap": self.softcap or None, "path": self.path}
        if self.path == "fused":
            options["workspace_mib"] = device.hardware.max_allocation_bytes >> 20
        pairs = self.nb * self.kv - self.nb * (self.nb - 1) // 2
        flops = 2 * pairs * q.shape[1] * (self.hsk + self.hsv)
        return Workload(lambda: syclama.attention(q, cache, **options), flops, cache.nbytes)
