"""A checkpoint's RoPE settings, as GGUF says them."""

import math
from typing import Any, NamedTuple

import numpy as np

from gguf_io.conversion.json_config import JsonConfig

_KINDS = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


class RopeSettings(NamedTuple):
    keys: dict[str, Any]
    divisors: np.ndarray | None  # of each pair's frequency
    tensors: tuple[tuple[str, np.ndarray], ...] = ()  # other divisors, by name

    @classmethod
    def read(
        cls, config: JsonConfig, head_dim: int, layer_type: str = "full_attention", per_log: float = 0
    ) -> "RopeSettings":
        """An architecture that can state YaRN's `mscale_all_dim` does so in units of `per_log`."""
        # `transformers` 5 moved rope_theta and rope_scaling into rope_parameters, which may differ by layer type.
        newer = config.section("rope_parameters")
        sections = config, config.section("rope_scaling"), newer, newer.section(layer_type)
        given = {key: value for section in sections for key, value in section.values.items() if value is not None}
        rope = JsonConfig(config.path, given)
        kind = rope.get("rope_type", str, rope.get("type", str, "default"))
        kind = "longrope" if "long_factor" in given else kind  # Phi 3 has had three names for it
        if kind not in _KINDS or ("mscale" in given and not per_log):
            raise config.fault(f"the RoPE scaling {kind} does not convert; {', '.join(_KINDS[1:])} without mscale do")
        base, share = rope.positive_number("rope_theta", 1e4), rope.positive_number("partial_rotary_factor", 1.0)
        dims = head_dim if kind == "proportional" else int(head_dim * share)
        if dims % 2 or not 0 < dims <= min(head_dim, 1 << 16):
            raise config.fault(f"RoPE cannot turn {dims} of a head's {head_dim} values: it turns pairs")
        keys: dict[str, Any] = {"rope.dimension_count": dims, "rope.freq_base": base}
        factor, divisors = rope.positive_number("factor", 1.0), None
        if kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
        if kind == "yarn":
            keys |= {
                f"rope.scaling.{key}": value for key, value in (_yarn(rope) | _mscale(rope, factor, per_log)).items()
            }
            if growth := rope.values.get("llama_4_scaling_beta"):
                keys["attention.temperature_scale"] = rope.positive_number("llama_4_scaling_beta", growth)
        elif kind == "longrope":
            return _long_rope(rope, keys, dims)
        elif kind == "llama3":
            divisors = _llama3_divisors(rope, dims, base, factor)
        elif kind == "proportional":
            divisors = np.where(np.arange(dims // 2) < int(share * head_dim // 2), factor, 1e30)
        return cls(keys, divisors)


def _original_length(rope: JsonConfig) -> int:
    return rope.size("original_max_position_embeddings", rope.size("max_position_embeddings", 2048))


def _yarn(rope: JsonConfig) -> dict[str, Any]:
    keys = {key: rope.positive_number(name, 0) for name, key in _YARN_KEYS.items() if name in rope.values}
    return {
        "original_context_length": _original_length(rope),
        "yarn_truncate": rope.get("truncate", bool, True),
        **keys,
    }


def _mscale(rope: JsonConfig, factor: float, per_log: float) -> dict[str, Any]:
    own, whole = (rope.values.get(key) and rope.positive_number(key, 0) for key in ("mscale", "mscale_all_dim"))
    if not whole or not per_log:
        return {}
    gains = [1 + 0.1 * each * math.log(max(factor, 1)) for each in ((own, whole) if own else (1, 0))]
    return {
        "yarn_log_multiplier": whole * per_log,
        "yarn_attn_factor": rope.positive_number("attention_factor", gains[0] / gains[1]),
    }


def _long_rope(rope: JsonConfig, keys: dict[str, Any], dims: int) -> RopeSettings:
    tensors, original = [], _original_length(rope)
    for side in ("long", "short"):
        divisors = rope.get(f"{side}_factor", list, [])
        if len(divisors) != dims // 2 or not all(type(each) in (int, float) and each > 0 for each in divisors):
            raise rope.fault(f"{side}_factor should hold {dims // 2} positive numbers")
        tensors.append((f"rope_factors_{side}.weight", np.array(divisors, np.float32)))
    factor = max(rope.positive_number("factor", rope.size("max_position_embeddings", original) / original), 1)
    gain = rope.positive_number("attention_factor", math.sqrt(1 + math.log(factor, max(original, 2))))
    scaling = {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain}
    return RopeSettings(keys | scaling, None, tuple(tensors))


def _llama3_divisors(rope: JsonConfig, dims: int, base: float, factor: float) -> np.ndarray:
    """Pairs that turn often within the original context keep their frequency, and slow ones are slowed by `factor`."""
    few, many = rope.positive_number("low_freq_factor", 1.0), rope.positive_number("high_freq_factor", 4.0)
    turns = _original_length(rope) / (2 * math.pi) * base ** -(np.arange(0, dims, 2) / dims)
    kept = np.clip((turns - few) / max(many - few, 1e-9), 0, 1)
    return 1 / (kept + (1 - kept) / factor)
