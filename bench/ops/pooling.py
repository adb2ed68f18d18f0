"""Cases for the operations that Gemma's image encoders add: POOL_1D and CLAMP."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops.case import NMSE, Case, require_close, require_equal, run
from bench.ops.transfer import read_rows, upload_rows
from graphs.average_pool import Standardization, average_pool
from graphs.clamp import clamp
from sycl_backend import CommandGraph, Device

_POOL_FACTOR = 34.0
# With the factor, this takes the means past the range of FP16.
_POOL_OFFSET = 3000.0


@dataclass(frozen=True)
class Pool(Case):
    """Averages `k` consecutive rows for each of `n` tokens."""

    OP = "POOL_1D"

    n: int
    k: int
    width: int
    standardize: bool

    def check(self, device: Device) -> str:
        rng = self.rng()
        x = _POOL_OFFSET * (1 + rng.standard_normal((self.n, self.k, self.width), np.float32))
        want = _POOL_FACTOR * x.astype(np.float64).mean(axis=1)
        standardization = None
        if self.standardize:
            bias = _POOL_FACTOR * _POOL_OFFSET * rng.random(self.width, np.float32)
            scale = rng.random(self.width, np.float32)
            standardization = Standardization(device.upload(bias), device.upload(scale))
            want = (want - bias) * scale

        graph = CommandGraph(device.facts)
        patches = upload_rows(device, x.reshape(-1, self.width))
        pooled = average_pool(graph, patches, self.k, _POOL_FACTOR, standardization)
        # The result is in scratch memory, which only the graph can read.
        out = clamp(graph, pooled, -np.inf, np.inf, upload_rows(device, np.zeros_like(want)))
        run(device, graph)
        return require_close("the result", read_rows(device, out), want, NMSE)


@dataclass(frozen=True)
class Clamp(Case):
    """Clamps `width` columns in the middle of `n` wider rows, and must leave the others alone."""

    OP = "CLAMP"

    n: int
    width: int
    min: float
    max: float

    def check(self, device: Device) -> str:
        x = self.rng().standard_normal((self.n, 3 * self.width), np.float32)
        rows = upload_rows(device, x)
        middle = rows.columns(self.width, self.width)
        graph = CommandGraph(device.facts)
        clamp(graph, middle, self.min, self.max, middle)
        run(device, graph)

        left, inner, right = np.split(x, 3, axis=1)
        want = np.hstack([left, inner.clip(self.min, self.max), right])
        return require_equal("the result", read_rows(device, rows), want)


def cases() -> Iterator[Case]:
    yield Pool(10, 9, 768, standardize=False)
    yield Pool(3, 16, 72, standardize=True)
    yield Clamp(9, 768, -0.5, 1.25)
    yield Clamp(3, 72, -np.inf, 0.25)
