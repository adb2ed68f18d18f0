"""The figures from which `syclama-test-ops budget` computes, for each card that its `--for` can name.

Clock rates and sizes are published. The rest was measured on a B70 by others, and is assumed for the other cards.
"""

from typing import NamedTuple

# A dpas.8x8, the instruction of the XMX matrix unit, hides no other instruction. Alchemist's is half as wide, and its
# published peak gives the same 16 cycles.
CYCLES_PER_DPAS = 16
CYCLES_PER_OTHER = 1.5
# This is assumed: with fewer threads, an engine waits for each one's results, and ends no sooner.
THREADS_TO_FILL_ENGINE = 4
# Each launch is sent alone, which takes 2.1 us. The queue is in order, so each also waits 1.7 us for the one before.
LAUNCH_SECONDS = 2.1e-6 + 1.7e-6
# This passes when the host waits for the card before it sends more.
HOST_WAIT_SECONDS = 22e-6

# A B70's memory delivers 590 GB/s of the published 608, to 1,280 or more sub-groups at once.
_DELIVERED = 590 / 608
_BYTES_PER_SECOND_PER_SUB_GROUP = 590e9 / 1280


class Limits(NamedTuple):
    """One card's specifications."""

    chip: str
    """The chip's name in ocloc, Intel's offline compiler."""
    hertz: float
    bytes_per_second: float
    l2_bytes: int
    engines_per_core: int = 8
    registers_per_engine: int = 1024
    local_bytes_per_core: int = 128 << 10

    @property
    def sub_groups_to_fill_memory(self) -> float:
        return self.bytes_per_second / _BYTES_PER_SECOND_PER_SUB_GROUP

    def stays_in_l2(self, nbytes: float) -> bool:
        """Half of L2 is assumed to keep what is used again, while the weights or the cache stream through the rest."""
        return nbytes <= self.l2_bytes / 2


LIMITS = {
    "a770": Limits("acm-g10", 2.1e9, 560e9 * _DELIVERED, 16 << 20, engines_per_core=16),
    "b580": Limits("bmg-g21", 2.67e9, 456e9 * _DELIVERED, 18 << 20),
    "b50": Limits("bmg-g21", 2.6e9, 224e9 * _DELIVERED, 8 << 20),
    "b60": Limits("bmg-g21", 2.4e9, 456e9 * _DELIVERED, 18 << 20),
    "b70": Limits("bmg-g31", 2.8e9, 608e9 * _DELIVERED, 24 << 20),
}
