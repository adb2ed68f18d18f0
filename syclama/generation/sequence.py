"""A sequence: one prompt to continue, the tokens generated so far, and the rules by which the next is chosen."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from time import perf_counter
from typing import Literal, NamedTuple, Protocol

import numpy as np

from syclama.generation.prompt_scores import PromptScores
from syclama.logits import Logits
from syclama.runtime.kv_cache import CheckpointPriority, new_seq_id
from syclama.runtime.prompt import Prompt
from syclama.sampling import Sampler

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Constraint(Protocol):
    """A rule for which tokens may come next, such as a grammar."""

    def choose(self, logits: Logits, sample: Callable[[Logits], int]) -> int:
        """Pick the next token with `sample`, among those that may come next."""

    @property
    def is_complete(self) -> bool:
        """Say whether nothing may follow the tokens that were chosen."""


class OutputCounts(NamedTuple):
    """How many of a sequence's rows in a batch need an output."""

    n_logits: int  # These are the last rows.
    n_hidden_only: int  # These come just before them, and need hidden states but no logits.


class SequenceGroup:
    """The sequences of one request, such as its prompts or its `n` answers.

    The scheduler shares prefill among groups, so that a request with many sequences cannot crowd out the others.
    """

    # Setting this cancels them all at the next step. Unlike a call, an assignment cannot be interrupted by Ctrl-C.
    is_abandoned = False


class Sequence:
    """One prompt and its continuation.

    Its callbacks run in the thread that takes the engine's step. Any thread may set `requested_finish`.
    """

    # A subclass that generates nothing only evaluates its prompt, and neither shares nor keeps a prefix.
    generates = True

    def __init__(
        self,
        prompt: Prompt,
        sampler: Sampler,
        max_tokens: int | None = None,
        end_ids: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self.prompt = prompt
        self.n_prompt = len(prompt)
        self.tokens = list(prompt.tokens)  # Generated tokens are appended.
        self.seq_id: Hashable = new_seq_id()  # The cache knows the sequence by this id.
        self.group = SequenceGroup()
        self.sampler = sampler
        self._max_tokens = max_tokens
        self._end_ids = end_ids
        self._constraint = constraint
        self._keys: np.ndarray | None = None

        # The caller may set these.
        self.reuses_prefix = True  # If this is false, the whole prompt is evaluated, whatever the cache has.
        # A window or a recurrent state, which cannot rewind, should be copied at these lengths for later requests.
        self.checkpoints: dict[int, CheckpointPriority] = {}
        # This gets each new token and its logits. A true result stops the sequence.
        self.on_token: Callable[[int, Logits], object] = lambda token, logits: None
        # An end token is not appended, and comes here instead.
        self.on_end_token: Callable[[int, Logits], None] = lambda token, logits: None
        self.prompt_scores: PromptScores | None = None  # If this is set, prefill fills it.
        # This is called during prefill, at the best moment to save the prompt's cache.
        self.on_prefilled: Callable[[], None] | None = None
        self.on_end: Callable[[], None] = lambda: None
        self.requested_finish: FinishReason | None = None  # The next step ends the sequence with this reason.

        # The engine sets these.
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.n_evaluated = 0  # This many tokens were in the cache after the latest batch.
        self.n_cached: int | None = None  # This many prompt tokens came from the cache. It is None until the start.
        self.n_encoded = 0  # The images that end within this many tokens have been encoded, or need not be.
        self.n_drafted = 0
        self.n_accepted = 0
        self._n_sampled = 0
        # This is an ordered set of the ways in which its batches computed attention.
        self.attention_paths: dict[str, None] = {}
        self.times: dict[Literal["began", "prefilled", "ended"], float] = {}  # These come from `perf_counter`.

    def keys(self) -> np.ndarray:
        """Return the int64 keys that the prefix cache compares: the prompt's, and then the generated tokens' ids."""
        # Each token is converted once, however often a waiting sequence is looked up.
        if self._keys is None:
            self._keys = self.prompt.keys
        new_tokens = self.tokens[len(self._keys) :]
        if new_tokens:
            self._keys = np.concatenate([self._keys, np.array(new_tokens, np.int64)])
        return self._keys

    def text_tokens(self) -> list[int]:
        """Return the tokens without the placeholders of the prompt's spans."""
        tokens = []
        start = 0
        for span in self.prompt.spans:
            tokens += self.tokens[start : span.start]
            start = span.end
        return tokens + self.tokens[start:]

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - self.n_prompt

    @property
    def max_reused(self) -> int:
        """The most tokens that may come from the cache. One that reuses no prefix still resumes where it was."""
        if self.prompt_scores and not self.prompt_scores.is_complete:
            return self.prompt_scores.n_done  # The cache has no logits.
        return len(self.tokens) if self.reuses_prefix else self.n_evaluated

    @property
    def n_steps(self) -> int:
        """The number of decode steps. The first token comes from prefill and is not counted, but an end token is."""
        return max(self._n_sampled - 1, 0)

    def seconds(self) -> tuple[float, float]:
        """Return the seconds that prefill and decode have taken so far."""
        now = self.times.get("ended", perf_counter())
        began = self.times.get("began", now)
        prefilled = self.times.get("prefilled", now)
        return prefilled - began, now - prefilled

    def n_remaining(self, n_ctx: int) -> int:
        """Return how many more tokens may be generated in a context of `n_ctx`."""
        n_free = n_ctx - len(self.tokens)
        if self._max_tokens is None:
            return n_free
        return min(n_free, self._max_tokens - self.n_generated)

    def output_counts(self, start: int, end: int) -> OutputCounts:
        """Say which outputs are needed from a batch that evaluates the tokens from `start` to `end`."""
        return OutputCounts(n_logits=1 if end == len(self.tokens) else 0, n_hidden_only=0)

    def take_hidden_states(self, start: int, rows: np.ndarray) -> None:
        """Receive the hidden states, [rows, n_embd], of a batch that evaluated the tokens from `start` on."""

    def choose(self, logits: Logits, n_ctx: int) -> FinishReason | None:
        """Sample the next token from `logits`, and append it. Return the reason if the sequence ends."""
        if self.n_remaining(n_ctx) <= 0:
            return "length"
        sample = partial(self.sampler.sample, history=self.tokens)
        token = self._constraint.choose(logits, sample) if self._constraint else sample(logits)
        self.sampler.record_prediction(logits, token)
        self._n_sampled += 1
        if token in self._end_ids:
            self.on_end_token(token, logits)
            return "stop"
        self.tokens.append(token)
        if self.on_token(token, logits) or (self._constraint and self._constraint.is_complete):
            return "stop"
        return None if self.n_remaining(n_ctx) else "length"


def by_group(sequences: Iterable[Sequence]) -> dict[SequenceGroup, deque[Sequence]]:
    """Sort `sequences` into their requests, keeping their order."""
    groups = defaultdict[SequenceGroup, deque[Sequence]](deque)
    for sequence in sequences:
        groups[sequence.group].append(sequence)
    return dict(groups)
