"""What the cache manager needs to know of a sequence that is being generated."""

from collections.abc import Callable, Hashable
from enum import IntEnum
from itertools import count
from typing import Protocol

import numpy as np

from syclama.runtime.prompt import Prompt

# Evaluating fewer tokens than this again costs less than a checkpoint or a copy to host memory.
MIN_CACHED_PREFIX = 48

# Each call returns an id that no sequence of this process has had.
new_seq_id = count().__next__


class CheckpointPriority(IntEnum):
    """How firmly the prefix cache keeps a copy of a sequence's state.

    A longer sequence replaces the cached ones that it continues, unless they have a higher priority than its own.
    """

    PLAIN = 0
    TURN = 1  # A chat template may rewrite the conversation from here on, once the user speaks again.
    BRANCH = 2  # Conversations diverge here. Nothing replaces such a checkpoint.


class Request(Protocol):
    """The cache manager's view of a `syclama.generation.Sequence`."""

    seq_id: Hashable  # The cache knows the sequence by this id.
    prompt: Prompt
    tokens: list[int]  # These are the prompt's tokens, and then the generated ones.
    n_prompt: int
    n_evaluated: int  # This many tokens were in the cache after the sequence's latest batch.
    n_cached: int | None  # This many prompt tokens came from the cache. It is None until the sequence starts.
    generates: bool  # A sequence that generates nothing, such as a text to embed, shares and keeps no prefix.
    reuses_prefix: bool  # If this is false, a prompt cache folder is neither read nor written for it.
    checkpoints: dict[int, CheckpointPriority]  # The state should be copied at each of these lengths.
    on_prefilled: Callable[[], None] | None  # This is called at the best moment to save the prompt's cache.

    @property
    def n_generated(self) -> int: ...

    @property
    def max_reused(self) -> int:
        """The most tokens that may come from the cache. The rest are evaluated, whatever it has."""

    def keys(self) -> np.ndarray:
        """Return one int64 for each token. Sequences can share a cache for as long as their keys are equal."""
