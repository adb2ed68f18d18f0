"""How much of a cached prefix can be reused without losing accuracy.

A quantized cache keeps a sequence's first and last positions in FP16 as well. These are its "exact ends". A cached
prefix may have lost them, or may be cut at a place that never had them. It is then shortened, so that the positions
which a fresh evaluation would have in FP16 are evaluated again.
"""

from collections.abc import Callable, Mapping

from syclama.runtime.states import IsExact, LayerState


def longest_exact_prefix(
    length: int, position: int, resumable: Callable[[int], int], is_exact: Mapping[LayerState, IsExact]
) -> int:
    """Shorten `length` until a sequence can resume there, and its logits at `position` lose no accuracy.

    `resumable` rounds a length down to one that the sequence can continue from. For each state, `is_exact` says
    whether the sequence's n-th page still has its FP16 rows.
    """
    while True:
        length = resumable(length)
        exact = min(state.reusable_length(length, position, is_exact[state]) for state in is_exact)
        if exact == length:
            return length
        length = exact
