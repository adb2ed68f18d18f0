"""The interface for speculative decoding. A drafter guesses the next tokens cheaply, and one batch verifies them.

A wrong guess costs time but never changes the text. The drafters themselves are in `syclama.generation.drafters`.
"""

from abc import ABC, abstractmethod
from collections import abc

from syclama.generation.draft_costs import DraftCosts
from syclama.generation.sequence import Sequence
from syclama.runtime.hidden_pool import HiddenState, PooledState


class Drafter(ABC):
    """Guesses how decoding sequences go on."""

    name = "custom"  # The server's log gives this as the source of the drafts.
    # If this is true, `observe` gets the hidden states of the rows that have logits.
    needs_hidden_states = False
    # If this is true too, it gets those of all rows, the whole prompt's included.
    needs_all_hidden_states = False
    # If this is true, the drafter knows how likely each guess is, and chooses each draft's length itself. The engine
    # then sets `costs` before it asks for drafts, once it has measured any.
    weighs_guesses = False
    costs: DraftCosts | None = None
    # If this is true, a draft takes about the same time to make whatever its length.
    guesses_at_once = False

    @abstractmethod
    def propose(self, limits: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Return up to `limits[sequence]` guesses for each sequence. All tokens but its last are in the cache.

        A guess may be a `PendingToken`, which the device has yet to make.
        """

    def reserve_hidden_states(self, count: int) -> list[PooledState] | None:
        """Return device memory for the next batch's hidden states, or None if they must come through the host."""
        return None

    def observe(  # noqa: B027
        self, sequence: Sequence, start: int, tokens: abc.Sequence[int], hidden: abc.Sequence[HiddenState]
    ) -> None:
        """Learn that the model has evaluated `tokens` from index `start` on."""


class SingleSequenceDrafter(Drafter):
    """A drafter that gains nothing from batching, and so guesses for one sequence at a time."""

    def propose(self, limits: abc.Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self.guess(sequence, limit) for sequence, limit in limits.items()}

    @abstractmethod
    def guess(self, sequence: Sequence, limit: int) -> list[int]:
        """Return up to `limit` tokens that may follow `sequence.tokens`."""
