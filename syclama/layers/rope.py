"""Computes RoPE's frequencies from a file's metadata, with linear, Llama 3, YaRN or LongRoPE scaling."""

import math
from dataclasses import replace

import numpy as np

from graphs.rope import Rope
from syclama.layers.attention import read_head_dim
from syclama.layers.decoder import Decoder

_SCALING_TYPES = ("none", "linear", "yarn")
_DEFAULT_BASE = 1e4
_MAX_DIMS = 1 << 16
# A file turns off the rotation of a pair by dividing its frequency by 1e30. Anything below this counts as 0.
_MIN_FREQUENCY = 1e-20


def read_rope(
    model: Decoder, interleaved: bool = False, truncate_yarn: bool = True, mscale: float | None = None
) -> Rope:
    """Return the model's RoPE.

    Args:
        interleaved: Pairs are neighbouring values, as in GGUF's Llama. Otherwise they are dims / 2 apart (NeoX).
        truncate_yarn: YaRN's correction range is rounded to whole pairs. The file may override this.
        mscale: The factor that YaRN puts on queries and keys, if it is not the usual `yarn_mscale(model)`.
    """
    weights = model.weights
    hparams = model.hparams
    head_dim = read_head_dim(model)
    dims = hparams.size("rope.dimension_count", head_dim)
    base = hparams.number("rope.freq_base", _DEFAULT_BASE)
    frequencies = _base_frequencies(model, head_dim, dims, base)

    scaling = hparams.text("rope.scaling.type", "linear")
    if scaling not in _SCALING_TYPES:
        raise weights.error(f"the RoPE scaling {scaling!r} is not supported; supported are {', '.join(_SCALING_TYPES)}")
    factor = hparams.number("rope.scaling.factor", hparams.number("rope.scale_linear", 0.0)) or 1.0
    magnitude = hparams.number("rope.scaling.attn_factor", 1.0)
    original_length = hparams.size("rope.scaling.original_context_length", model.n_ctx_train)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        ramp = _yarn_ramp(model, dims, base, original_length, truncate_yarn)
        frequencies = frequencies / factor * ramp + frequencies * (1 - ramp)
        magnitude *= hparams.number("rope.scaling.yarn_attn_factor", 0.0) or mscale or yarn_mscale(model)

    # Llama 3 stores its scaling as a divisor for each frequency.
    if "rope_freqs.weight" in weights:
        frequencies /= weights.read_now("rope_freqs.weight", dims // 2)

    # LongRoPE (Phi 3) has one set of divisors for contexts up to the original length, and one for longer ones.
    long_frequencies = None
    if "rope_factors_long.weight" in weights:
        long_frequencies = weights.constant(frequencies / weights.read_now("rope_factors_long.weight", dims // 2))
        frequencies /= weights.read_now("rope_factors_short.weight", dims // 2)
        model.long_rope_after = original_length

    # Mistral 3 scales its queries up with their position, which Llama 4 calls attention temperature tuning.
    query_growth = hparams.number("attention.temperature_scale", 0.0)
    if query_growth:
        original_length = hparams.size("attention.temperature_length", original_length)

    on_device = weights.constant(np.where(frequencies < _MIN_FREQUENCY, 0, frequencies))
    return Rope(on_device, dims, interleaved, magnitude, query_growth, original_length, long_frequencies)


def read_mrope(model: Decoder, default_sections: tuple[int, int, int]) -> Rope:
    """Return the model's interleaved multimodal RoPE (M-RoPE), as Qwen3-VL and its successors have it.

    The sections are the numbers of pairs for time, rows and columns. Time takes all pairs that the others leave.
    """
    key = f"{model.architecture}.rope.dimension_sections"
    sections = model.weights.file.get(key, list, list(default_sections))
    if len(sections) not in (3, 4) or not all(isinstance(size, int) and 0 <= size < _MAX_DIMS for size in sections):
        raise model.weights.error(f"{key} should hold three or four whole numbers")
    return replace(read_rope(model), sections=(sections[1], sections[2]))


def read_sliding_window_rope(model: Decoder) -> Rope:
    """Return the RoPE of Gemma's sliding-window layers, which has its own base and is never scaled."""
    hparams = model.hparams
    full_head_dim = read_head_dim(model)
    full_dims = hparams.size("rope.dimension_count", full_head_dim)
    head_dim = hparams.size("attention.key_length_swa", full_head_dim)
    dims = hparams.size("rope.dimension_count_swa", min(full_dims, head_dim))
    base = hparams.number("rope.freq_base_swa", _DEFAULT_BASE)
    frequencies = _base_frequencies(model, head_dim, dims, base)
    return Rope(model.weights.constant(frequencies), dims, interleaved=False)


def yarn_mscale(model: Decoder, strength: float = 0.1) -> float:
    """Return the factor that YaRN puts on queries and keys, or 1 if the model does not use YaRN."""
    factor = model.hparams.number("rope.scaling.factor", 0.0)
    if model.hparams.text("rope.scaling.type", "") != "yarn":
        return 1.0
    return 1 + strength * math.log(max(factor, 1))


def _base_frequencies(model: Decoder, head_dim: int, dims: int, base: float) -> np.ndarray:
    """Return the dims / 2 unscaled frequencies, in radians per position."""
    if dims % 2 or dims > min(head_dim, _MAX_DIMS) or not base:
        raise model.weights.error(
            f"RoPE cannot rotate {dims} of a head's {head_dim} values with the base {base}; "
            "it needs an even number of them and a positive base"
        )
    return 1 / np.float32(base) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)


def _yarn_ramp(model: Decoder, dims: int, base: float, original_length: int, truncate: bool) -> np.ndarray:
    """Return how far YaRN interpolates each pair, from 0 for those that rotate fast to 1 for the slow ones."""
    beta_fast = model.hparams.number("rope.scaling.yarn_beta_fast", 0.0) or 32
    beta_slow = model.hparams.number("rope.scaling.yarn_beta_slow", 0.0) or 1
    if base == 1:
        raise model.weights.error("YaRN cannot scale a RoPE whose base is 1")

    def pair_with(n_rotations: float) -> float:
        """Return the index of the pair that rotates this often within the original context."""
        return dims / 2 * math.log(original_length / (2 * math.pi * n_rotations), base)

    low = pair_with(beta_fast)
    high = pair_with(beta_slow)
    if model.hparams.flag("rope.scaling.yarn_truncate", truncate):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dims - 1)
    return np.clip((np.arange(dims // 2, dtype=np.float32) - low) / (high - low or 1e-3), 0, 1)
