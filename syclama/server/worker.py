"""Steps the engine in a thread of its own, so that the event loop never waits for the device."""

import threading
import traceback
from collections import abc
from collections.abc import Callable

from syclama.generation import Sequence
from syclama.llm.engine import Engine
from syclama.server.errors import HttpError

# `stop` only sets a flag, so an idle thread looks at it this often.
_IDLE_POLL_SECONDS = 0.2
_SHUTTING_DOWN = "the server is shutting down"


class Worker:
    """Owns the engine's thread, and limits how many sequences may be running or waiting."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine = engine
        # This counts the sequences that are running or waiting. Only the event loop touches it, and lowers it as it
        # delivers each sequence's last delta.
        self.n_unfinished = 0
        # The engine's thread calls this after each step.
        self.after_step: Callable[[], object] = lambda: None
        # The KV cache's pages are counted between steps, so that other threads can report them at any time.
        self.pages = engine.count_pages()
        self._capacity = engine.memory_plan.settings.n_slots + max_queue
        self._has_work = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    def check_capacity(self, n_sequences: int = 1) -> None:
        """Raise the HTTP error that a request with this many sequences would get now, if any."""
        self._check_running()
        if n_sequences > self._capacity:
            message = f"the server takes {self._capacity} answers at a time, and this request has {n_sequences}"
            raise HttpError(400, message, "n")
        if self.n_unfinished + n_sequences > self._capacity:
            raise HttpError(429, f"the queue is full: {self.n_unfinished} answers are under way; try again shortly")

    def submit(self, sequences: abc.Sequence[Sequence], is_admitted: bool = False) -> None:
        """Queue sequences. If their request `is_admitted` already, they are taken even when the queue is full."""
        if is_admitted:
            self._check_running()
        else:
            self.check_capacity(len(sequences))
        self.n_unfinished += len(sequences)
        self.engine.add(sequences)
        self._has_work.set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail every sequence, after the step that is running. A signal handler may call this."""
        self._is_stopping = True

    def join(self) -> None:
        self.stop()
        self._thread.join()

    def _check_running(self) -> None:
        if self._is_stopping:
            raise HttpError(503, _SHUTTING_DOWN)

    def _run(self) -> None:
        while not self._is_stopping:
            self._has_work.clear()
            if not self.engine.is_busy:
                self._has_work.wait(_IDLE_POLL_SECONDS)
                continue
            try:
                self.engine.step()
            except Exception:
                # The engine has already failed the sequences of this step, so the others can go on.
                traceback.print_exc()
            self.pages = self.engine.count_pages()
            self.after_step()
        self.engine.abort(HttpError(503, _SHUTTING_DOWN))
        self.after_step()
