"""Mixers with a state of fixed size: the gated delta-net, and Mamba-2."""

from dataclasses import replace

import numpy as np

from graphs.norm import Gating, Norm, RowSlices
from graphs.recurrent import DeltaShape, DeltaWeights
from graphs.recurrent.delta import HEAD_STEP, MAX_KEY_SIZE
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.step import Step
from syclama.weights import Parts
from syclama.weights.shard import Cut, Selection, scaled


class DeltaNet:
    def __init__(self, model: Decoder, index: int, adjacent: bool = False) -> None:
        shape, weights, prefix = _read_shape(model, adjacent=adjacent), model.weights, f"blk.{index}."
        key_heads, heads, self.state = _divided(model, shape)
        keys, values = key_heads.times(shape.key_size), heads.times(shape.value_size)
        channels = Selection(shape.channels, keys.cut + _moved(keys, keys.total) + _moved(values, 2 * keys.total))
        rows: dict[str, Parts] = {"attn_qkv": channels, "attn_gate": values}
        ratio = shape.value_heads // shape.key_heads
        # Qwen3-Next's fused tensors hold all of one key head's parts, and then the next one's.
        if f"{prefix}ssm_in.weight" in weights:
            rows = {"ssm_in": _regrouped(key_heads, *[shape.key_size] * 2, *[ratio * shape.value_size] * 2)}
        if f"{prefix}ssm_ba.weight" in weights:
            rows["ssm_ba"] = _regrouped(key_heads, ratio, ratio)
        else:
            rows |= {"ssm_beta": heads, "ssm_alpha": heads}
        self._index, self._in = index, model.projection(index, model.n_embd, **rows)
        self._weights = DeltaWeights(
            weights.vector(f"{prefix}ssm_conv1d.weight", channels, shape.taps, change=np.transpose),
            weights.vector(f"{prefix}ssm_a", heads),
            # Ollama's files leave the ending out.
            weights.vector(f"{prefix}ssm_dt" + ".bias" * (f"{prefix}ssm_dt" not in weights), heads),
        )
        self._norm = model.norm(index, "ssm_norm", shape.value_size)
        self.out = model.projection(index, values, ssm_out=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        shape, parts = self.state, step.matmul(x, self._in)
        if parts[0].width > shape.channels:
            parts[:1] = parts[0].split_columns(shape.channels, shape.values)
        qkv, gates, *rates = parts
        betas, alphas = rates if rates[1:] else rates[0].split_columns(shape.value_heads, shape.value_heads)
        found, size = step.delta_rule(self._index, self._weights, qkv, betas, alphas), shape.value_size
        return step.norm_gate_add(
            RowSlices.of(found, size), self._norm, gate=(Gating.SILU, RowSlices.of(gates, size)), out=found
        )


class Mamba:
    def __init__(self, model: Decoder, index: int) -> None:
        shape, weights, prefix = _read_shape(model, adjacent=True, mamba=True), model.weights, f"blk.{index}.ssm_"
        groups, heads, self.state = _divided(model, shape)
        keys, values = groups.times(shape.key_size), heads.times(shape.value_size)
        # The file has x, B and C, and the scan takes them as queries, keys and values.
        order = _moved(keys, values.total + keys.total) + _moved(keys, values.total) + values.cut
        channels, has_biases = Selection(shape.channels, order), f"{prefix}conv1d.bias" in weights
        self._index, self._in = index, model.projection(index, model.n_embd, ssm_in=[values, channels, heads])
        self._weights = DeltaWeights(
            weights.vector(f"{prefix}conv1d.weight", channels, shape.taps, change=np.transpose),
            weights.vector(f"{prefix}a", heads, 1),
            weights.vector(f"{prefix}dt.bias", heads),
            weights.vector(f"{prefix}conv1d.bias", channels)
            if has_biases
            else weights.constant(np.zeros(channels.n_chosen)),
            weights.vector(f"{prefix}d", heads, 1),
        )
        self._group_size = shape.values // shape.key_heads
        self._norm = Norm(
            weights.vector(f"{prefix}norm.weight", groups, self._group_size), model.epsilon, per_slice=True
        )
        self.out = model.projection(index, values, ssm_out=model.n_embd)

    def __call__(self, step: Step, x: LazyRows) -> Rows:
        gates, channels, steps = step.matmul(x, self._in)
        found = step.delta_rule(self._index, self._weights, channels, steps, steps)
        step.norm_gate_add(found, gate=(Gating.SILU, RowSlices.of(gates)), out=found)
        return step.norm_gate_add(RowSlices.of(found, self._group_size), self._norm, out=found)


def _moved(selection: Selection, offset: int) -> Cut:
    return tuple(scaled(stretch, 1, offset) for stretch in selection.cut)


def _regrouped(key_heads: Selection, *sizes: int) -> Selection:
    """The first part of every key head, then the second, and so on."""
    parts = (key_heads.part(sum(sizes), sum(sizes[:number]), size) for number, size in enumerate(sizes))
    return Selection(key_heads.total * sum(sizes), sum(parts, ()))


def _divided(model: Decoder, shape: DeltaShape) -> tuple[Selection, Selection, DeltaShape]:
    """This device's key heads, the value heads that go with them, and their shape."""
    key_heads = model.weights.divisible_heads(
        shape.key_heads, "groups of Mamba" if shape.mamba else "key heads of the delta-net"
    )
    heads = key_heads.times(shape.value_heads // shape.key_heads)
    if not shape.adjacent and key_heads.n_chosen < key_heads.total:
        heads = heads._replace(
            cut=sum((_moved(key_heads, first) for first in range(0, heads.total, key_heads.total)), ())
        )
    return key_heads, heads, replace(shape, key_heads=key_heads.n_chosen, value_heads=heads.n_chosen)


def _read_shape(model: Decoder, adjacent: bool, mamba: bool = False) -> DeltaShape:
    # The keys are named for Mamba, which had them first.
    key_heads, value_heads, key_size, values, taps = (
        model.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
    )
    if value_heads % key_heads or values % (value_heads * HEAD_STEP) or key_size % HEAD_STEP or key_size > MAX_KEY_SIZE:
        raise model.weights.fault(
            f"its {'Mamba' if mamba else 'delta-net'} has {key_heads} key heads of {key_size} and {values} values in "
            f"{value_heads} heads; head sizes must be multiples of {HEAD_STEP}, keys up to {MAX_KEY_SIZE}, and value "
            "heads divide among key heads"
        )
    return DeltaShape(key_heads, value_heads, key_size, values // value_heads, taps, adjacent, mamba)
