"""The sampling settings that a model's file recommends in its `general.sampling.*` keys."""

import math
from typing import Any

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.notices import note
from syclama.options import SamplingOptions
from syclama.weights.adjusted import AdjustedFile

_PREFIX = "general.sampling."
# These are the keys that llama.cpp reads, each with the option that it sets.
OPTIONS_BY_KEY = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
# llama.cpp also reads these. Any value but 0 turns on a sampler that syclama lacks.
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")
_ORDER = ("penalties", "dry", "top_k", "top_p", "min_p", "temperature")


def sampling_defaults(file: GGUFFile) -> dict[str, Any]:
    """Return the keywords of `SamplingOptions` that the file sets.

    A bad value in the file is passed over with a notice, since the model runs well without it. A bad value from
    `--override-kv` is an error, since the user can correct it.
    """
    defaults = {}
    for short_key, name in OPTIONS_BY_KEY.items():
        key = _PREFIX + short_key
        if key not in file.metadata:
            continue
        try:
            defaults[name] = _option_value(name, file.metadata[key])
        except Error as error:
            if isinstance(file, AdjustedFile) and key in file.overrides:
                raise Error(f"cannot override {key}: {error}") from None
            note(f"the model's {key} is ignored: {error}")
    _note_other_samplers(file)
    return defaults


def _option_value(name: str, stored: Any) -> float:
    """As in llama.cpp, a number may be stored in any type, and a value past a sampler's range turns it off."""
    option = SamplingOptions.declarations()[name]
    try:
        number = float(str(stored))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise Error(f"{option.label} must be a finite number, not {str(stored)[:40]!r}")
    if name in ("temperature", "top_k", "min_p"):
        number = max(number, 0)
    if name == "top_p":
        number = min(number, 1)
    if name in ("top_k", "repeat_last_n"):
        return option.checked(int(number))
    return option.checked(float(f"{number:.7g}"))  # A float32 holds 0.6 as 0.60000002.


def _note_other_samplers(file: GGUFFile) -> None:
    for short_key in _OTHER_SAMPLERS:
        value = file.metadata.get(_PREFIX + short_key, 0)
        if isinstance(value, int | float) and value > 0:
            note(f"the model's {_PREFIX}{short_key} is ignored: syclama has no such sampler")
    sequence = str(file.metadata.get(_PREFIX + "sequence", "")).split(";")
    order = [name for name in sequence if name in _ORDER]
    if order and order != list(_ORDER):
        note(f"the model's {_PREFIX}sequence is ignored: the samplers always run in the order {';'.join(_ORDER)}")
