"""Mamba-2, the state-space layer of Nemotron."""

import numpy as np

from graphs.norm import Gating, Norm, RowSlices
from graphs.recurrent import DeltaWeights
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.recurrent import read_recurrent_shape, shard_heads
from syclama.layers.step import Step
from syclama.weights import Selection


class Mamba:
    """One Mamba-2 layer, with a state of fixed size in place of a KV cache.

    One projection gives the gate z, the channels x, B and C, and the time step dt. The channels pass through a short
    convolution and the scan. The result is gated, and then normalized group by group. The scan shares the delta-net's
    kernel, which knows C, B and x as queries, keys and values. A `Selection` names the rows that this rank loads.
    """

    def __init__(self, model: Decoder, layer: int) -> None:
        self._layer = layer
        weights = model.weights
        prefix = f"blk.{layer}.ssm_"
        shape = read_recurrent_shape(model, adjacent=True, mamba=True)
        groups, heads, self.state = shard_heads(model, shape)
        keys = groups.times(shape.key_size)
        values = heads.times(shape.value_size)

        # The file's order is x, B, C, and the kernel needs C, B, x.
        b_rows = keys.shifted_ranges(values.total)
        c_rows = keys.shifted_ranges(values.total + keys.total)
        channels = Selection(shape.channels, c_rows + b_rows + values.ranges)
        self._in_proj = model.projection(layer, model.n_embd, ssm_in=[values, channels, heads])

        conv = weights.vector(f"{prefix}conv1d.weight", channels, shape.taps, transform=np.transpose)
        log_decay = weights.vector(f"{prefix}a", heads, 1)
        dt_bias = weights.vector(f"{prefix}dt.bias", heads)
        if f"{prefix}conv1d.bias" in weights:
            conv_bias = weights.vector(f"{prefix}conv1d.bias", channels)
        else:
            conv_bias = weights.constant(np.zeros(channels.n_selected))
        skip = weights.vector(f"{prefix}d", heads, 1)
        self._scan_weights = DeltaWeights(conv, log_decay, dt_bias, conv_bias, skip)
        model.scan_weights[layer] = self._scan_weights

        self._group_size = shape.values // shape.key_heads
        norm_weight = weights.vector(f"{prefix}norm.weight", groups, self._group_size)
        self._norm = Norm(norm_weight, model.epsilon, per_slice=True)
        self.out_proj = model.projection(layer, values, ssm_out=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        """Map [tokens, n_embd] to [tokens, heads * head size]. The layer around this applies `out_proj`."""
        z, channels, dt = step.matmul(x, self._in_proj)
        # The time step sets both the strength of a write and the decay, which a delta-net learns separately.
        output = step.delta_rule(self._layer, self._scan_weights, channels, dt, dt)
        step.gate(RowSlices.of(output), Gating.SILU, RowSlices.of(z))
        return step.norm(output, self._norm, head_dim=self._group_size, out=output)
