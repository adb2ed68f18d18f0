"""A device's limits."""

from graphs.tuning.limits import fma_flops, memory_bytes_per_second, timed

__all__ = ["fma_flops", "memory_bytes_per_second", "timed"]
