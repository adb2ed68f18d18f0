"""Cases for the recurrent layers, GATED_DELTA_NET and Mamba-2's SSM_SCAN. Each includes the layer's convolution."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np

from bench.ops import reference
from bench.ops.case import NMSE, Case, Workload, require_close, run
from bench.ops.transfer import read_rows, upload_rows
from graphs.recurrent import Checkpoints, DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.rows import Rows
from graphs.tuning.limits import timed
from sycl_backend import CommandGraph, Device, ExecutableGraph


@dataclass(frozen=True)
class GatedDeltaNet(Case):
    """Runs several sequences through several batches, so that each state must carry over from batch to batch.

    An input row holds each value head's beta, then each value head's alpha, and then the convolution's channels.
    Beta sets how strongly a token writes to the state, and alpha how fast the state decays.
    """

    OP = "GATED_DELTA_NET"
    MAMBA: ClassVar[bool] = False

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """The length of the convolution."""
    batches: str
    """The first sequence's number of tokens in each batch, joined by "+". Each further sequence has one more."""
    n_seqs: int = 1
    adjacent: bool = False
    """Whether the value heads that share a key head are next to each other."""

    def _shape(self) -> DeltaShape:
        return DeltaShape(
            self.key_heads, self.value_heads, self.key_size, self.value_size, self.taps, self.adjacent, self.MAMBA
        )

    def _input_width(self) -> int:
        return 2 * self.value_heads + self._shape().channels

    def _random_weights(self) -> list[np.ndarray]:
        """Return the layer's weights, in the order of the fields of `DeltaWeights`."""
        rng = self.rng()
        n_channels = self._shape().channels
        convolution = rng.standard_normal((self.taps, n_channels))
        # The heads range from those that hardly forget to those that forget at once.
        decays = -np.geomspace(1e-3, 100, self.value_heads)
        step_biases = rng.standard_normal(self.value_heads)
        if not self.MAMBA:
            return [convolution, decays, step_biases]
        convolution_biases = rng.standard_normal(n_channels)
        skip_weights = rng.standard_normal(self.value_heads)
        return [convolution, decays, step_biases, convolution_biases, skip_weights]

    def _upload_layer(self, device: Device) -> tuple[StatePool, DeltaWeights]:
        # A batch may read a sequence's state from one slot and write it to another, so each sequence gets two.
        pool = StatePool(self._shape(), 2 * self.n_seqs)
        device.allocate([pool.buffer])
        return pool, DeltaWeights(*(device.upload(values.astype(np.float32)) for values in self._random_weights()))

    def _record(
        self, device: Device, pool: StatePool, weights: DeltaWeights, slots: Checkpoints, inputs: list[np.ndarray]
    ) -> tuple[CommandGraph, Rows]:
        """Return the graph of one batch, and its output. `inputs` has the input rows of each sequence."""
        counts: dict[Hashable, int] = {seq: len(rows) for seq, rows in enumerate(inputs)}
        # For each sequence, this has its rows in the batch and the slots of its old and its new state.
        moves = device.upload(np.array(slots.append(counts), np.int32))
        rows = upload_rows(device, np.concatenate(inputs))
        betas = rows.columns(0, self.value_heads)
        alphas = rows.columns(self.value_heads, self.value_heads)
        x = rows.columns(2 * self.value_heads, pool.shape.channels)
        out = upload_rows(device, np.zeros((rows.count, pool.shape.values)))
        graph = CommandGraph(device.facts)
        return graph, delta_rule(graph, pool, moves, len(inputs), weights, x, betas, alphas, out)

    def check(self, device: Device) -> str:
        rng = self.rng()
        width = self._input_width()
        pool, weights = self._upload_layer(device)
        slots = Checkpoints(2 * self.n_seqs)
        # Both lists are indexed by batch and then by sequence.
        inputs = []
        outputs = []
        for n_tokens in map(int, self.batches.split("+")):
            batch = [2 * rng.standard_normal((n_tokens + seq, width), np.float32) for seq in range(self.n_seqs)]
            graph, out = self._record(device, pool, weights, slots, batch)
            run(device, graph)
            inputs.append(batch)
            outputs.append(np.split(read_rows(device, out), np.cumsum([len(rows) for rows in batch])))

        for seq in range(self.n_seqs):
            rows = np.concatenate([batch[seq] for batch in inputs])
            betas, alphas, x = np.split(rows, [self.value_heads, 2 * self.value_heads], axis=1)
            want = reference.recurrence(pool.shape, x, betas, alphas, self._random_weights())
            got = np.concatenate([batch[seq] for batch in outputs])
            note = require_close(f"sequence {seq}", got, want, NMSE)
        return note

    def workload(self, device: Device) -> Workload:
        pool, weights = self._upload_layer(device)
        rows = self.rng().standard_normal((int(self.batches), self._input_width()), np.float32)
        graph, _ = self._record(device, pool, weights, Checkpoints(2), [rows])
        executable = ExecutableGraph(device, graph)
        # Each token takes one multiplication and three multiply-adds for each element of the state.
        flops = 7 * len(rows) * pool.shape.values * self.key_size
        return Workload(lambda: timed(device, executable), flops, pool.shape.state_bytes + rows.nbytes)


class SsmScan(GatedDeltaNet):
    """The same test for Mamba-2, which runs through the same operation."""

    OP = "SSM_SCAN"
    MAMBA = True


def cases() -> Iterator[Case]:
    # Each shape is the key heads, value heads, key size, value size and taps.
    shapes = (2, 6, 128, 128, 4), (3, 3, 32, 48, 2), (1, 2, 256, 16, 1)
    for shape, batches, n_seqs in product(shapes, ("1+1+1+1+1", "2+70+1+5"), (1, 3)):
        value_heads = shape[1]
        yield GatedDeltaNet(*shape, batches, n_seqs, adjacent=n_seqs > 1 and value_heads > 3)
        yield SsmScan(*shape, batches, n_seqs, adjacent=True)


def perf_cases() -> Iterator[Case]:
    for n_tokens in ("1", "512"):
        yield GatedDeltaNet(16, 32, 128, 128, 4, n_tokens)
    for n_tokens in ("1", "512"):
        yield SsmScan(8, 64, 128, 64, 4, n_tokens, adjacent=True)
