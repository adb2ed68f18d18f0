"""Running a scheduler for any number of threads. It has none of its own: one that waits for a job takes the steps."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from syclama.generation.scheduler import Scheduler
from syclama.generation.sequence import FinishReason, Sequence
from syclama.interrupts import uninterrupted

# The garbage collector may cancel a stream while its thread holds a lock that the cancellation needs.
_CANCEL_SECONDS = 2


class Loop:
    """Threads take turns with the scheduler. Ctrl-C never cuts a turn short: it is raised when the turn is over."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._arrived = deque[Sequence]()
        self._turn = threading.Condition()
        self._is_taken = False
        self._n_turns = 0
        self._has_cancelled_jobs = False
        self._closed: Exception | None = None

    @property
    def busy(self) -> bool:
        return bool(self._arrived) or self.scheduler.busy

    def submit(self, sequences: Iterable[Sequence]) -> None:
        """Add the jobs of one request. They join the first one's group, and so have one share between them."""
        sequences = list(sequences)
        for sequence in sequences:
            sequence.group = sequences[0].group
        self._arrived.extend(sequences)

    def _in_turn(self, action: Callable[[], None], unless: Callable[[], object]) -> bool:
        """Run `action` while no other thread uses the scheduler, `unless` that holds first. Returns whether it ran."""
        with self._turn:
            self._turn.wait_for(lambda: unless() or not self._is_taken)
            if unless():
                return False
            self._is_taken = True
        try:
            while self._arrived:
                self.scheduler.waiting.append(self._arrived.popleft())
            action()
            return True
        finally:
            with self._turn:
                self._is_taken = False
                self._n_turns += 1
                self._turn.notify_all()

    def _step(self) -> None:
        if self._closed:
            return self._fail_all(self._closed)
        try:
            self.scheduler.step()
        except Exception as error:  # A fault of ours must not leave other threads waiting.
            for sequence in list(self.scheduler.running or self.scheduler.waiting):
                self.scheduler.fail(sequence, error)
            raise

    def step_unless(self, done: Callable[[], object]) -> bool:
        """Return False if `done` holds. Otherwise take a step for all jobs, or wait for another thread's."""
        n_turns = self._n_turns
        if done():
            return False

        def step() -> None:
            self._in_turn(self._step, unless=lambda: self._n_turns != n_turns)
            self._end_cancelled_jobs()

        uninterrupted(step)
        return True

    def cancel(self, sequences: Iterable[Sequence], finish_reason: FinishReason = "cancelled") -> None:
        """End `sequences` now, or after the step that is running.

        It does not wait for that step, since a generator may be collected in the midst of it.
        """
        uninterrupted(partial(self._cancel, list(sequences), finish_reason), _CANCEL_SECONDS)

    def _cancel(self, sequences: list[Sequence], finish_reason: FinishReason) -> None:
        for sequence in sequences:
            sequence.requested_finish = finish_reason
        self._has_cancelled_jobs = True
        self._end_cancelled_jobs()

    def _end_cancelled_jobs(self) -> None:
        """If another thread has the turn, that thread comes here afterwards."""

        def end() -> None:
            self._has_cancelled_jobs = False
            self.scheduler.end_those_asked()

        while self._has_cancelled_jobs:
            if not self._in_turn(end, unless=lambda: self._is_taken):
                return

    def _fail_all(self, error: Exception) -> None:
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.fail(sequence, error)

    def close(self, error: Exception, then: Callable[[], None] = lambda: None) -> None:
        """Unfinished and later jobs fail with `error`. `then` has the scheduler to itself."""
        self._closed = error

        def action() -> None:
            self._fail_all(error)
            then()

        uninterrupted(partial(self._in_turn, action, unless=lambda: False))
