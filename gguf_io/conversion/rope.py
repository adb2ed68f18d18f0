"""Translates a checkpoint's RoPE settings into GGUF keys and tensors."""

import math
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.json_config import JsonConfig

_SCALING_TYPES = ("linear", "llama3", "yarn", "proportional", "longrope")
# This maps the names in config.json to GGUF's.
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}
_MAX_ROTARY_DIM = 1 << 16
# A pair whose frequency is divided by this does not rotate.
_NO_ROTATION = 1e30


class RopeMetadata(NamedTuple):
    """All that a GGUF file says about RoPE."""

    keys: dict[str, Any]
    """The keys lack the architecture's prefix."""
    tensors: dict[str, np.ndarray]
    """Each tensor has the shape [rotary_dim / 2], and holds a divisor for the frequency of each pair of values."""


def read_rope(config: JsonConfig, head_dim: int, yarn_log_unit: float = 0) -> RopeMetadata:
    """Read the RoPE settings of the layers that have full attention.

    GGUF stores YaRN's `mscale_all_dim` times `yarn_log_unit`, which depends on the architecture. A unit of 0 means
    that the architecture cannot store it.
    """
    rope = _merged_settings(config)
    rope_type = rope.get("rope_type", str, rope.get("type", str, "default"))
    if "long_factor" in rope.values:
        rope_type = "longrope"  # Phi 3 has had three names for this type.
    if rope_type not in ("default", *_SCALING_TYPES) or ("mscale" in rope.values and not yarn_log_unit):
        raise config.error(
            f"the RoPE scaling {rope_type} does not convert; {', '.join(_SCALING_TYPES)} without mscale do"
        )

    base = rope.positive_number("rope_theta", 1e4)
    rotary_fraction = rope.positive_number("partial_rotary_factor", 1.0)
    rotary_dim = head_dim if rope_type == "proportional" else int(head_dim * rotary_fraction)
    if rotary_dim % 2 or not 0 < rotary_dim <= min(head_dim, _MAX_ROTARY_DIM):
        raise config.error(f"RoPE cannot rotate {rotary_dim} of a head's {head_dim} values: it rotates whole pairs")
    factor = rope.positive_number("factor", 1.0)

    keys: dict[str, Any] = {"rope.dimension_count": rotary_dim, "rope.freq_base": base}
    tensors = {}
    if rope_type in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope_type
        keys["rope.scaling.factor"] = factor
    if rope_type == "yarn":
        keys |= _yarn_keys(rope, factor, yarn_log_unit)
    elif rope_type == "longrope":
        tensors["rope_factors_long.weight"] = _longrope_divisors(rope, "long_factor", rotary_dim)
        tensors["rope_factors_short.weight"] = _longrope_divisors(rope, "short_factor", rotary_dim)
        keys |= _longrope_keys(rope)
    elif rope_type == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(rope, rotary_dim, base, factor)
    elif rope_type == "proportional":
        # The frequencies are those of a whole head, but only the first pairs rotate.
        is_rotated = np.arange(rotary_dim // 2) < int(rotary_fraction * head_dim // 2)
        tensors["rope_freqs.weight"] = np.where(is_rotated, factor, _NO_ROTATION)
    return RopeMetadata(keys, tensors)


def read_mrope_sections(config: JsonConfig, default: list[int]) -> list[int]:
    """Return how multimodal RoPE divides its pairs among time, height and width. GGUF's fourth section stays empty."""
    sections = _merged_settings(config).get("mrope_section", list, default)
    if len(sections) != 3 or not all(type(size) is int and 0 <= size < _MAX_ROTARY_DIM for size in sections):
        raise config.error("mrope_section should be three whole numbers")
    return [*sections, 0]


def _merged_settings(config: JsonConfig) -> JsonConfig:
    """Gather the settings from all the places where a version of `transformers` has kept them."""
    # Version 5 moved rope_theta and rope_scaling into rope_parameters, which may differ by layer type.
    parameters = config.section("rope_parameters")
    merged = {}
    for section in (config, config.section("rope_scaling"), parameters, parameters.section("full_attention")):
        merged.update({key: value for key, value in section.values.items() if value is not None})
    return JsonConfig(config.path, merged)


def _original_context_length(rope: JsonConfig) -> int:
    return rope.positive_int("original_max_position_embeddings", rope.positive_int("max_position_embeddings", 2048))


def _number_or_zero(rope: JsonConfig, key: str) -> float:
    return rope.positive_number(key, 0) if rope.values.get(key) else 0


def _yarn_keys(rope: JsonConfig, factor: float, yarn_log_unit: float) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "rope.scaling.original_context_length": _original_context_length(rope),
        "rope.scaling.yarn_truncate": rope.get("truncate", bool, True),
    }
    for config_key, gguf_key in _YARN_KEYS.items():
        if config_key in rope.values:
            keys[f"rope.scaling.{gguf_key}"] = rope.positive_number(config_key, 0)

    mscale = _number_or_zero(rope, "mscale")
    mscale_all_dim = _number_or_zero(rope, "mscale_all_dim")
    if mscale_all_dim and yarn_log_unit:
        if mscale:
            attention_factor = _yarn_magnitude(factor, mscale) / _yarn_magnitude(factor, mscale_all_dim)
        else:
            attention_factor = _yarn_magnitude(factor, 1)
        keys["rope.scaling.yarn_log_multiplier"] = mscale_all_dim * yarn_log_unit
        keys["rope.scaling.yarn_attn_factor"] = rope.positive_number("attention_factor", attention_factor)

    if beta := _number_or_zero(rope, "llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = beta
    return keys


def _yarn_magnitude(factor: float, mscale: float) -> float:
    """Return the factor by which YaRN scales queries and keys, for a context that is `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _longrope_divisors(rope: JsonConfig, key: str, rotary_dim: int) -> np.ndarray:
    divisors = rope.get(key, list, [])
    are_positive = all(type(divisor) in (int, float) and divisor > 0 for divisor in divisors)
    if len(divisors) != rotary_dim // 2 or not are_positive:
        raise rope.error(f"{key} should hold {rotary_dim // 2} positive numbers")
    return np.array(divisors, np.float32)


def _longrope_keys(rope: JsonConfig) -> dict[str, Any]:
    original_length = _original_context_length(rope)
    extension = rope.positive_int("max_position_embeddings", original_length) / original_length
    factor = max(rope.positive_number("factor", extension), 1)
    attention_factor = math.sqrt(1 + math.log(factor, max(original_length, 2)))
    return {
        "rope.scaling.original_context_length": original_length,
        "rope.scaling.attn_factor": rope.positive_number("attention_factor", attention_factor),
    }


def _llama3_divisors(rope: JsonConfig, rotary_dim: int, base: float, factor: float) -> np.ndarray:
    """Keep the frequency of pairs that rotate often within the original context, and slow the others by `factor`."""
    low = rope.positive_number("low_freq_factor", 1.0)
    high = rope.positive_number("high_freq_factor", 4.0)
    frequencies = base ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    rotations = _original_context_length(rope) / (2 * math.pi) * frequencies
    unscaled_weight = np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)
    return 1 / (unscaled_weight + (1 - unscaled_weight) / factor)
