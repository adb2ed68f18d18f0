"""A gated delta-net: linear attention with a state of fixed size."""

from dataclasses import replace

import numpy as np

from graphs.blend import Gating, Pieces
from graphs.recurrent import DeltaShape, DeltaWeights
from graphs.recurrent.delta import HEAD_STEP, LARGEST_KEY
from graphs.rows import Rows
from graphs.rowwise import Pending
from syclama.layers.decoder import Decoder
from syclama.layers.step import Step
from syclama.weights.share import Selection, scaled


class DeltaNet:
    def __init__(self, model: Decoder, index: int) -> None:
        shape, weights, prefix = _read_shape(model), model.weights, f"blk.{index}."
        key_heads = weights.divisible_heads(shape.key_heads, "key heads of the delta-net")
        heads, channels = _chosen_with(key_heads, shape)
        self._index, self.state = index, replace(shape, key_heads=key_heads.n_chosen, value_heads=heads.n_chosen)
        values = heads.times(shape.value_size)
        rows = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
        self._in = model.projection(index, model.width, **rows)
        self._weights = DeltaWeights(
            weights.vector(f"{prefix}ssm_conv1d.weight", channels, shape.taps, change=np.transpose),
            weights.vector(f"{prefix}ssm_a", heads),
            weights.vector(f"{prefix}ssm_dt.bias", heads),
        )
        self._norm = model.norm(index, "ssm_norm", shape.value_size)
        self.out = model.projection(index, values, ssm_out=model.width)

    def __call__(self, step: Step, x: Pending) -> Rows:
        qkv, gates, betas, alphas = step.matmul(x, self._in)
        found, size = step.delta_rule(self._index, self._weights, qkv, betas, alphas), self.state.value_size
        return step.blend(Pieces.of(found, size), self._norm, gate=(Gating.SILU, Pieces.of(gates, size)), out=found)


def _chosen_with(key_heads: Selection, shape: DeltaShape) -> tuple[Selection, Selection]:
    """The value heads that go with some key heads, and the channels of both."""
    (own,), keys = key_heads.cut, shape.key_heads * shape.key_size
    if len(own) == shape.key_heads:
        return Selection(shape.value_heads, (range(shape.value_heads),)), Selection(
            shape.channels, (range(shape.channels),)
        )
    heads = tuple(scaled(own, 1, first) for first in range(0, shape.value_heads, shape.key_heads))
    channels = [scaled(own, shape.key_size, first) for first in (0, keys)]
    channels += [scaled(stretch, shape.value_size, 2 * keys) for stretch in heads]
    return Selection(shape.value_heads, heads), Selection(shape.channels, tuple(channels))


def _read_shape(model: Decoder) -> DeltaShape:
    # The keys are named for Mamba, which had them first.
    key_heads, value_heads, key_size, values, taps = (
        model.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
    )
    if value_heads % key_heads or values % (value_heads * HEAD_STEP) or key_size % HEAD_STEP or key_size > LARGEST_KEY:
        raise model.weights.fault(
            f"its delta-net has {key_heads} key heads of {key_size} and {values} values in {value_heads} heads; head "
            f"sizes must be multiples of {HEAD_STEP}, keys up to {LARGEST_KEY}, and value heads divide among key heads"
        )
    return DeltaShape(key_heads, value_heads, key_size, values // value_heads, taps)
