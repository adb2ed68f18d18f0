"""The published limits of the cards that can be planned for."""

from typing import NamedTuple

# A dpas.8x8 occupies an engine's matrix unit for this many cycles, and in each of them one instruction can issue.
HIDDEN_BY_DPAS = 16


class Limits(NamedTuple):
    chip: str  # as ocloc names it
    hertz: float
    bytes_a_second: float


LIMITS = {
    "a770": Limits("acm-g10", 2.1e9, 560e9),
    "b580": Limits("bmg-g21", 2.67e9, 456e9),
    "b50": Limits("bmg-g21", 2.6e9, 224e9),
    "b60": Limits("bmg-g21", 2.4e9, 456e9),
    "b70": Limits("bmg-g31", 2.8e9, 608e9),
}
