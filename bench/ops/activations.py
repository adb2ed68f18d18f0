"""Cases for the operations on rows of activations: RMS_NORM, the activation functions and BLEND."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, require_close, run
from bench.ops.transfer import read_rows, upload_rows
from graphs.norm import Gating, Norm, RowSlices, norm_gate_add
from graphs.rowwise import LazyRows, RowFunction, evaluate, gated, rms_norm
from sycl_backend import CommandGraph, Device

_BLEND_EPS = 1e-2
_BLEND_FACTOR = 0.7


def _compute(device: Device, rows: LazyRows) -> np.ndarray:
    """Run an operation by itself that would normally be fused into the next matmul, and return its result."""
    graph = CommandGraph(device.facts)
    out = upload_rows(device, np.zeros((rows.x.count, rows.x.width)))
    evaluate(graph, rows, out)
    run(device, graph)
    return read_rows(device, out)


@dataclass(frozen=True)
class RmsNorm(Case):
    """Normalizes `n` random rows, whose standard deviation is `spread`."""

    OP = "RMS_NORM"

    n: int
    width: int
    spread: float
    eps: float

    def check(self, device: Device) -> str:
        rng = self.rng()
        x = self.spread * rng.standard_normal((self.n, self.width), np.float32)
        weight = rng.random(self.width, np.float32)
        got = _compute(device, rms_norm(upload_rows(device, x), device.upload(weight), self.eps))
        return require_close("the result", got, reference.rms_norm(x, weight, self.eps), NMSE)


@dataclass(frozen=True)
class SwiGlu(Case):
    """Applies an activation function to `n` random rows, whose standard deviation is `spread`."""

    OP = "SWIGLU"
    FUNCTION: ClassVar[RowFunction] = RowFunction.SWIGLU

    n: int
    width: int
    spread: float

    def check(self, device: Device) -> str:
        gate, up = self.spread * self.rng().standard_normal((2, self.n, self.width), np.float32)
        got = _compute(device, gated(self.FUNCTION, upload_rows(device, gate), upload_rows(device, up)))
        reference_function = getattr(reference, self.FUNCTION.name.lower())
        return require_close("the result", got, reference_function(gate, up), NMSE)


class GeGlu(SwiGlu):
    """The same test for GEGLU."""

    OP = "GEGLU"
    FUNCTION = RowFunction.GEGLU


class ClampedSwiGlu(SwiGlu):
    """The same test for gpt-oss's clamped SwiGLU."""

    OP = "SWIGLU_OAI"
    FUNCTION = RowFunction.CLAMPED_SWIGLU


class Gelu(SwiGlu):
    """The same test for GELU."""

    OP = "GELU_ERF"
    FUNCTION = RowFunction.GELU


class SquaredRelu(SwiGlu):
    """The same test for the squared ReLU."""

    OP = "RELU_SQR"
    FUNCTION = RowFunction.SQUARED_RELU


@dataclass(frozen=True)
class Blend(Case):
    """Computes `factor * (norm(x) * gate + residual)`, with a separate norm for each slice of a row, such as a head."""

    OP = "BLEND"

    n: int
    pieces: int
    """The number of slices in a row."""
    size: int
    """The number of values in a slice."""
    steps: str
    """The parts that are present, joined by "+".

    "norm" is an RMS norm, and "weight" gives it a weight. "centred" is a LayerNorm with a weight and a bias for each
    slice. "silu" and "sigmoid" are gates, and "base" is the residual.
    """

    def check(self, device: Device) -> str:
        steps = self.steps.split("+")
        x, gate, residual = 3 * self.rng().standard_normal((3, self.n, self.pieces, self.size), np.float32)
        want = x.astype(np.float64)

        # The weights and biases are borrowed from the other random arrays.
        norm = None
        if "centred" in steps:
            weight = residual[0]
            bias = gate[0]
            norm = Norm(device.upload(weight), _BLEND_EPS, device.upload(bias), per_slice=True)
            want = reference.rms_norm(want - want.mean(-1, keepdims=True), weight, _BLEND_EPS) + bias
        elif "weight" in steps:
            weight = residual[0, 0]
            norm = Norm(device.upload(weight), _BLEND_EPS)
            want = reference.rms_norm(want, weight, _BLEND_EPS)
        elif "norm" in steps:
            norm = Norm(None, _BLEND_EPS)
            want = reference.rms_norm(want, np.ones(self.size), _BLEND_EPS)

        gating = next((kind for kind in Gating if kind.name.lower() in steps), None)
        if gating == Gating.SILU:
            want *= reference.sigmoid(gate) * gate
        elif gating:
            want *= reference.sigmoid(gate)
        if "base" in steps:
            want += residual
        want = _BLEND_FACTOR * want.reshape(self.n, -1)

        # In a row on the device, each slice of x is followed by its gate.
        both = upload_rows(device, np.concatenate([x, gate], axis=2).reshape(self.n, -1))
        x_slices = RowSlices(both, self.pieces, self.size, 2 * self.size)
        gate_slices = RowSlices(both.columns(self.size, both.width - self.size), self.pieces, self.size, 2 * self.size)
        graph = CommandGraph(device.facts)
        out = norm_gate_add(
            graph,
            x_slices,
            norm,
            gate=(gating, gate_slices) if gating else None,
            base=upload_rows(device, residual.reshape(self.n, -1)) if "base" in steps else None,
            factor=_BLEND_FACTOR,
            out=upload_rows(device, np.zeros(want.shape)),
        )
        run(device, graph)
        return require_close("the result", read_rows(device, out), want, NMSE)


def cases() -> Iterator[Case]:
    shapes = ((1, 576), (7, 172), (33, 4096), (2, 5))
    for shape, (spread, eps) in product(shapes, ((1.0, 1e-5), (1e-3, 1e-6), (1e6, 0.0))):
        yield RmsNorm(*shape, spread, eps)
    for kind, shape, spread in product((SwiGlu, GeGlu, ClampedSwiGlu, Gelu, SquaredRelu), shapes, (1.0, 4.0, 300.0)):
        yield kind(*shape, spread)
    blend_sizes = ((1, 1, 2816), (7, 5, 128), (3, 2, 41))
    for sizes, steps in product(blend_sizes, ("norm", "norm+weight+base", "norm+weight+silu", "sigmoid", "centred")):
        yield Blend(*sizes, steps)
