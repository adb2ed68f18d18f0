"""Joins an engine to asyncio, for the server and for `AsyncLLM`.

An `EngineThread` takes the steps, so that the event loop never waits for the device. A `Dispatcher` carries what each
step has made to the coroutines that wait for it.
"""

import asyncio
import threading
import traceback
from collections import abc, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from syclama.generation import Sequence
from syclama.llm.engine import Engine

# `stop` only sets a flag, so an idle thread looks at it this often.
_IDLE_POLL_SECONDS = 0.2

Item = TypeVar("Item")


class EngineThread:
    """Steps an engine for as long as it has sequences."""

    def __init__(self, engine: Engine, stopping_error: Exception) -> None:
        """The sequences that are unfinished when the thread stops fail with `stopping_error`."""
        self.engine = engine
        # The thread calls this after each step.
        self.after_step: Callable[[], object] = lambda: None
        self._stopping_error = stopping_error
        self._has_work = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    def add(self, sequences: abc.Sequence[Sequence]) -> None:
        """Queue the sequences of one request, without waiting."""
        self.engine.add(sequences)
        self._has_work.set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail every sequence, after the step that is running. A signal handler may call this."""
        self._is_stopping = True

    def join(self) -> None:
        self.stop()
        self._has_work.set()
        self._thread.join()

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception:
            # The engine has already failed the sequences of this step, so the others can go on.
            traceback.print_exc()

    def _run(self) -> None:
        while not self._is_stopping:
            self._has_work.clear()
            if not self.engine.is_busy:
                self._has_work.wait(_IDLE_POLL_SECONDS)
                continue
            self._step()
            self.after_step()
        self.engine.abort(self._stopping_error)
        self.after_step()


class Dispatcher:
    """Collects what one step has made, and wakes the running event loop once to deliver all of it."""

    def __init__(self, thread: EngineThread) -> None:
        self.loop = asyncio.get_running_loop()
        self._pending = deque[tuple[asyncio.Queue[Any], Any]]()
        thread.after_step = self._wake_event_loop

    def post(self, queue: asyncio.Queue[Item], item: Item) -> None:
        """Have `item` put in `queue` after this step. The engine's thread calls this, and must not touch the queue."""
        self._pending.append((queue, item))

    def _wake_event_loop(self) -> None:
        if self._pending:
            with suppress(RuntimeError):  # If the event loop is closed, nobody waits any more.
                self.loop.call_soon_threadsafe(self._deliver_pending)

    def _deliver_pending(self) -> None:
        while self._pending:
            self._deliver(*self._pending.popleft())

    def _deliver(self, queue: asyncio.Queue[Any], item: Any) -> None:
        queue.put_nowait(item)
