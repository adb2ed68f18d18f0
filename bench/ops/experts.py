"""Cases for MUL_MAT_ID, the MoE matmul: routing tokens to experts, multiplying, and summing the results."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from bench.ops import reference
from bench.ops.case import Case, Workload, require_close, run
from bench.ops.transfer import read_rows, upload_matrix, upload_rows
from bench.ops.weights import matmul_limit, with_candidate
from dequant import FORMATS
from graphs.matmul import matmul
from graphs.moe import Router, combine, route
from graphs.rows import ROW_STEP
from graphs.tuning import blocks
from graphs.tuning.limits import timed
from sycl_backend import CommandGraph, Device, ExecutableGraph


@dataclass(frozen=True)
class MulMatId(Case):
    """Sends each of `n` tokens to its best `n_used` of `n_mats` experts, each of which is an [m, k] matrix."""

    OP = "MUL_MAT_ID"

    type_a: str
    n_mats: int
    n_used: int
    m: int
    n: int
    k: int
    scores: str = "random"
    """The router's scores: "random", "skewed" (most tokens choose the same experts) or "tied" (many are equal)."""
    extras: bool = False
    """Adds row scales and biases, a residual and a gated shared expert, and splits an expert across allocations."""
    candidate: int = 0
    """The index of the GPU kernel that prefill uses."""

    def _graph(self, device: Device) -> CommandGraph:
        return CommandGraph(with_candidate(device.facts, self.candidate, self.type_a, routed=True))

    def _scores(self, rng: np.random.Generator) -> np.ndarray:
        scores = rng.standard_normal((self.n, self.n_mats), np.float32)
        if self.scores == "skewed":
            scores += 4 * rng.standard_normal(self.n_mats, np.float32)
        return np.rint(scores) if self.scores == "tied" else scores

    def _mix(self, scores: np.ndarray, products: np.ndarray) -> np.ndarray:
        """Sum each token's chosen rows of `products`, [tokens, experts, m], weighted by the softmax of their scores."""
        chosen = np.argsort(-scores, kind="stable")[:, : self.n_used]
        weights = np.exp(np.take_along_axis(scores, chosen, 1).astype(np.float64))
        weights /= weights.sum(1, keepdims=True)
        return np.einsum("tc,tcm->tm", weights, products[np.arange(self.n)[:, None], chosen])

    def check(self, device: Device) -> str:
        rng = self.rng()
        n_rows = self.n_mats * self.m
        data = blocks.random_blocks(rng, self.type_a, n_rows, self.k, self.k**-0.5)
        scores = self._scores(rng)
        x = rng.standard_normal((self.n, self.k))
        residual, shared_expert = rng.standard_normal((2, self.n, self.m))
        shared_gate = x[:, :1]
        products = x @ blocks.dequantize(data, self.type_a).T

        if self.extras:
            scales, biases = rng.standard_normal((2, n_rows))
            products = products * scales + biases
            small_allocations = device.facts.with_hardware(max_allocation_bytes=5 * ROW_STEP * data.shape[1])
            matrix = upload_matrix(device, self.k, [(self.type_a, data)], affine=True, facts=small_allocations)
            matrix.write_affine(device, 0, scales, biases)
            shared = (upload_rows(device, shared_expert), upload_rows(device, shared_gate))
        else:
            matrix = upload_matrix(device, self.k, [(self.type_a, data)])
            shared = None

        graph = self._graph(device)
        routes = route(graph, upload_rows(device, scores), Router(self.n_used))
        (results,) = matmul(graph, upload_rows(device, x), matrix, routes=routes)
        out = upload_rows(device, residual)
        combine(graph, routes, results, out, self.extras, shared)
        run(device, graph)

        want = self._mix(scores, products.reshape(self.n, self.n_mats, -1))
        if self.extras:
            want += residual + shared_expert * reference.sigmoid(shared_gate)
        return require_close("the result", read_rows(device, out), want, matmul_limit(graph, self.type_a))

    def workload(self, device: Device) -> Workload:
        rng = self.rng()
        # Speed does not depend on the values, so all experts are the same.
        data = np.tile(blocks.random_blocks(rng, self.type_a, self.m, self.k), (self.n_mats, 1))
        graph = self._graph(device)
        routes = route(graph, upload_rows(device, self._scores(rng)), Router(self.n_used))
        x = upload_rows(device, rng.standard_normal((self.n, self.k)))
        matmul(graph, x, upload_matrix(device, self.k, [(self.type_a, data)]), routes=routes)
        executable = ExecutableGraph(device, graph)
        flops = 2 * self.m * routes.n_choices * self.k
        bytes_read = data.nbytes * routes.n_ranges // self.n_mats
        return Workload(lambda: timed(device, executable), flops, bytes_read)


def cases() -> Iterator[Case]:
    for name in FORMATS:
        for n in (1, 2, 9, 70):
            yield MulMatId(name, 7, 3, 64, n, 512, "skewed" if n > 9 else "random", extras=n != 9)
        for candidate in (1, 2):
            yield MulMatId(name, 3, 2, 96, 40, 256, extras=True, candidate=candidate)
    # Routing does not depend on the format, so two formats are enough for many experts and many tokens.
    for name in ("q4_0", "f16"):
        for n, scores in product((1, 5, 40, 130), ("random", "skewed", "tied")):
            yield MulMatId(name, 300, 8, 32, n, 64, scores)
        for n_used in (1, 2):
            yield MulMatId(name, 2, n_used, 32, 600, 64, "skewed")
        yield MulMatId(name, 2, 1, 288, 40, 64)


def perf_cases() -> Iterator[Case]:
    for n in (8, 512):
        yield MulMatId("q4_k", 256, 8, 1024, n, 2048)
        yield MulMatId("mxfp4", 32, 4, 5760, n, 2880)
