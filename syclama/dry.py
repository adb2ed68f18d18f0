"""DRY: a token that would make the text's end repeat an earlier passage loses more, the longer that passage is."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

Breakers = Collection[tuple[int, ...]]  # runs of tokens that end a passage
BreakersOf = Callable[[tuple[str, ...]], Breakers]
_LARGEST_PENALTY = 1e30


def _matching_lengths(tokens: Sequence[int]) -> list[int]:
    """For each position but the last, how many tokens up to it equal the text's end. Gusfield's Z algorithm."""
    backwards, lengths, left, right = tokens[::-1], [0] * len(tokens), 0, 0
    for shift in range(1, len(tokens)):
        length = min(right - shift, lengths[shift - left]) if shift < right else 0
        while shift + length < len(tokens) and backwards[length] == backwards[shift + length]:
            length += 1
        lengths[shift] = length
        if shift + length > right:
            left, right = shift, shift + length
    return lengths[:0:-1]


class DryPenalty:
    def __init__(self, asked: Mapping[str, Any], breakers: Breakers) -> None:
        """`asked` are checked `SamplingOptions`."""
        self._multiplier, self._base = asked["dry_multiplier"], asked["dry_base"]
        self._allowed, self._last_n = asked["dry_allowed_length"], asked["dry_penalty_last_n"]
        self._breakers, self._sizes = breakers, sorted(set(map(len, breakers)), reverse=True)
        self._heads = {run[0] for run in breakers}
        self._history: Sequence[int] = ()
        self._tokens, self._count = np.zeros(0, np.int32), 0
        self._ends: np.ndarray = np.zeros(0, np.int64)  # of the earlier passages that equal the text's end
        self._lengths: np.ndarray = np.zeros(0, np.int64)

    def _follow(self, history: Sequence[int]) -> None:
        """Only a new history, or one that has grown by more than a token, is searched anew."""
        last = len(history) - 1
        if history is self._history and self._count == last < len(self._tokens):
            self._tokens[last] = history[last]
            before = np.zeros(last + 1, np.int32)
            before[self._ends + 1] = self._lengths
            self._ends = np.flatnonzero(self._tokens[:last] == history[last])
            self._lengths = before[self._ends] + 1
        else:
            lengths = np.array(_matching_lengths(history), np.int64)
            self._history, self._tokens = history, np.resize(np.array(history, np.int32), 2 * last + 1024)
            self._ends = np.flatnonzero(lengths)
            self._lengths = lengths[self._ends]
        self._count = len(history)

    def _since_breaker(self, history: Sequence[int], most: int) -> int:
        end, sizes = len(history), self._sizes
        for head in range(end - 1, max(end - most - sizes[0], 0) - 1, -1) if sizes else ():
            for size in sizes if history[head] in self._heads else ():
                if head + size <= end and tuple(history[head : head + size]) in self._breakers:
                    return min(end - head - size, most)
        return most

    def penalize(self, logits: np.ndarray, history: Sequence[int]) -> None:
        self._follow(history)
        start = 0 if self._last_n < 0 else max(len(history) - self._last_n, 0)
        steps = math.log(_LARGEST_PENALTY / self._multiplier, self._base) if self._base > 1 else 0
        longest = min(int(self._lengths.max(initial=0)), self._allowed + int(min(steps, len(history))))
        lengths = np.minimum(np.minimum(self._lengths, self._ends + 1 - start), self._since_breaker(history, longest))
        kept = (lengths >= self._allowed) & (self._ends >= start)
        np.maximum.at(worst := np.full(len(logits), -1), self._tokens[self._ends[kept] + 1], lengths[kept])
        tokens = [token for token in np.flatnonzero(worst >= 0).tolist() if (token,) not in self._breakers]
        logits[tokens] -= self._multiplier * self._base ** (worst[tokens] - self._allowed)
