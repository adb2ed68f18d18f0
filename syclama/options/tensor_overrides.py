"""Reads the values of `-ot`, which are llama.cpp's: PATTERN=BUFFER_TYPE, with commas between several."""

from math import prod
from typing import Any, NamedTuple

import regex

from sycl_backend import Error
from syclama.options.checks import texts

_MAX_CHARACTERS = 1 << 16
_MAX_REPEATS = 10_000
# Only a separator that follows a buffer type ends an override, so a pattern may have `{1,2}`. llama-bench has `;`.
_SEPARATOR = regex.compile(r"(?<==\s*\w+\s*)[,;]")
# Commands are pasted from machines with any backend, so the names of all llama.cpp's GPU backends mean the card.
_CARD = r"(SYCL|CUDA|Vulkan|ROCm|MUSA|MTL|OpenCL)"
_BUFFER_TYPE = regex.compile(
    rf"(?<host>CPU(_REPACK|_Mapped)?|{_CARD}_Host)|{_CARD}(?<card>\d{{0,3}})", regex.IGNORECASE
)


class TensorOverride(NamedTuple):
    """Says where the tensors go in whose names `pattern` is found."""

    pattern: "regex.Pattern[str]"
    card: int | None  # This is the number in the card's name, or None for host memory.

    @classmethod
    def parse(cls, text: str) -> "TensorOverride":
        pattern, equals_sign, buffer_type = text.rpartition("=")
        if not equals_sign:
            raise Error(f"-ot needs PATTERN=BUFFER_TYPE, such as exps=CPU, and got {text!r}")
        found = _BUFFER_TYPE.fullmatch(buffer_type.strip())
        if not found:
            raise Error(f"-ot has no buffer type {buffer_type!r}; use CPU for host memory, or SYCL0 for the card")
        return cls(_compile(pattern.strip()), None if found["host"] else int(found["card"] or 0))


def _compile(pattern: str) -> "regex.Pattern[str]":
    # Compiling unrolls counted repeats, and cannot be interrupted. Those of groups may be nested, and then multiply.
    counts = regex.findall(r"([)}]?)\s*\{\s*(\d{1,12})", pattern)
    of_groups = prod(max(1, int(count)) for after_group, count in counts if after_group)
    of_characters = max((int(count) for after_group, count in counts if not after_group), default=1)
    if of_groups * max(1, of_characters) > _MAX_REPEATS:
        raise Error(f"the -ot pattern '{pattern}' repeats more than {_MAX_REPEATS} times; a tensor's name is short")
    try:
        return regex.compile(pattern, regex.IGNORECASE)
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        reason = error if isinstance(error, regex.error) else "it cannot be compiled"
        raise Error(f"the -ot pattern '{pattern}' is not a regular expression: {reason}") from None


def tensor_overrides(label: str, value: Any) -> tuple[str, ...]:
    """Accept a string of overrides or a list of such, and return one string for each override."""
    listed = texts(label, value)
    if isinstance(value, set | frozenset):
        raise Error(f"{label} must be a string or a list of strings, since their order matters")
    if sum(map(len, listed)) > _MAX_CHARACTERS:
        raise Error(f"{label} may have at most {_MAX_CHARACTERS} characters")
    overrides = tuple(part.strip() for text in listed for part in _SEPARATOR.split(text) if part.strip())
    for override in overrides:
        TensorOverride.parse(override)
    return overrides
