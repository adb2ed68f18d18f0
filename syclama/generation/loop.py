"""Shares one `EngineCore` among any number of threads.

The loop has no thread of its own. A thread that waits for its sequences takes the steps, for everybody's sequences.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial

from syclama.generation.core import EngineCore
from syclama.generation.drafter import Drafter
from syclama.generation.sequence import Sequence
from syclama.interrupts import uninterrupted
from syclama.runtime.encoder import EncoderRunner
from syclama.runtime.executor import ModelExecutor

# A cancellation waits no longer than this. The garbage collector may cancel a stream while its thread holds a lock
# that the cancellation needs.
_CANCEL_SECONDS = 2


class Loop:
    """Threads take turns with the core. Ctrl-C never cuts a turn short: it is raised when the turn is over."""

    def __init__(
        self,
        executor: ModelExecutor,
        drafter: Drafter | None = None,
        host_bytes: int = 0,
        encoder: EncoderRunner | None = None,
    ) -> None:
        """Prefixes that are evicted from the device may use `host_bytes` of host memory. Images need an `encoder`."""
        self.core = EngineCore(executor, drafter, host_bytes, encoder=encoder)
        self._arrived = deque[Sequence]()  # The next turn adds these to the core.
        self._turn = threading.Condition()
        self._is_turn_taken = False
        self._n_turns = 0
        self._has_cancellations = False
        self._closing_error: Exception | None = None

    @property
    def busy(self) -> bool:
        return bool(self._arrived) or self.core.busy

    @property
    def running(self) -> list[Sequence]:
        """The sequences that have a slot."""
        return list(self.core.scheduler.running)

    @property
    def counters(self) -> Counter[str]:
        """The totals of prompt, cached, generated, drafted and accepted tokens, of preemptions and of encoded tiles."""
        return self.core.counters

    def submit(self, sequences: Iterable[Sequence]) -> None:
        """Add the sequences of one request. They form one group, which the scheduler gives one fair share."""
        sequences = list(sequences)
        for sequence in sequences:
            sequence.group = sequences[0].group
        self._arrived.extend(sequences)

    def step_unless(self, done: Callable[[], object]) -> bool:
        """Return False if `done()` is true. Otherwise take one step, or wait for another thread's, and return True."""
        n_turns = self._n_turns
        if done():
            return False

        def step() -> None:
            self._in_turn(self._step, unless=lambda: self._n_turns != n_turns)
            self._finish_cancelled()

        uninterrupted(step)
        return True

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Finish `sequences` now, or after the step that is running.

        It does not wait for that step, since a stream's generator may be collected in the midst of it.
        """
        uninterrupted(partial(self._cancel, list(sequences)), _CANCEL_SECONDS)

    def close(self, error: Exception, then: Callable[[], None] = lambda: None) -> None:
        """Make unfinished and later sequences fail with `error`. `then` runs while no other thread uses the core."""
        self._closing_error = error

        def action() -> None:
            self._fail_all(error)
            then()

        uninterrupted(partial(self._in_turn, action, unless=lambda: False))

    def _in_turn(self, action: Callable[[], None], unless: Callable[[], object]) -> bool:
        """Wait until no other thread uses the core, and run `action`. Return False if `unless()` became true first."""
        with self._turn:
            self._turn.wait_for(lambda: unless() or not self._is_turn_taken)
            if unless():
                return False
            self._is_turn_taken = True
        try:
            while self._arrived:
                self.core.add(self._arrived.popleft())
            action()
            return True
        finally:
            with self._turn:
                self._is_turn_taken = False
                self._n_turns += 1
                self._turn.notify_all()

    def _step(self) -> None:
        if self._closing_error:
            self._fail_all(self._closing_error)
            return
        try:
            self.core.step()
        except Exception as error:
            # A bug must not leave other threads waiting. If nothing was running, it came from starting a sequence.
            for sequence in self.running or self.core.unfinished:
                self.core.fail(sequence, error)
            raise

    def _cancel(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.requested_finish = "cancelled"
        self._has_cancellations = True
        self._finish_cancelled()

    def _finish_cancelled(self) -> None:
        """Finish the cancelled sequences. If another thread has the turn, that thread does it afterwards."""

        def finish() -> None:
            self._has_cancellations = False
            self.core.finish_cancelled()

        while self._has_cancellations:
            if not self._in_turn(finish, unless=lambda: self._is_turn_taken):
                return

    def _fail_all(self, error: Exception) -> None:
        for sequence in self.core.unfinished:
            self.core.fail(sequence, error)
