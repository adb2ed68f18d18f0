"""From `generation_config.json` to the `general.sampling.*` keys, which hold a model's sampling defaults."""

from pathlib import Path
from typing import Any

from gguf_io.conversion.json_config import JsonConfig

# These are the settings that llama.cpp's converter copies. All but one keep their names.
_INTEGERS = ("top_k", "penalty_last_n", "mirostat")
_NUMBERS = (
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
    settings = JsonConfig.load(folder / "generation_config.json", optional=True)
    given = {name for name, value in settings.values.items() if value is not None}
    values: dict[str, Any] = {name: settings.int32(name) for name in _INTEGERS if name in given}
    values |= {name: settings.float32(name) for name in _NUMBERS if name in given}
    if sequence := settings.get("sequence", str, ""):
        values["sequence"] = sequence.encode(errors="replace").decode()
    return {f"general.sampling.{_RENAMED.get(name, name)}": value for name, value in values.items()}
