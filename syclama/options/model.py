"""The options that change a model as it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from syclama.options import checks
from syclama.options.base import Options, option
from syclama.options.checks import LARGEST_FACTOR, FilePath, OneOf, Range


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """How the model's file is read: with other RoPE settings or metadata, with LoRA adapters, and mapped or not."""

    rope_scaling: str | None = option(
        None,
        label="a RoPE scaling",
        check=OneOf(("none", "linear", "yarn")),
        flags="--rope-scaling",
        help="none, linear or yarn (default: the model's, or linear)",
    )
    rope_scale: float | None = option(
        None,
        label="the RoPE scale",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--rope-scale",
        help="stretch the context by this factor",
    )
    rope_freq_scale: float | None = option(
        None,
        label="the RoPE frequency scale",
        check=Range(float, 0, LARGEST_FACTOR),
        flags="--rope-freq-scale",
        help="stretch the context by the inverse of this factor",
    )
    rope_freq_base: float | None = option(
        None,
        label="the RoPE base",
        check=Range(float, 0, 1e30),
        flags="--rope-freq-base",
        help="RoPE's base (default: the model's)",
    )
    yarn_orig_ctx: int | None = option(
        None,
        label="YaRN's original context",
        check=Range(int, 0, 1 << 30),
        flags="--yarn-orig-ctx",
        help="the length that YaRN stretches (default: the model's)",
    )
    override_kv: Mapping[str, Any] | None = option(
        None,
        label="override_kv",
        check=checks.metadata_overrides,
        flags="--override-kv",
        help="replace metadata; TYPE is int, float, bool or str",
    )
    lora: tuple[FilePath, ...] | None = option(
        None,
        label="an adapter",
        check=checks.paths,
        flags="--lora",
        help="apply a LoRA adapter",
    )
    lora_scaled: tuple[tuple[FilePath, float], ...] | None = option(
        None,
        label="lora_scaled",
        check=checks.scaled_paths,
        flags="--lora-scaled",
        help="apply a LoRA adapter with a scale",
    )
    load_mode: str | None = option(
        None,
        label="a load mode",
        check=OneOf(("auto", "mmap", "none")),
        flags="-lm --load-mode",
        help="the CPU's weights stay mapped from the file: mmap, none, or auto for those that do not fit in memory "
        "(default: auto)",
    )
