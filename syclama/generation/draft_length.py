"""Chooses how long drafts should be: the length that gives the most tokens a second.

It estimates the chance that a guess is accepted, and times steps with drafts of different lengths. When drafts do not
pay, the length is 0, and a small share of the time goes to probes of one token that show whether they have got better.

A drafter that knows how likely each guess is gets the measurements as `DraftCosts`, and ends each draft by those.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from syclama.generation.draft_costs import DraftCosts

# There are few lengths to choose from, since each must be timed and needs a command graph of its own.
_LENGTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 63, 127, 255)
_FIRST_LENGTH = 3
# Each draft multiplies the earlier counts of accepted and rejected guesses by this.
_DECAY = 0.9
# A length's time is the least of this many samples.
_N_SAMPLES = 4
# A time is forgotten after this many steps, since the context has changed by then.
_FRESH_STEPS = 256
# A length that has not been timed is assumed to be cheap, so that it is tried if it might win. These are the shares of
# a step's time that one more token is assumed to cost, and that one token fewer is assumed to save.
_COST_PER_TOKEN = 0.06
_SAVING_PER_TOKEN = 0.3
# Probes may take this share of the time, and their budget can be saved up to this many steps' worth.
_PROBE_SHARE = 0.01
_MAX_PROBE_BUDGET_STEPS = 4
# Until the first guess is rejected, each draft doubles the length (3, 7, 15, ...), since there are too few timings to
# choose by. That ends after this many drafts.
_N_DOUBLING_DRAFTS = 16


class _Timing(NamedTuple):
    """The time that the model took for one step."""

    step: int
    seconds: float


class DraftLengthController:
    """Each step calls `length`, then `record_acceptance` for each sequence, and then `record_step`."""

    def __init__(self, max_length: int, guesses_at_once: bool = False) -> None:
        """If the drafter `guesses_at_once`, a draft of any length takes one of its passes."""
        self._guesses_at_once = guesses_at_once
        self._max_length = max_length
        self._lengths = [*(length for length in _LENGTHS if length < max_length), max_length]
        # These decaying counts start from a prior that three guesses in four are accepted.
        self._n_accepted = 1.5
        self._n_rejected = 0.5
        self._n_steps = 0
        self._all_accepted = True
        self._n_perfect_drafts = 0
        # The key is the number of sequences and the length of their drafts.
        self._timings = defaultdict[tuple[int, int], deque[_Timing]](lambda: deque(maxlen=_N_SAMPLES))
        self._seconds_per_pass = deque[float](maxlen=_N_SAMPLES)
        self._probe_budget = 0.0  # This is in seconds.
        self._is_probing = False

    def length(self, n_sequences: int) -> int:
        """Return how many tokens to guess for each of `n_sequences` in the next step."""
        self._is_probing = False
        if self._is_doubling:
            n_rows = (_FIRST_LENGTH + 1) << self._n_perfect_drafts
            return min(n_rows - 1, self._max_length)
        measured = self._measured_seconds(n_sequences)
        if not measured:
            return min(_FIRST_LENGTH, self._max_length) if self._chance > 0.5 else 0
        best = max(self._lengths, key=lambda length: self._tokens_per_second(measured, length))
        if best:
            return best
        probe_cost = self._step_seconds(measured, 1) - self._step_seconds(measured, 0)
        self._is_probing = self._probe_budget >= probe_cost
        return 1 if self._is_probing else 0

    def costs(self, n_sequences: int) -> DraftCosts | None:
        """Return the costs of the step for which `length` was just called, or None if that length is to be kept."""
        measured = self._measured_seconds(n_sequences)
        if not measured or self._is_probing or self._is_doubling:
            return None
        rate = max(self._tokens_per_second(measured, length) for length in self._lengths)
        # Each sequence bears its share of the batch, and all of them wait while one's draft is made.
        seconds = [_verify_seconds(measured, length) / n_sequences for length in range(self._max_length + 1)]
        return DraftCosts(rate * n_sequences, seconds, self._chance)

    def record_acceptance(self, n_drafted: int, n_accepted: int) -> None:
        """Record how much of one sequence's draft was accepted."""
        if not n_drafted:
            return
        self._n_accepted = self._n_accepted * _DECAY + n_accepted
        self._n_rejected *= _DECAY
        if n_accepted < n_drafted:
            self._n_rejected += 1  # Verification stops at the first wrong guess.
            self._all_accepted = False
        else:
            self._is_probing = False  # A probe that was right has cost nothing.
        if self._all_accepted:
            self._n_perfect_drafts += 1

    def record_step(self, lengths: Sequence[int], draft_seconds: float, verify_seconds: float) -> None:
        """Record the times of a step that had drafts of these lengths, and no prefill."""
        self._n_steps += 1
        n_sequences = len(lengths)
        if any(lengths):
            self._seconds_per_pass.append(draft_seconds / self._n_passes(max(lengths)))
        if self._is_probing:
            plain_seconds = self._measured_seconds(n_sequences).get(0, 0)
            self._probe_budget -= max(draft_seconds + verify_seconds - plain_seconds, 0)
        self._probe_budget += _PROBE_SHARE * verify_seconds
        self._probe_budget = min(self._probe_budget, _MAX_PROBE_BUDGET_STEPS * verify_seconds)
        mean_length = ceil(sum(lengths) / n_sequences)
        self._timings[n_sequences, mean_length].append(_Timing(self._n_steps, verify_seconds))

    @property
    def _is_doubling(self) -> bool:
        return self._all_accepted and self._n_perfect_drafts < _N_DOUBLING_DRAFTS

    @property
    def _chance(self) -> float:
        """The chance that a guess is accepted, if those before it are."""
        return self._n_accepted / (self._n_accepted + self._n_rejected)

    def _tokens_per_second(self, measured: dict[int, float], length: int) -> float:
        # A step yields one token for sure, and each guess only if it and all guesses before it are accepted.
        chance = self._chance
        expected_tokens = sum(chance**count for count in range(length + 1))
        return expected_tokens / self._step_seconds(measured, length)

    def _measured_seconds(self, n_sequences: int) -> dict[int, float]:
        """Return the model's time for each draft length that was timed recently with `n_sequences`."""
        measured = {}
        for (count, length), timings in self._timings.items():
            is_fresh = self._n_steps - timings[-1].step < _FRESH_STEPS
            # A length's first step includes building its graph, so two samples are needed.
            if count == n_sequences and len(timings) > 1 and is_fresh:
                measured[length] = min(timing.seconds for timing in timings)
        return measured

    def _step_seconds(self, measured: dict[int, float], length: int) -> float:
        """Estimate the time to draft `length` tokens and verify them."""
        seconds_per_pass = min(self._seconds_per_pass) if len(self._seconds_per_pass) > 1 else 0
        return _verify_seconds(measured, length) + self._n_passes(length) * seconds_per_pass

    def _n_passes(self, length: int) -> int:
        """Return how often the drafter runs for a draft of `length`."""
        return min(length, 1) if self._guesses_at_once else length


def _verify_seconds(measured: dict[int, float], length: int) -> float:
    """Return the model's time for drafts of `length`, or an estimate if that is not among the `measured` ones."""
    estimate = measured.get(length) or max(_extrapolate(seconds, timed, length) for timed, seconds in measured.items())
    # A shorter draft takes no longer, whatever a noisy moment has made of its time.
    return min([estimate, *(seconds for timed, seconds in measured.items() if timed > length)])


def _extrapolate(seconds: float, timed_length: int, length: int) -> float:
    """Return an optimistic time for drafts of `length`, from the `seconds` that were measured at `timed_length`."""
    if timed_length < length:
        return seconds * (1 + _COST_PER_TOKEN * (length - timed_length))
    return seconds / (1 + _SAVING_PER_TOKEN * (timed_length - length))
