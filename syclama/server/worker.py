"""The thread that takes the engine's steps, so that the event loop never waits for the device."""

import threading
import traceback
from collections import abc
from collections.abc import Callable

from syclama.generation import Sequence
from syclama.llm.engine import Engine
from syclama.server.errors import HttpError


class Worker:
    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        self._wake = threading.Event()
        self._limit = engine.memory_plan.settings.n_slots + max_queue
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._stopping = False
        self.n_unfinished = 0  # only the event loop touches it
        self.after_step: Callable[[], object] = lambda: None
        self.pages = engine.count_pages()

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
        self.engine.add(sequences)
        self._wake.set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End every job, after the step that is running. A signal handler may call it."""
        self._stopping = True

    def join(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            if not self.engine.is_busy:
                self._wake.wait(0.2)
                continue
            try:
                self.engine.step()
            except Exception:  # its jobs have been told
                traceback.print_exc()
            self.pages = self.engine.count_pages()
            self.after_step()
        self.engine.abort(HttpError(503, "the server is shutting down"))
        self.after_step()
