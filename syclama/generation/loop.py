"""Running a scheduler for any number of threads. It has none of its own: one that waits for a job takes the steps."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from syclama.generation.job import Ending, Job
from syclama.generation.scheduler import Scheduler


class Loop:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._arrived = deque[Job]()
        self._turn, self._taken = threading.Condition(), False
        self._closed: Exception | None = None

    @property
    def busy(self) -> bool:
        return bool(self._arrived) or self.scheduler.busy

    def submit(self, jobs: Iterable[Job]) -> None:
        self._arrived.extend(jobs)

    def _in_turn(self, action: Callable[[], None], unless: Callable[[], object]) -> bool:
        """Run `action` while no other thread uses the scheduler, `unless` that holds first. Returns whether it ran."""
        mine = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: unless() or not self._taken)
                if unless():
                    return False
                mine = self._taken = True
            while self._arrived:
                self.scheduler.waiting.append(self._arrived.popleft())
            action()
            return True
        finally:
            if mine:
                with self._turn:
                    self._taken = False
                    self._turn.notify_all()

    def _step(self) -> None:
        if self._closed:
            return self._fail_all(self._closed)
        try:
            self.scheduler.step()
        except Exception as error:  # a fault of ours must not leave other threads waiting
            for job in list(self.scheduler.running or self.scheduler.waiting):
                self.scheduler.fail(job, error)
            raise

    def step_unless(self, done: Callable[[], object]) -> bool:
        """Take a step for all jobs, or return False once `done` holds, which another thread's steps may bring about."""
        return self._in_turn(self._step, done)

    def cancel(self, jobs: Iterable[Job], ending: Ending = "cancelled") -> None:
        """It never waits, since a generator may be collected in the midst of a step. The next step then ends them."""
        for job in jobs:
            job.asked_to_end = ending
        self._in_turn(self.scheduler.end_those_asked, lambda: self._taken)

    def _fail_all(self, error: Exception) -> None:
        for job in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.fail(job, error)

    def close(self, error: Exception, then: Callable[[], None] = lambda: None) -> None:
        """Unfinished and later jobs fail with `error`. `then` has the scheduler to itself."""

        def action() -> None:
            self._closed = error
            self._fail_all(error)
            then()

        self._in_turn(action, lambda: False)
