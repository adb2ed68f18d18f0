"""The server's queue, in front of the thread that steps the engine."""

from collections import abc

from syclama.generation import Sequence
from syclama.llm.engine import Engine
from syclama.llm.engine_thread import EngineThread
from syclama.server.errors import HttpError

_SHUTTING_DOWN = "the server is shutting down"


class Worker(EngineThread):
    """Owns the engine's thread, and limits how many sequences may be running or waiting."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        super().__init__(engine, HttpError(503, _SHUTTING_DOWN))
        # This counts the sequences that are running or waiting. Only the event loop touches it, and lowers it as it
        # delivers each sequence's last delta.
        self.n_unfinished = 0
        # The KV cache's pages are counted between steps, so that other threads can report them at any time.
        self.pages = engine.count_pages()
        self._capacity = engine.memory_plan.settings.n_slots + max_queue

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
        self.add(sequences)

    def _check_running(self) -> None:
        if self._is_stopping:
            raise HttpError(503, _SHUTTING_DOWN)

    def _step(self) -> None:
        super()._step()
        self.pages = self.engine.count_pages()
