"""The delta rule, for the tuner."""

from dataclasses import dataclass

import numpy as np

from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, StateUpdate, delta_rule
from graphs.tuning import reference
from graphs.tuning.benchmark import F32_NMSE, Benchmark, Expected, normal, upload_rows
from sycl_backend import CommandGraph, Device, DeviceFacts, TuningKey

_TOKENS, _DECAY = 7, -0.1


@dataclass(frozen=True)
class DeltaBenchmark(Benchmark):
    shape: DeltaShape

    @property
    def key(self) -> TuningKey:
        shape = self.shape
        operation = "Mamba-2 scan" if shape.mamba else "delta rule"
        return TuningKey.of(
            operation,
            key_heads=shape.key_heads,
            value_heads=shape.value_heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
        )

    def variants(self, facts: DeviceFacts) -> list[str]:
        return [self.shape.variant] if facts.hardware.family == "gpu" else []

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        """Two batches, so that a state is written and read."""
        shape, pool = self.shape, StatePool(self.shape, 2)
        device.allocate([pool.buffer], "tuning")
        values = [normal(0, shape.taps, shape.channels), *[np.full(shape.value_heads, _DECAY, np.float32)] * 2]
        values += [normal(3, shape.channels), normal(4, shape.value_heads)] * shape.mamba
        weights = DeltaWeights(*map(device.upload, values))
        x, (betas, alphas) = normal(1, 2 * _TOKENS, shape.channels), normal(2, 2, 2 * _TOKENS, shape.value_heads)
        rows = [upload_rows(device, values) for values in (x, betas, alphas, np.zeros((2 * _TOKENS, shape.values)))]
        for slot in range(2):
            moves = device.upload(np.array(StateUpdate(0, _TOKENS, slot - 1, slot), np.int32))
            delta_rule(graph, pool, moves, 1, weights, *(each.part(slot * _TOKENS, _TOKENS) for each in rows))
        return [Expected(rows[-1], reference.recurrence(shape, x, betas, alphas, values), F32_NMSE)]
