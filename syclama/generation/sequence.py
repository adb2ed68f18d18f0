"""One prompt to continue, and the rules by which its tokens are chosen."""

from collections import abc, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from itertools import count
from time import perf_counter
from typing import Literal, Protocol

import numpy as np

from syclama.generation.prefixes import CheckpointPriority
from syclama.sampling import Sampler

FinishReason = Literal["stop", "length", "cancelled", "error"]
new_seq_id = count().__next__


class Constraint(Protocol):
    def choose(self, logits: np.ndarray, sample: Callable[[np.ndarray], int]) -> int:
        """Pick the next token with `sample`, among those that may come next."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing may follow the tokens that were chosen."""


class SequenceGroup:
    """The jobs of one request, such as its prompts or its `n` answers. They have one fair share between them."""

    # Setting this cancels them all at the next step. Unlike a call, an assignment cannot be interrupted.
    is_abandoned = False


class Sequence:
    """Its callbacks run in the scheduler's thread. Any thread may set `requested_finish`."""

    generates = True  # if not, it only reads its prompt, which it neither shares nor keeps

    def __init__(
        self,
        prompt: abc.Sequence[int],
        sampler: Sampler,
        max_tokens: int | None = None,
        end_ids: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.tokens, self.n_prompt = list(prompt), len(prompt)
        self.seq_id: Hashable = new_seq_id()
        self.group = SequenceGroup()
        self._token_array = np.empty(0, np.int32)
        self.positions: Callable[[int, int], abc.Sequence[int]] = (
            range  # RoPE's, of its tokens from one index to another
        )
        self.reuses_prefix = True  # If not, its whole prompt is evaluated, whatever the cache holds.
        self.n_evaluated = 0
        self._sampler, self._max_tokens, self._end_ids, self._constraint = sampler, max_tokens, end_ids, constraint
        self.on_token: Callable[[int, np.ndarray], object] = lambda token, logits: None  # a true result stops it
        self.on_prefilled: Callable[[], None] | None = None  # when its prompt's cache is best kept
        self.on_end: Callable[[], None] = lambda: None
        self.requested_finish: FinishReason | None = None
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.n_cached: int | None = None  # of the prompt's tokens, that were not evaluated again
        self.checkpoints: dict[
            int, CheckpointPriority
        ] = {}  # lengths that a state which cannot go back should be kept at
        self.attention_paths: dict[str, None] = {}  # that its attention took
        self.times: dict[Literal["began", "prefilled", "ended"], float] = {}  # by `perf_counter`
        self.n_drafted = self.n_accepted = self._n_sampled = 0

    def token_array(self) -> np.ndarray:
        """Return the tokens for comparing prefixes. Each is converted once, however long the job waits."""
        if new := self.tokens[len(self._token_array) :]:
            self._token_array = np.concatenate([self._token_array, np.array(new, np.int32)])
        return self._token_array

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def n_steps(self) -> int:
        """That its generation took. The first token comes from the prompt's pass, and an end token counts."""
        return max(self._n_sampled - 1, 0)

    def seconds(self) -> tuple[float, float]:
        """That its prompt and its generation have taken so far."""
        now = self.times.get("ended", perf_counter())
        began, read = self.times.get("began", now), self.times.get("prefilled", now)
        return read - began, now - read

    def room(self, n_ctx: int) -> int:
        """How many more tokens it may generate."""
        spare = n_ctx - len(self.tokens)
        return spare if self._max_tokens is None else min(spare, self._max_tokens - self.n_generated)

    def wants(self, start: int, end: int) -> tuple[int, int]:
        """Of those tokens, how many of the last want logits, and how many before them want hidden states alone."""
        return int(end == len(self.tokens)), 0

    def take_hidden(self, start: int, rows: np.ndarray) -> None:
        """Those that it wanted, of the tokens from `start` on."""

    def choose(self, logits: np.ndarray, n_ctx: int) -> FinishReason | None:
        """Sample the next token, and say whether that is the end."""
        if self.room(n_ctx) <= 0:
            return "length"
        sample = partial(self._sampler.sample, history=self.tokens)
        token = self._constraint.choose(logits, sample) if self._constraint else sample(logits)
        self._n_sampled += 1
        if token in self._end_ids:
            return "stop"
        self.tokens.append(token)
        if self.on_token(token, logits) or (self._constraint and self._constraint.is_complete):
            return "stop"
        return None if self.room(n_ctx) else "length"


def by_group(sequences: Iterable[Sequence]) -> dict[SequenceGroup, deque[Sequence]]:
    groups = defaultdict[SequenceGroup, deque[Sequence]](deque)
    for sequence in sequences:
        groups[sequence.group].append(sequence)
    return dict(groups)
