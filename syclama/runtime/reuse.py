"""How much of a cached sequence may be reused. Whoever continues from an earlier length asks here first."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial

from graphs.cache.exact_ends import IsExact
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.states import State


def reusable_length(executor: ModelExecutor, seq_id: Hashable, length: int, position: int) -> int:
    """Return how many of the first `length` positions of `seq_id` to keep, if logits are first needed at `position`.

    The caller evaluates the others again. They are those that a window or a recurrent state cannot go back to, and
    those that a fresh evaluation would have in FP16 where `seq_id` has only their quantized form.
    """
    exactness = {state: partial(state.is_exact, seq_id) for state in executor.states}
    return longest_agreed(length, position, lambda most: executor.keepable(most, seq_id), exactness)


def longest_agreed(
    length: int, position: int, keepable: Callable[[int], int], exactness: Mapping[State, IsExact]
) -> int:
    """Shorten `length` until it is `keepable`, and every state finds it exact enough for the logits at `position`."""
    while True:
        length = keepable(length)
        reusable = min(state.reusable(length, position, is_exact) for state, is_exact in exactness.items())
        if reusable == length:
            return length
        length = reusable
