"""Translates `generation_config.json` into the `general.sampling.*` keys, which hold a model's sampling defaults."""

from pathlib import Path
from typing import Any

from gguf_io.conversion.json_config import JsonConfig, valid_unicode

# These are the settings that llama.cpp's converter copies. All but one keep their names.
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")
_FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "xtc_probability",
    "xtc_threshold",
    "penalty_repeat",
    "mirostat_tau",
    "mirostat_eta",
)
_RENAMED = {"temperature": "temp"}


def sampling_metadata(folder: Path) -> dict[str, Any]:
    config = JsonConfig.load(folder / "generation_config.json", optional=True)
    present = {name for name, value in config.values.items() if value is not None}
    values: dict[str, Any] = {name: config.int32(name) for name in _INTEGERS if name in present}
    values |= {name: config.float32(name) for name in _FLOATS if name in present}
    if sampler_order := config.get("sequence", str, ""):
        values["sequence"] = valid_unicode(sampler_order)
    return {f"general.sampling.{_RENAMED.get(name, name)}": value for name, value in values.items()}
