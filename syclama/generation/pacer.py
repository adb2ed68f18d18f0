"""How long a draft should be: the length that gives most tokens a second, by what was accepted and timed of late."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import ceil

_LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 63, 127, 255)  # few, since each is timed and has a recording of its own
_FIRST = 3
_FADING = 0.9  # of what is known of acceptance, with each draft
_SAMPLES, _FRESH_STEPS = 4, 256  # a time is the least of a few, and is forgotten as the context changes
# A length that has not been timed is hoped to be cheap, so that it is tried if it might win.
_LONGER, _SHORTER = 0.06, 0.3  # what one token more or fewer may change of a step's time
_PROBING = 0.01  # of the time without drafts, that goes on seeing whether they have got better
_TRUSTED_DRAFTS = 16  # while the first ones are all right, timings are too few to hold them back


class DraftLengthController:
    def __init__(self, most: int) -> None:
        self._lengths = [*(length for length in _LENGTHS if length < most), most]
        self._right, self._wrong, self._n_steps, self._n_perfect = 1.5, 0.5, 0, 0
        self._passes = defaultdict[tuple[int, int], deque[tuple[int, float]]](lambda: deque(maxlen=_SAMPLES))
        self._guesses = deque[float](maxlen=_SAMPLES)  # seconds for one token of each draft
        self._credit, self._probing, self._trusting = 0.0, False, True

    def _timed(self, n_sequences: int) -> dict[int, float]:
        """A length's first time includes recording its pass, so it takes two."""
        return {
            length: min(seconds for _, seconds in samples)
            for (count, length), samples in self._passes.items()
            if count == n_sequences and len(samples) > 1 and self._n_steps - samples[-1][0] < _FRESH_STEPS
        }

    def _seconds(self, timed: dict[int, float], length: int) -> float:
        hoped = (
            seconds * (1 + _LONGER * (length - other))
            if other < length
            else seconds / (1 + _SHORTER * (other - length))
            for other, seconds in timed.items()
        )
        return (timed.get(length) or max(hoped)) + length * (min(self._guesses) if len(self._guesses) > 1 else 0)

    def length(self, n_sequences: int) -> int:
        """For each of so many jobs."""
        self._probing, timed, most = False, self._timed(n_sequences), self._lengths[-1]
        if self._trusting and self._n_perfect < _TRUSTED_DRAFTS:
            return min((_FIRST + 1 << self._n_perfect) - 1, most)
        chance = self._right / (self._right + self._wrong)
        if not timed:
            return min(_FIRST, most) if chance > 0.5 else 0
        tokens = {length: sum(chance**count for count in range(length + 1)) for length in self._lengths}
        best = max(tokens, key=lambda length: tokens[length] / self._seconds(timed, length))
        self._probing = not best and self._credit >= self._seconds(timed, 1) - self._seconds(timed, 0)
        return best or int(self._probing)

    def judge(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._right = self._right * _FADING + accepted
            self._wrong = self._wrong * _FADING + (accepted < drafted)
            self._trusting &= accepted == drafted
            self._n_perfect += self._trusting
            self._probing &= accepted < drafted  # one that is right costs nothing

    def time(self, lengths: Sequence[int], drafting: float, verifying: float) -> None:
        """The seconds of a step that had drafts of these lengths and no prompt, once they are judged."""
        self._n_steps += 1
        if any(lengths):
            self._guesses.append(drafting / max(lengths))
        if self._probing:
            self._credit -= max(drafting + verifying - self._timed(len(lengths)).get(0, 0), 0)
        self._credit = min(self._credit + _PROBING * verifying, 4 * verifying)
        self._passes[len(lengths), ceil(sum(lengths) / len(lengths))].append((self._n_steps, verifying))
