"""RMS_NORM, the gated activations, BLEND, ROPE and SET_ROWS: the small operations on rows of activations."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from typing import ClassVar

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, require_close, run
from bench.ops.weights import read_rows, upload_rows
from dequant import F32, FORMATS, WRITABLE_FORMATS, Strided, convert
from graphs.cache import CacheShape, HeadLayout, PagePool, store
from graphs.norm import Gating, Norm, RowSlices, norm_gate_add
from graphs.rope import Rope, rope_table
from graphs.rowwise import LazyRows, RowFunction, evaluate, gated, rms_norm
from graphs.tuning import blocks
from sycl_backend import CommandGraph, Device

_PAGE, _PAGES = 16, 4


def _evaluated(device: Device, pending: LazyRows) -> np.ndarray:
    graph, out = CommandGraph(device.facts), upload_rows(device, np.zeros((pending.x.count, pending.x.width)))
    evaluate(graph, pending, out)
    run(device, graph)
    return read_rows(device, out)


@dataclass(frozen=True)
class RmsNorm(Case):
    OP = "RMS_NORM"

    n: int
    width: int
    spread: float
    eps: float

    def check(self, device: Device) -> str:
        rng = self.rng()
        x, weight = (
            self.spread * rng.standard_normal((self.n, self.width), np.float32),
            rng.random(self.width, np.float32),
        )
        got = _evaluated(device, rms_norm(upload_rows(device, x), device.upload(weight), self.eps))
        return require_close("the result", got, reference.rms_norm(x, weight, self.eps), NMSE)


@dataclass(frozen=True)
class SwiGlu(Case):
    OP = "SWIGLU"
    FUNCTION: ClassVar[RowFunction] = RowFunction.SWIGLU

    n: int
    width: int
    spread: float

    def check(self, device: Device) -> str:
        gate, up = self.spread * self.rng().standard_normal((2, self.n, self.width), np.float32)
        got = _evaluated(device, gated(self.FUNCTION, upload_rows(device, gate), upload_rows(device, up)))
        return require_close("the result", got, getattr(reference, self.FUNCTION.name.lower())(gate, up), NMSE)


class GeGlu(SwiGlu):
    OP, FUNCTION = "GEGLU", RowFunction.GEGLU


class ClampedSwiGlu(SwiGlu):
    OP, FUNCTION = "SWIGLU_OAI", RowFunction.CLAMPED_SWIGLU


class Gelu(SwiGlu):
    OP, FUNCTION = "GELU_ERF", RowFunction.GELU


class SquaredRelu(SwiGlu):
    OP, FUNCTION = "RELU_SQR", RowFunction.SQUARED_RELU


@dataclass(frozen=True)
class Blend(Case):
    """A norm of each piece of a row, with a gate, a residual and a factor."""

    OP = "BLEND"

    n: int
    pieces: int
    size: int
    steps: str  # joined by +: norm, weight, centred, silu or sigmoid, base

    def check(self, device: Device) -> str:
        graph, steps, (n, pieces, size) = CommandGraph(device.facts), self.steps.split("+"), astuple(self)[:3]
        x, gate, base = 3 * self.rng().standard_normal((3, n, pieces, size), np.float32)
        weight, want = base[0, 0] if "weight" in steps else np.ones(size), x.astype(np.float64)
        both = upload_rows(device, np.concatenate([x, gate], axis=2).reshape(n, -1))
        own, gates = (RowSlices(both.columns(first, both.width - first), pieces, size, 2 * size) for first in (0, size))
        gating = next((kind for kind in Gating if kind.name.lower() in steps), None)
        norm = Norm(device.upload(weight) if "weight" in steps else None, 1e-2) if "norm" in steps else None
        if "centred" in steps:
            weight, want = base[0], want - want.mean(-1, keepdims=True)
            norm = Norm(device.upload(weight), 1e-2, device.upload(gate[0]), per_slice=True)
        out = norm_gate_add(
            graph,
            own,
            norm,
            gate=(gating, gates) if gating else None,
            base=upload_rows(device, base.reshape(n, -1)) if "base" in steps else None,
            factor=0.7,
            out=upload_rows(device, np.zeros((n, pieces * size))),
        )
        run(device, graph)
        want = reference.rms_norm(want, weight, 1e-2) + gate[0] * ("centred" in steps) if norm else want
        want *= reference.sigmoid(gate) * (gate if gating == Gating.SILU else 1) if gating else 1
        return require_close(
            "the result", read_rows(device, out), 0.7 * (want + base * ("base" in steps)).reshape(n, -1), NMSE
        )


def _pool(device: Device, n_heads: int, layout: HeadLayout) -> PagePool:
    pool = PagePool(device.facts, CacheShape(n_heads, layout, page_size=_PAGE), _PAGES)
    device.allocate(pool.buffers)
    return pool


def _stored(device: Device, pool: PagePool, slots: np.ndarray) -> list[np.ndarray]:
    """K and V in `slots`, as `gguf` reads their bytes."""
    layout, n_heads = pool.shape.layout, pool.shape.n_kv_heads
    pages = device.read(pool.page(0), (_PAGES, n_heads, pool.shape.page_bytes // n_heads), np.uint8)
    sides = np.split(pages, [_PAGE * layout.type_k.row_bytes(layout.padded_k)], axis=2)
    rows = (side.reshape(_PAGES, n_heads, _PAGE, -1)[slots // _PAGE, :, slots % _PAGE] for side in sides)
    formats = (layout.type_k, layout.head_dim), (layout.type_v, layout.head_dim_v)
    return [
        blocks.dequantize(data, format.name)[..., :size] for data, (format, size) in zip(rows, formats, strict=True)
    ]


@dataclass(frozen=True)
class RopeCase(Case):
    OP = "ROPE"

    head: int
    n_dims: int
    interleaved: bool
    last_position: int

    def check(self, device: Device) -> str:
        rng, graph, n_tokens, n_heads = self.rng(), CommandGraph(device.facts), 19, 3
        q, k, v = rng.standard_normal((3, n_tokens, n_heads, self.head), np.float32)
        frequencies = (1e4 ** (-np.arange(0, self.n_dims, 2) / self.n_dims)).astype(np.float32)
        positions, slots = rng.integers(0, self.last_position, n_tokens, np.int32), np.arange(n_tokens, dtype=np.int32)
        pool, rope = (
            _pool(device, n_heads, HeadLayout(self.head, self.head, F32, F32)),
            Rope(device.upload(frequencies), self.n_dims, self.interleaved),
        )
        table = rope_table(graph, rope, device.upload(positions), n_tokens)
        q_rows, k_rows, v_rows = (upload_rows(device, x.reshape(n_tokens, -1)) for x in (q, k, v))
        queries = store(graph, pool, q=q_rows, kv=(k_rows, v_rows), slots=device.upload(slots), table=table)
        out = device.buffer(q.nbytes)
        padded = Strided.dense(queries, F32, n_heads, pool.shape.layout.padded_k)
        convert(graph, padded, Strided.dense(out, F32, n_heads, self.head), q.shape)
        run(device, graph)
        angles = positions[:, None].astype(np.float32) * frequencies  # in f32, as models are trained
        got_k, got_v = _stored(device, pool, slots)
        require_close("V", got_v, v, 0)
        require_close("K", got_k, reference.rope(k, angles, self.interleaved), NMSE)
        return require_close("Q", device.read(out, q.shape), reference.rope(q, angles, self.interleaved), NMSE)


@dataclass(frozen=True)
class SetRows(Case):
    """The cache holds ggml's quantization of its input, after the rotation if that is on."""

    OP = "SET_ROWS"

    type: str
    head: int
    rotate: bool

    def check(self, device: Device) -> str:
        rng, graph, shape = self.rng(), CommandGraph(device.facts), (23, 2, self.head)
        pool = _pool(
            device, shape[1], HeadLayout(self.head, self.head, FORMATS[self.type], FORMATS[self.type], self.rotate)
        )
        slots = rng.permutation(_PAGE * _PAGES)[: shape[0]].astype(np.int32)
        if self.rotate or self.type == "iq4_nl":
            wanted = [blocks.storable(rng, self.type, shape) for _ in "kv"]
            given = [
                reference.rotate(x, side, self.type) if self.rotate else x for x, side in zip(wanted, "kv", strict=True)
            ]
        else:
            given = list(rng.standard_normal((2, *shape), np.float32))
            wanted = [blocks.dequantize(blocks.quantize(x, self.type), self.type) for x in given]
        k, v = (upload_rows(device, x.reshape(shape[0], -1)) for x in given)
        store(graph, pool, kv=(k, v), slots=device.upload(slots))
        run(device, graph)
        return require_close("K and V", np.stack(_stored(device, pool, slots)), np.stack(wanted), NMSE * self.rotate)


def cases() -> Iterator[Case]:
    shapes = ((1, 576), (7, 172), (33, 4096), (2, 5))
    yield from (
        RmsNorm(*shape, spread, eps)
        for shape, (spread, eps) in product(shapes, ((1.0, 1e-5), (1e-3, 1e-6), (1e6, 0.0)))
    )
    for kind, shape, spread in product((SwiGlu, GeGlu, ClampedSwiGlu, Gelu, SquaredRelu), shapes, (1.0, 4.0, 300.0)):
        yield kind(*shape, spread)
    for sizes, steps in product(
        ((1, 1, 2816), (7, 5, 128), (3, 2, 41)), ("norm", "norm+weight+base", "norm+weight+silu", "sigmoid", "centred")
    ):
        yield Blend(*sizes, steps)
    for (head, n_dims), interleaved, last in product(
        ((64, 64), (256, 64), (80, 20), (100, 100)), (True, False), (100, 1 << 20)
    ):
        yield RopeCase(head, n_dims, interleaved, last)
    for name, format in WRITABLE_FORMATS.items():
        yield SetRows(name, 96 if format.quantized else 72, False)
        yield from (SetRows(name, head, True) for head in (128, 192) if format.quantized)
