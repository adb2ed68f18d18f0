"""The tuner's benchmark for a recurrent layer: the gated delta rule of Qwen3-Next, or Mamba-2's scan.

A GPU has one fast kernel for it, so that is checked and there is nothing to time.
"""

from dataclasses import dataclass

import numpy as np

from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, StateUpdate, delta_rule
from graphs.tuning import reference
from graphs.tuning.benchmark import F32_NMSE, Benchmark, Expected, random_normal, upload_rows
from sycl_backend import CommandGraph, Device, DeviceFacts, TuningKey

# The trial has two batches, so that a state is both written and read.
_BATCHES = 2
_TOKENS_PER_BATCH = 7
_LOG_DECAY = -0.1


def _random_weights(shape: DeltaShape) -> list[np.ndarray]:
    """Make the arrays of `DeltaWeights`, in the order of its fields."""
    conv_weights = random_normal(0, shape.taps, shape.channels)
    log_decays = np.full(shape.value_heads, _LOG_DECAY, np.float32)
    step_biases = log_decays
    weights = [conv_weights, log_decays, step_biases]
    if shape.mamba:
        conv_biases = random_normal(3, shape.channels)
        skips = random_normal(4, shape.value_heads)
        weights += [conv_biases, skips]
    return weights


@dataclass(frozen=True)
class DeltaBenchmark(Benchmark):
    """Checks the fast GPU kernel for a recurrent layer of one shape."""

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
        shape = self.shape
        pool = StatePool(shape, _BATCHES)
        device.allocate([pool.buffer], "tuning")
        weights = _random_weights(shape)
        device_weights = DeltaWeights(*map(device.upload, weights))

        n_tokens = _BATCHES * _TOKENS_PER_BATCH
        x = random_normal(1, n_tokens, shape.channels)
        # For each token and head, beta sets how strongly the delta rule writes, and alpha sets the time step.
        betas, alphas = random_normal(2, 2, n_tokens, shape.value_heads)
        inputs = [upload_rows(device, values) for values in (x, betas, alphas)]
        out = upload_rows(device, np.zeros((n_tokens, shape.values)))

        for batch in range(_BATCHES):
            # Each batch reads the state slot that the one before it wrote. Slot -1 stands for an empty state.
            update = device.upload(np.array(StateUpdate(0, _TOKENS_PER_BATCH, batch - 1, batch), np.int32))
            parts = [rows.part(batch * _TOKENS_PER_BATCH, _TOKENS_PER_BATCH) for rows in (*inputs, out)]
            delta_rule(graph, pool, update, 1, device_weights, *parts)
        return [Expected(out, reference.recurrence(shape, x, betas, alphas, weights), F32_NMSE)]
