"""Chooses the CPU kernel of the `sparse` path."""

from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec, Unsuitable
from sycl_backend import DeviceFacts


def count_splits(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """Return into how many splits to divide each query's blocks. More queries must never get more splits."""
    return 1


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    raise Unsuitable("it has no kernel for a CPU", budget_helps=False)
