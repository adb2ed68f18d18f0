"""The thread that takes the loop's steps, so that the event loop never waits for the device."""

import threading
import traceback
from collections import abc
from collections.abc import Callable

from syclama.generation import Loop, Sequence
from syclama.server.errors import HttpError


class Worker:
    def __init__(self, loop: Loop, max_queue: int) -> None:
        self._loop, self.scheduler, self._wake = loop, loop.scheduler, threading.Event()
        self._limit = self.scheduler.executor.memory_plan.settings.n_slots + max_queue
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._stopping = False
        self.n_unfinished = 0  # only the event loop touches it
        self.after_step: Callable[[], object] = lambda: None
        self.pages = self._count_pages()

    def check_room(self, n_sequences: int = 1) -> None:
        if self._stopping:
            raise HttpError(503, "the server is shutting down")
        if n_sequences > self._limit:
            raise HttpError(
                400, f"the server takes {self._limit} answers at a time, and this request has {n_sequences}", "n"
            )
        if self.n_unfinished + n_sequences > self._limit:
            raise HttpError(429, f"the queue is full: {self.n_unfinished} answers are under way; try again shortly")

    def submit(self, sequences: abc.Sequence[Sequence], is_admitted: bool = False) -> None:
        """A request that `is_admitted` has had its turn in the queue, and brings further jobs."""
        self.check_room(-self.n_unfinished if is_admitted else len(sequences))
        self.n_unfinished += len(sequences)
        self._loop.submit(sequences)
        self._wake.set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End every job, after the step that is running. A signal handler may call it."""
        self._stopping = True

    def join(self) -> None:
        self.stop()
        self._thread.join()

    def _count_pages(self) -> dict[str, int]:
        running, executor = [sequence.seq_id for sequence in self.scheduler.running], self.scheduler.executor
        active, both = executor.pages(running), executor.pages([*running, *self.scheduler.prefixes.kept])
        return {"active": active["held"], "cached": both["held"] - active["held"], "free": both["free"]}

    def _run(self) -> None:
        scheduler, shape = self.scheduler, None
        while not self._stopping:
            self._wake.clear()
            if not self._loop.busy:
                self._wake.wait(0.2)
                continue
            try:
                self._loop.step_unless(lambda: False)
            except Exception:  # its jobs have been told
                traceback.print_exc()
            # Counting takes as long as a small model's step, so it waits for a change.
            if (now := ([*scheduler.running], [*scheduler.prefixes.kept], scheduler.executor.pages())) != shape:
                shape, self.pages = now, self._count_pages()
            self.after_step()
        self._loop.close(HttpError(503, "the server is shutting down"))
        self.after_step()
