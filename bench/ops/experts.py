"""MUL_MAT_ID: choosing each token's experts, multiplying by them, and summing the results."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops import reference
from bench.ops.case import NARROW_NMSE, NMSE, Case, Workload, require_close, run
from bench.ops.weights import multiplies_halves, passing_over, read_rows, upload_matrix, upload_rows
from dequant import FORMATS
from graphs.matmul import matmul
from graphs.moe import Router, combine, route
from graphs.rows import ROW_STEP
from graphs.tuning import blocks
from graphs.tuning.limits import timed
from sycl_backend import CommandGraph, Device, ExecutableGraph


@dataclass(frozen=True)
class MulMatId(Case):
    OP = "MUL_MAT_ID"

    type_a: str
    n_mats: int
    n_used: int
    m: int  # rows of each expert
    n: int  # tokens
    k: int
    scores: str = "random"  # or skewed: most tokens choose alike; or tied: many scores are equal
    extras: bool = False  # scales, biases, a shared expert, and weights cut across allocations inside an expert
    candidate: int = 0  # of the gpu family's, for a prompt

    def _graph(self, device: Device) -> CommandGraph:
        return CommandGraph(passing_over(device.facts, self.candidate, self.type_a, routed=True))

    def _scores(self, rng: np.random.Generator) -> np.ndarray:
        scores = rng.standard_normal((self.n, self.n_mats), np.float32)
        if self.scores == "skewed":
            scores += 4 * rng.standard_normal(self.n_mats, np.float32)
        return np.rint(scores) if self.scores == "tied" else scores

    def check(self, device: Device) -> str:
        rng, graph, n_rows = self.rng(), self._graph(device), self.n_mats * self.m
        data, scores = blocks.random_blocks(rng, self.type_a, n_rows, self.k, self.k**-0.5), self._scores(rng)
        x, (start, shared) = rng.standard_normal((self.n, self.k)), rng.standard_normal((2, self.n, self.m))
        factors, offsets = rng.standard_normal((2, n_rows)) if self.extras else (np.ones(n_rows), np.zeros(n_rows))
        cut = device.facts.with_hardware(max_allocation_bytes=5 * ROW_STEP * data.shape[1]) if self.extras else None
        matrix = upload_matrix(device, self.k, [(self.type_a, data)], self.extras, cut)
        if self.extras:
            matrix.write_affine(device, 0, factors, offsets)

        routes, out = route(graph, upload_rows(device, scores), Router(self.n_used)), upload_rows(device, start)
        (results,) = matmul(graph, upload_rows(device, x), matrix, routes=routes)
        beside = (upload_rows(device, shared), upload_rows(device, x[:, :1])) if self.extras else None
        combine(graph, routes, results, out, self.extras, beside)
        run(device, graph)

        products = (x @ blocks.dequantize(data, self.type_a).T * factors + offsets).reshape(self.n, self.n_mats, -1)
        chosen = np.argsort(-scores, kind="stable")[:, : self.n_used]
        shares = np.exp(np.take_along_axis(scores, chosen, 1).astype(np.float64))
        want = np.einsum(
            "tc,tcm->tm", shares / shares.sum(1, keepdims=True), products[np.arange(self.n)[:, None], chosen]
        )
        want += self.extras * (start + shared * reference.sigmoid(x[:, :1]))
        narrow = FORMATS[self.type_a].quantized or multiplies_halves(graph)
        return require_close("the result", read_rows(device, out), want, NARROW_NMSE if narrow else NMSE)

    def workload(self, device: Device) -> Workload:
        rng, graph = self.rng(), self._graph(device)
        data = np.tile(blocks.random_blocks(rng, self.type_a, self.m, self.k), (self.n_mats, 1))
        routes = route(graph, upload_rows(device, self._scores(rng)), Router(self.n_used))
        x = upload_rows(device, rng.standard_normal((self.n, self.k)))
        matmul(graph, x, upload_matrix(device, self.k, [(self.type_a, data)]), routes=routes)
        executable, flops = ExecutableGraph(device, graph), 2 * self.m * routes.n_choices * self.k
        return Workload(lambda: timed(device, executable), flops, data.nbytes * routes.n_ranges // self.n_mats)


def cases() -> Iterator[Case]:
    for name in FORMATS:
        for n in (1, 2, 9, 70):
            yield MulMatId(name, 7, 3, 64, n, 512, "skewed" if n > 9 else "random", extras=n != 9)
        yield from (MulMatId(name, 3, 2, 96, 40, 256, extras=True, candidate=n) for n in (1, 2))
    for name in ("q4_0", "f16"):
        for n in (1, 5, 40, 130):
            yield from (MulMatId(name, 300, 8, 32, n, 64, scores) for scores in ("random", "skewed", "tied"))
        yield from (MulMatId(name, 2, used, 32, 600, 64, "skewed") for used in (1, 2))
        yield MulMatId(name, 2, 1, 288, 40, 64)


def perf_cases() -> Iterator[Case]:
    for n in (8, 512):
        yield from (MulMatId("q4_k", 256, 8, 1024, n, 2048), MulMatId("mxfp4", 32, 4, 5760, n, 2880))
