"""Checks of the arguments that callers pass to the public API."""

import operator
from typing import Any

import numpy as np

from sycl_backend import Error


def whole_number(name: str, value: Any, lowest: int, highest: int = 1 << 30) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number, not {value!r}") from None
    if not lowest <= number <= highest:
        raise Error(f"{name} must be {lowest} to {highest}, not {number}")
    return number


def whole_numbers(name: str, values: Any, highest: int) -> list[int]:
    """Return `values` as a list of numbers from 0 to `highest`."""
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise Error(f"{name}s must be a sequence of whole numbers, not {type(values).__name__}")
    return [whole_number(f"a {name}", value, 0, highest) for value in values]
