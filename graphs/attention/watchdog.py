"""Cutting a GPU's attention into launches, each short enough for the driver's watchdog."""

from dataclasses import replace
from typing import NamedTuple

from graphs.attention.direct import Variant
from graphs.attention.spec import AttentionSpec
from sycl_backend import DeviceFacts, ceil_div

# `max_flops_per_launch` is estimated for a device's fastest kernel. These many of its operations count for one on the vector
# units alone, and for one in the plain kernel, which keeps its sums in memory and opens each key again for every row.
VECTOR_COST, PLAIN_COST = 8, 32
_THREADS_A_UNIT = 4  # that it takes to keep one busy


class Load(NamedTuple):
    """What one task of a kernel does for each of its keys."""

    rows: int  # with spare ones, which can take as long
    cost: int  # of an operation
    fewest_keys: int  # that it takes at a time


def count_rounds(variant: Variant, spec: AttentionSpec, facts: DeviceFacts, n_splits: int, load: Load) -> int:
    """A power of two, so that few recordings serve all lengths."""
    layout = spec.cache.layout
    # Tasks that are too few to fill the device end no sooner for that.
    filling = ceil_div(
        _THREADS_A_UNIT * facts.hardware.compute_units * facts.hardware.lanes, variant.kernel.group_size or 1
    )
    rows = max(variant.tasks * n_splits, filling) * load.rows
    keys = facts.hardware.max_flops_per_launch // (2 * load.cost * rows * (layout.head_dim + layout.head_dim_v))
    rounds = ceil_div(spec.n_keys, n_splits * load.fewest_keys * max(keys // load.fewest_keys, 1))
    return 1 << max(rounds - 1, 0).bit_length()


def in_rounds(variant: Variant, spec: AttentionSpec, facts: DeviceFacts, n_splits: int, load: Load) -> Variant:
    """`variant`, of one launch, in as many as it needs. Each adds its share of the keys to the last one's result."""
    n_rounds, (arguments,) = count_rounds(variant, spec, facts, n_splits, load), variant.launches
    launches = tuple(arguments | {"round": number, "n_rounds": n_rounds} for number in range(n_rounds))
    about = variant.about + f", in {n_rounds} launches for the watchdog" * (n_rounds > 1)
    return replace(variant, about=about, launches=launches)
