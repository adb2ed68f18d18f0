"""Builds the regular expressions for the JSON numbers in a range. They compare digits, and are exact at any size.

A "terminal" is an expression in llguidance's Lark notation: regular expressions between slashes, which `&` intersects
and `~` complements.
"""

import math
from decimal import Decimal
from typing import NamedTuple

from syclama.grammar.lark import either

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_LARGEST_EXPONENT = 308  # A double can hold no larger one.
_SMALLEST_EXPONENT = -999
# A bound with more digits would give a huge terminal, so it is left to the validation of the answer.
_MAX_DIGITS = 60


class Bound(NamedTuple):
    """One end of a range."""

    value: Decimal
    is_exclusive: bool

    def mirrored(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_exclusive)


def digit_range(low: int, high: int, width: int, base: int = 10) -> str:
    """Match the numbers from `low` to `high`, written with exactly `width` digits of either case."""
    if width == 0:
        return ""
    unit = base ** (width - 1)
    first, low_rest = divmod(low, unit)
    last, high_rest = divmod(high, unit)
    if first == last:
        return _digits(first, first) + digit_range(low_rest, high_rest, width - 1, base)
    options = []
    if low_rest > 0:
        options.append(_digits(first, first) + digit_range(low_rest, unit - 1, width - 1, base))
        first += 1
    if high_rest < unit - 1:
        options.append(_digits(last, last) + digit_range(0, high_rest, width - 1, base))
        last -= 1
    if first <= last:
        rest = f"{_digits(0, base - 1)}{{{width - 1}}}" if width > 1 else ""
        options.append(_digits(first, last) + rest)
    return either(options)


def _digits(first: int, last: int) -> str:
    lower_case = "0123456789abcdef"[first : last + 1]
    return f"[{''.join(dict.fromkeys(lower_case + lower_case.upper()))}]"


def _naturals(low: int, high: int | None) -> str:
    """Match the whole numbers from `low` to `high`, with no sign and no leading zero."""
    longest = len(str(low if high is None else high))
    options = []
    for width in range(len(str(low)), longest + 1):
        smallest = max(low, 10 ** (width - 1) if width > 1 else 0)
        largest = 10**width - 1 if high is None else min(high, 10**width - 1)
        options.append(digit_range(smallest, largest, width))
    if high is None:
        options.append(f"[1-9][0-9]{{{longest},}}")
    return either(options)


def _signed(low: int | None, high: int | None, minus: str = "-", plus: str = "") -> list[str]:
    """Return alternatives for the integers from `low` to `high`, with these patterns for their signs."""
    options = []
    if low is None or low < 0:
        nearest = 1 if high is None else max(1, -high)
        options.append(minus + _naturals(nearest, None if low is None else -low))
    if high is None or high >= 0:
        options.append(plus + _naturals(max(low or 0, 0), high))
    return options


def _exponents(low: int, high: int) -> str:
    return "[eE]" + either(_signed(low, high, minus="-0?", plus=r"\+?0?"))


def _is_manageable(bound: Bound) -> bool:
    return len(f"{bound.value:f}") <= _MAX_DIGITS


def integers(lower: Bound | None, upper: Bound | None, is_permissive: bool) -> str | None:
    """Return a terminal for the integers in a range, or None if there are none. Only a permissive one takes `3.0`."""
    low = None
    high = None
    if lower and _is_manageable(lower):
        low = math.floor(lower.value) + 1 if lower.is_exclusive else math.ceil(lower.value)
    if upper and _is_manageable(upper):
        high = math.ceil(upper.value) - 1 if upper.is_exclusive else math.floor(upper.value)
    if low is not None and high is not None and low > high:
        return None
    digits_only = either(_signed(low, high))
    if not is_permissive:
        return f"/{digits_only}/"
    exponent = r"([eE]\+?[0-9]{1,2})?" if low is None and high is None else ""
    return rf"/{digits_only}(\.0{{1,20}})?{exponent}/"


def _fraction_above(digits: str, is_exclusive: bool) -> str:
    """Match what may follow a number's whole part, if its fraction is to reach `digits`."""
    if not digits and not is_exclusive:
        return _FRACTION
    options = [digits + ("[0-9]*[1-9]" if is_exclusive else "")]
    for index, digit in enumerate(digits):
        if digit != "9":
            options.append(f"{digits[:index]}[{int(digit) + 1}-9]")
    return rf"\.{either(options)}[0-9]*"


def _plain_above(bound: Bound) -> str:
    """Match the unsigned numbers from a bound on that have no exponent."""
    whole, _, fraction = f"{bound.value.copy_abs():f}".partition(".")
    larger_whole = _naturals(int(whole) + 1, None) + _FRACTION
    return either([larger_whole, whole + _fraction_above(fraction.rstrip("0"), bound.is_exclusive)])


def _magnitudes_above(bound: Bound) -> str:
    """Match the unsigned numbers from a bound on. In scientific notation they have one digit before the point."""
    mantissa = "[1-9]" + _FRACTION
    if not bound.value:
        return f"/{_plain_above(bound)}|{mantissa}{_exponents(_SMALLEST_EXPONENT, _LARGEST_EXPONENT)}/"
    exponent = bound.value.adjusted()
    bound_mantissa = Bound(Decimal(f"{bound.value:e}".partition("e")[0]), bound.is_exclusive)
    larger_exponent = mantissa + _exponents(exponent + 1, _LARGEST_EXPONENT)
    same_exponent = f"(/{_plain_above(bound_mantissa)}/ & /{mantissa}/) /{_exponents(exponent, exponent)}/"
    return f"(/{_plain_above(bound)}|{larger_exponent}/ | {same_exponent})"


def _magnitudes(lower: Bound | None, upper: Bound | None) -> str | None:
    """Match the part of a range that is not negative, with no sign."""
    if lower is None or lower.value < 0:
        lower = Bound(Decimal(0), is_exclusive=False)
    if upper is None:
        return _magnitudes_above(lower)
    if upper.value < lower.value or (upper.value == lower.value and (lower.is_exclusive or upper.is_exclusive)):
        return None
    too_large = _magnitudes_above(Bound(upper.value, not upper.is_exclusive))
    return f"({_magnitudes_above(lower)} & ~{too_large})"


def numbers(lower: Bound | None, upper: Bound | None) -> str | None:
    """Return a terminal for the numbers in a range, or None if there are none."""
    lower = lower if lower and _is_manageable(lower) else None
    upper = upper if upper and _is_manageable(upper) else None
    if not lower and not upper:
        return f"/-?{_WHOLE}{_FRACTION}({_exponents(_SMALLEST_EXPONENT, _LARGEST_EXPONENT)})?/"
    options = []
    if positive := _magnitudes(lower, upper):
        options.append(positive)
    if negative := _magnitudes(upper.mirrored() if upper else None, lower.mirrored() if lower else None):
        options.append(f'"-" {negative}')
    return either(options) if options else None
