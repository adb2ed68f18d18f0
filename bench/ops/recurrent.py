"""GATED_DELTA_NET and SSM_SCAN: the convolution and the recurrence, over several sequences and batches."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, Workload, require_close, run
from bench.ops.weights import read_rows, upload_rows
from graphs.recurrent import Checkpoints, DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.rows import Rows
from graphs.tuning.limits import timed
from sycl_backend import CommandGraph, Device, ExecutableGraph


@dataclass(frozen=True)
class GatedDeltaNet(Case):
    OP = "GATED_DELTA_NET"
    MAMBA: ClassVar[bool] = False

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    batches: str  # the first sequence's tokens in each, joined by +. Each further sequence has one more
    n_seqs: int = 1
    adjacent: bool = False

    def _prepare(self, device: Device) -> tuple[StatePool, list[np.ndarray], DeltaWeights]:
        sizes = self.key_heads, self.value_heads, self.key_size, self.value_size, self.taps
        shape, rng = DeltaShape(*sizes, self.adjacent, self.MAMBA), self.rng()
        pool = StatePool(shape, 2 * self.n_seqs)
        device.allocate([pool.buffer])
        # From heads that forget at once to heads that hardly do.
        decays = -np.geomspace(1e-3, 100, self.value_heads)
        weights = [rng.standard_normal((self.taps, shape.channels)), decays, rng.standard_normal(self.value_heads)]
        weights += [rng.standard_normal(shape.channels), rng.standard_normal(self.value_heads)] * self.MAMBA
        return pool, weights, DeltaWeights(*(device.upload(values.astype(np.float32)) for values in weights))

    def _record(
        self, device: Device, pool: StatePool, weights: DeltaWeights, slots: Checkpoints, rows: list[np.ndarray]
    ) -> tuple[CommandGraph, Rows]:
        graph, shape, heads = CommandGraph(device.facts), pool.shape, self.value_heads
        counts: dict[Hashable, int] = dict(enumerate(map(len, rows)))
        moves, x = device.upload(np.array(slots.append(counts), np.int32)), upload_rows(device, np.concatenate(rows))
        parts = x.columns(2 * heads, shape.channels), x.columns(0, heads), x.columns(heads, heads)
        out = upload_rows(device, np.zeros((x.count, shape.values)))
        return graph, delta_rule(graph, pool, moves, len(rows), weights, *parts, out)

    def check(self, device: Device) -> str:
        (pool, values, weights), slots = self._prepare(device), Checkpoints(2 * self.n_seqs)
        rng, width, given, got = self.rng(), 2 * self.value_heads + pool.shape.channels, [], []
        for count in map(int, self.batches.split("+")):
            given.append([2 * rng.standard_normal((count + seq, width), np.float32) for seq in range(self.n_seqs)])
            graph, out = self._record(device, pool, weights, slots, given[-1])
            run(device, graph)
            got.append(np.split(read_rows(device, out), np.cumsum([len(rows) for rows in given[-1]])))
        for seq in range(self.n_seqs):
            rows = np.concatenate([batch[seq] for batch in given])
            betas, alphas, x = np.split(rows, [self.value_heads, 2 * self.value_heads], axis=1)
            want = reference.recurrence(pool.shape, x, betas, alphas, values)
            note = require_close(f"sequence {seq}", np.concatenate([batch[seq] for batch in got]), want, NMSE)
        return note

    def workload(self, device: Device) -> Workload:
        pool, _, weights = self._prepare(device)
        rows = self.rng().standard_normal((int(self.batches), 2 * self.value_heads + pool.shape.channels), np.float32)
        executable = ExecutableGraph(device, self._record(device, pool, weights, Checkpoints(2), [rows])[0])
        flops = 7 * len(rows) * pool.shape.values * self.key_size
        return Workload(lambda: timed(device, executable), flops, pool.shape.state_bytes + rows.nbytes)


class SsmScan(GatedDeltaNet):
    OP, MAMBA = "SSM_SCAN", True


def cases() -> Iterator[Case]:
    shapes = (2, 6, 128, 128, 4), (3, 3, 32, 48, 2), (1, 2, 256, 16, 1)
    for shape, batches, n_seqs in product(shapes, ("1+1+1+1+1", "2+70+1+5"), (1, 3)):
        yield GatedDeltaNet(*shape, batches, n_seqs, adjacent=n_seqs > 1 and shape[1] > 3)
        yield SsmScan(*shape, batches, n_seqs, adjacent=True)


def perf_cases() -> Iterator[Case]:
    yield from (GatedDeltaNet(16, 32, 128, 128, 4, tokens) for tokens in ("1", "512"))
    yield from (SsmScan(8, 64, 128, 64, 4, tokens, adjacent=True) for tokens in ("1", "512"))
