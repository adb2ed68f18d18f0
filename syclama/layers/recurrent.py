"""What the gated delta-net and Mamba-2 have in common: their shape, and how it is sharded.

Both replace attention with a state of fixed size, and one kernel runs both. Each key head serves several value heads.
In Mamba's terms, a key head is a group, and the queries, keys and values are C, B and x.
"""

from dataclasses import replace
from typing import NamedTuple

from graphs.recurrent import DeltaShape
from graphs.recurrent.delta import HEAD_STEP, MAX_KEY_SIZE
from syclama.layers.decoder import Decoder
from syclama.weights import Selection


class RecurrentShard(NamedTuple):
    """The heads of a recurrent layer that this rank holds, and the shape of its state for them."""

    key_heads: Selection
    value_heads: Selection
    shape: DeltaShape


def read_recurrent_shape(model: Decoder, adjacent: bool, mamba: bool = False) -> DeltaShape:
    """Read the shape of a whole layer. `adjacent` says that the value heads of one key head lie side by side."""
    # GGUF's keys are named for Mamba, which had them first.
    key_heads = model.hparams.size("ssm.group_count")
    value_heads = model.hparams.size("ssm.time_step_rank")
    key_size = model.hparams.size("ssm.state_size")
    n_values = model.hparams.size("ssm.inner_size")
    conv_size = model.hparams.size("ssm.conv_kernel")

    heads_fit = value_heads % key_heads == 0 and n_values % (value_heads * HEAD_STEP) == 0
    keys_fit = key_size % HEAD_STEP == 0 and key_size <= MAX_KEY_SIZE
    if not heads_fit or not keys_fit:
        raise model.weights.error(
            f"its {'Mamba' if mamba else 'delta-net'} has {key_heads} key heads of {key_size} and {n_values} values in "
            f"{value_heads} heads; head sizes must be multiples of {HEAD_STEP}, keys at most {MAX_KEY_SIZE} long, and "
            "the value heads must divide among the key heads"
        )
    return DeltaShape(key_heads, value_heads, key_size, n_values // value_heads, conv_size, adjacent, mamba)


def shard_heads(model: Decoder, shape: DeltaShape) -> RecurrentShard:
    """Choose this rank's key heads, and the value heads that they serve."""
    description = "groups of Mamba" if shape.mamba else "key heads of the delta-net"
    key_heads = model.weights.shard.select_heads(shape.key_heads, description)
    values_per_key = shape.value_heads // shape.key_heads
    if shape.adjacent or key_heads.is_all:
        value_heads = key_heads.times(values_per_key)
    else:
        # Value head v belongs to key head v % n_key_heads, so the key heads' selection repeats.
        value_heads = Selection.concatenate([key_heads] * values_per_key)
    local_shape = replace(shape, key_heads=key_heads.n_selected, value_heads=value_heads.n_selected)
    return RecurrentShard(key_heads, value_heads, local_shape)
