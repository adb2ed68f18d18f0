"""The published clock rates and memory bandwidths of the cards that `syclama-test-ops budget --for` can name."""

from typing import NamedTuple

# A dpas.8x8 instruction keeps a vector engine's XMX matrix unit busy for this many cycles. The engine can issue one
# instruction in each of them, so that many instructions cost no extra time.
HIDDEN_BY_DPAS = 16


class Limits(NamedTuple):
    """One card's specifications."""

    chip: str
    """The chip's name in ocloc, Intel's offline compiler."""
    hertz: float
    bytes_per_second: float


LIMITS = {
    "a770": Limits("acm-g10", 2.1e9, 560e9),
    "b580": Limits("bmg-g21", 2.67e9, 456e9),
    "b50": Limits("bmg-g21", 2.6e9, 224e9),
    "b60": Limits("bmg-g21", 2.4e9, 456e9),
    "b70": Limits("bmg-g31", 2.8e9, 608e9),
}
