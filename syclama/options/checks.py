"""The checks of options' values.

Each takes the option's label, for its error message, and a value. It returns the value in a normal form, which it
also accepts again.
"""

import math
import operator
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from sycl_backend import Error

FilePath = str | os.PathLike[str]
LONGEST_CONTEXT = 1 << 30
LARGEST_FACTOR = 1e6  # Logits stay finite under a penalty or a bias of this size.
AUTO_GPU_LAYERS = -1
ALL_GPU_LAYERS = -2
_GPU_LAYERS = {"auto": AUTO_GPU_LAYERS, "all": ALL_GPU_LAYERS}
_ON = ("on", "true", "1", "enabled")
_OFF = ("off", "false", "0", "disabled")
_MOST_BREAKERS = 32
_LONGEST_BREAKER = 40  # llama.cpp too reads only this many characters of one.


@dataclass(frozen=True)
class UpTo:
    """A size that is left to syclama, which takes as much of `most` as memory allows."""

    most: int


@dataclass(frozen=True)
class Range:
    """Accepts a finite number of one `kind`, from `lowest` to `highest` inclusive."""

    kind: type[int] | type[float]
    lowest: float
    highest: float = math.inf

    def __str__(self) -> str:
        if self.highest == math.inf:
            return f"{self.lowest} or more"
        return f"{self.lowest} to {self.highest}"

    def __contains__(self, number: float) -> bool:
        return self.lowest <= number <= self.highest and number != math.inf

    def __call__(self, label: str, value: Any) -> float:
        if self.kind is int:
            if not hasattr(value, "__index__"):
                raise Error(f"{label} must be a whole number, not {value!r}")
            value = operator.index(value)
        elif not isinstance(value, Real):
            raise Error(f"{label} must be a number, not {value!r}")
        if value not in self:
            raise Error(f"{label} must be {self}, not {value}")
        return value


@dataclass(frozen=True)
class OneOf:
    """Accepts one of `names`, in any letter case."""

    names: Collection[str]

    def __call__(self, label: str, value: Any) -> str:
        name = str(value).strip().lower()
        if name not in self.names:
            raise Error(f"{value!r} is not {label}; use one of {', '.join(self.names)}")
        return name


def anything(label: str, value: Any) -> Any:
    return value


def switch(label: str, value: Any) -> bool:
    return bool(value)


def on_or_off(label: str, value: Any) -> bool:
    """Accept a boolean, or one of llama.cpp's words for one."""
    word = str(value).strip().lower()
    if word not in _ON + _OFF:
        raise Error(f"{label} must be on or off, not {value!r}")
    return word in _ON


def gpu_layers(label: str, value: Any) -> int:
    """Accept a number of layers, or "auto" or "all", which are -1 and -2 as in llama.cpp."""
    if isinstance(value, str):
        return _GPU_LAYERS[OneOf(_GPU_LAYERS)(label, value)]
    return int(Range(int, ALL_GPU_LAYERS)(label, value))


def margins(label: str, value: Any) -> tuple[int, ...]:
    """Accept a number of MiB, or a list with one for each card."""
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(int(Range(int, 0, 1 << 30)(label, each)) for each in listed)


def text(label: str, value: Any) -> str:
    if not isinstance(value, str):
        raise Error(f"{label} must be a string, not {type(value).__name__}")
    return value


def texts(label: str, value: Any) -> tuple[str, ...]:
    """Accept a string or several, and leave out the empty ones."""
    listed = [value] if isinstance(value, str) else value
    is_collection = isinstance(listed, list | tuple | set | frozenset)
    if not is_collection or not all(isinstance(each, str) for each in listed):
        raise Error(f"{label} must be a string or a list of strings")
    return tuple(each for each in listed if each)


def sequence_breakers(label: str, value: Any) -> tuple[str, ...]:
    """Limit the number of the DRY sampler's breakers, since each takes a pass over the vocabulary."""
    listed = texts(label, value)
    if len(listed) > _MOST_BREAKERS:
        raise Error(f"there may be at most {_MOST_BREAKERS} {label}")
    return tuple(each[:_LONGEST_BREAKER] for each in listed)


def path(label: str, value: Any) -> FilePath:
    if not isinstance(value, str | os.PathLike):
        raise Error(f"{label} must be a path, not {type(value).__name__}")
    return value


def paths(label: str, value: Any) -> tuple[FilePath, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(path(label, each) for each in listed)


def scaled_paths(label: str, value: Any) -> tuple[tuple[FilePath, float], ...]:
    """Accept a mapping from files to scales, or a list of such pairs."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    is_list = isinstance(pairs, list | tuple)
    if not is_list or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Error(f"{label} should map files to their scales")
    check_scale = Range(float, -LARGEST_FACTOR, LARGEST_FACTOR)
    return tuple((path(label, file), check_scale(f"the scale of {file}", scale)) for file, scale in pairs)


def metadata_overrides(label: str, value: Any) -> dict[str, Any]:
    complaint = f"{label} should map keys to numbers, booleans or strings"
    if not isinstance(value, Mapping):
        raise Error(complaint)
    for key, each in value.items():
        if type(key) is not str or type(each) not in (int, float, bool, str):
            raise Error(complaint)
    return dict(value)


def json_object(label: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise Error(f"{label} must be a dict, not {type(value).__name__}")
    return value


def json_schema(label: str, value: Any) -> Mapping[str, Any]:
    """Accept a JSON schema, or a pydantic class to take one from."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
        # pydantic's schemas allow fields that the class would drop, and a model can invent those without end.
        for schema in (value, *value.get("$defs", {}).values()):
            if "properties" in schema:
                schema.setdefault("additionalProperties", False)
    if not isinstance(value, Mapping):
        raise Error(f"schema must be a JSON schema as a dict, or a pydantic class, not {value!r}")
    return value


def context_size(label: str, value: Any) -> int | UpTo:
    """Accept a number of tokens, or "max" for as many as fit."""
    if isinstance(value, UpTo):
        return value
    if isinstance(value, str) and value.strip().lower() == "max":
        return UpTo(LONGEST_CONTEXT)
    return int(Range(int, 1, LONGEST_CONTEXT)(label, value))


def host_memory_size(label: str, value: Any) -> int | UpTo:
    """Accept a number of MiB, or -1 for no limit."""
    if isinstance(value, UpTo):
        return value
    return int(Range(int, -1)(label, value))


def shares(label: str, value: Any) -> tuple[float, ...]:
    """Accept proportions, as numbers or as a text with commas or slashes between them."""
    listed = re.split("[,/]+", value) if isinstance(value, str) else value
    complaint = f"{label} must be numbers of 0 or more, one for each device, such as 3,1"
    try:
        numbers = tuple(float(each) for each in listed)
    except (TypeError, ValueError, OverflowError):
        raise Error(complaint) from None
    if not all(number in Range(float, 0) for number in numbers):
        raise Error(complaint)
    return numbers


def logit_biases(label: str, value: Any) -> dict[int, float]:
    """Accept a mapping from tokens to biases. A bias of minus infinity bans its token."""
    value = value or {}
    if not isinstance(value, Mapping):
        raise Error(f"{label} is {type(value).__name__}, and should map tokens to numbers")
    check_token = Range(int, 0, 1 << 30)
    check_bias = Range(float, -LARGEST_FACTOR, LARGEST_FACTOR)
    biases = {}
    for key, bias in value.items():
        token = int(check_token("a biased token", key))
        biases[token] = bias if bias == -math.inf else check_bias(f"the bias of token {key}", bias)
    return biases
