"""RoPE's frequencies from a file's metadata, with the ways of stretching them to a longer context."""

import math

import numpy as np

from graphs.rope import Rope
from syclama.layers.attention import head_size
from syclama.layers.decoder import Decoder

_SCALINGS = ("none", "linear", "yarn")
_STILL = 1e-20  # a file stops a pair from turning by dividing its frequency by 1e30


def yarn_gain(model: Decoder, strength: float = 0.1) -> float:
    """What YaRN multiplies queries and keys by, if the model uses it."""
    is_yarn = model.weights.file.get(f"{model.architecture}.rope.scaling.type", str, "") == "yarn"
    return 1 + is_yarn * strength * math.log(max(model.real("rope.scaling.factor", 0.0), 1))


def read_rope(
    model: Decoder,
    interleaved: bool = False,
    windowed: bool = False,
    round_ramp: bool = True,
    gain: float | None = None,
) -> Rope:
    """Gemma's `windowed` layers have a RoPE of their own, which is never stretched. `gain` replaces `yarn_gain`."""
    weights, size = model.weights, head_size(model)
    dims, base = model.size("rope.dimension_count", size), model.real("rope.freq_base", 1e4)
    if windowed:
        size = model.size("attention.key_length_swa", size)
        dims, base = model.size("rope.dimension_count_swa", min(dims, size)), model.real("rope.freq_base_swa", 1e4)
    if dims % 2 or dims > min(size, 1 << 16) or not base:
        raise weights.fault(f"RoPE cannot turn {dims} of a head's {size} values with the base {base}")
    frequencies = 1 / np.float32(base) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)
    if windowed:
        return Rope(weights.constant(frequencies), dims, interleaved)

    scaling = weights.file.get(f"{model.architecture}.rope.scaling.type", str, "linear")
    if scaling not in _SCALINGS:
        raise weights.fault(f"the RoPE scaling {scaling!r} is not supported; supported are {', '.join(_SCALINGS)}")
    factor = model.real("rope.scaling.factor", model.real("rope.scale_linear", 0.0)) or 1.0
    magnitude = model.real("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        stretched = _yarn_ramp(model, dims, base, round_ramp)
        frequencies = frequencies / factor * stretched + frequencies * (1 - stretched)
        magnitude *= model.real("rope.scaling.yarn_attn_factor", 0.0) or gain or yarn_gain(model)
    if "rope_freqs.weight" in weights:
        frequencies /= weights.values("rope_freqs.weight", dims // 2)
    original, long = model.size("rope.scaling.original_context_length", model.n_ctx_train), None
    if "rope_factors_long.weight" in weights:
        long = weights.constant(frequencies / weights.values("rope_factors_long.weight", dims // 2))
        frequencies /= weights.values("rope_factors_short.weight", dims // 2)
        model.long_rope_after = original
    if growth := model.real("attention.temperature_scale", 0.0):
        original = model.size("attention.temperature_length", original)
    turning = weights.constant(np.where(frequencies < _STILL, 0, frequencies))
    return Rope(turning, dims, interleaved, magnitude, growth, original, long)


def _yarn_ramp(model: Decoder, dims: int, base: float, rounded: bool) -> np.ndarray:
    """How much each pair is stretched: not at all if it turns often within the original context, fully if seldom."""
    original = model.size("rope.scaling.original_context_length", model.n_ctx_train)
    turns = model.real("rope.scaling.yarn_beta_fast", 0.0) or 32, model.real("rope.scaling.yarn_beta_slow", 0.0) or 1
    if base == 1:
        raise model.weights.fault("YaRN cannot stretch a RoPE whose base is 1")
    low, high = (dims / 2 * math.log(original / (2 * math.pi * count), base) for count in turns)
    if model.weights.file.get(f"{model.architecture}.rope.scaling.yarn_truncate", bool, rounded):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    return np.clip((np.arange(dims // 2, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)
