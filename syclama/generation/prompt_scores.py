"""The log probabilities of a prompt's own tokens, here called its scores.

The logits at one position score the token at the next, so the first token has no score. The KV cache holds no logits,
and a sequence may therefore take from it only the positions whose scores it has. Prompts that start alike, such as the
choices of one question, share their scores through `RecentScores`, and can then share the KV cache too.
"""

import math
from collections import deque

import numpy as np

from sycl_backend import Error
from syclama.runtime.prompt import Prompt, common_prefix_length
from syclama.runtime.states import PAGE_SIZE
from syclama.sampling import Logprobs

_MAX_RECENT_PROMPTS = 32


class PromptScores:
    """One prompt's scores, which are filled in order. They outlast a preemption."""

    def __init__(self, prompt: Prompt, n_top: int) -> None:
        """Each position also scores its `n_top` likeliest tokens."""
        self.keys = prompt.keys
        self.n_top = n_top
        self.n_rows = len(prompt) - 1  # The last position's logits score no token of the prompt.
        self.n_done = 0
        # Both are [n_rows, 1 + n_top]. The prompt's next token comes first, and then the likeliest ones.
        self.tokens = np.zeros((self.n_rows, 1 + n_top), np.int32)
        self.values = np.zeros((self.n_rows, 1 + n_top), np.float32)

    @property
    def is_complete(self) -> bool:
        return self.n_done == self.n_rows

    def missing(self, start: int, end: int) -> range:
        """Return the positions from `start` to `end` whose logits are still needed."""
        assert self.is_complete or start <= self.n_done, "the cache has given a position that has no score"
        return range(max(start, self.n_done), min(end, self.n_rows))

    def append(self, row: Logprobs) -> None:
        tokens, values = zip(*row, strict=True)
        if any(map(math.isnan, values)):
            raise Error("the model's logits are not finite; its weights may be damaged")
        self.tokens[self.n_done] = tokens
        self.values[self.n_done] = values
        self.n_done += 1

    def n_shared(self, other: "PromptScores") -> int:
        """Return how many of the first rows `other` can supply once it is complete."""
        if other.n_top < self.n_top:
            return 0
        return max(common_prefix_length(self.keys, other.keys) - 1, 0)

    def copy_from(self, other: "PromptScores") -> None:
        """Take the shared rows that `other` has and this lacks."""
        rows = slice(self.n_done, min(self.n_shared(other), other.n_done))
        if rows.stop <= rows.start:
            return
        self.tokens[rows] = other.tokens[rows, : 1 + self.n_top]
        self.values[rows] = other.values[rows, : 1 + self.n_top]
        self.n_done = rows.stop

    def gains_by_waiting_for(self, other: "PromptScores") -> bool:
        """Say whether `other` has yet to score a page or more of the rows that this needs too."""
        return self.n_shared(other) >= max(self.n_done + PAGE_SIZE, other.n_done + 1)

    def as_list(self) -> list[Logprobs | None]:
        """Return an entry for each token of the prompt. The first is None."""
        assert self.is_complete
        rows = zip(self.tokens.tolist(), self.values.tolist(), strict=True)
        return [None, *(list(zip(tokens, values, strict=True)) for tokens, values in rows)]


class RecentScores:
    """Keeps the scores of the prompts that started last, for later ones to copy."""

    def __init__(self, n_ctx: int) -> None:
        self._max_rows = 2 * n_ctx  # Even a prompt that fills the context leaves room for the one before it.
        self._recent = deque[PromptScores](maxlen=_MAX_RECENT_PROMPTS)

    def add(self, scores: PromptScores) -> None:
        self._recent.append(scores)
        while sum(each.n_rows for each in self._recent) > self._max_rows:
            self._recent.popleft()

    def fill(self, scores: PromptScores) -> None:
        """Give `scores` all the rows that a recent prompt has for it."""
        for other in reversed(self._recent):
            scores.copy_from(other)
