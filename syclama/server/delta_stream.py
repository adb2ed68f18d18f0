"""Carries generated output from the engine's thread to the coroutine that answers the client.

An `Answer` is one generated choice of a request, and a `Delta` is what is new in an answer since its last delta.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from functools import partial

from starlette.types import Receive

from syclama.llm.answer import Answer, Delta
from syclama.server.errors import HttpError
from syclama.server.worker import Worker

_IDLE_SECONDS = 0.25


class DeltaDispatcher:
    """Collects the deltas of one engine step, and wakes the event loop once to deliver all of them."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._loop = asyncio.get_running_loop()
        self._pending = deque[tuple[asyncio.Queue[Delta], Delta]]()
        worker.after_step = self._wake_event_loop

    def post(self, queue: asyncio.Queue[Delta], delta: Delta) -> None:
        """Have a delta put in `queue` after this step. The engine's thread calls this, and must not touch the queue."""
        self._pending.append((queue, delta))

    def _wake_event_loop(self) -> None:
        if self._pending:
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        while self._pending:
            queue, delta = self._pending.popleft()
            if delta.finish is not None:
                # This frees the sequence's place in the server's queue.
                self.worker.n_unfinished -= 1
            queue.put_nowait(delta)


class DeltaStream:
    """Submits one request's answers to the engine, yields their deltas, and cancels them if the client leaves."""

    def __init__(
        self, dispatcher: DeltaDispatcher, answers: Sequence[Answer], receive: Receive, is_admitted: bool = False
    ) -> None:
        """A request that `is_admitted` has passed the queue's limit before, and now brings further sequences."""
        self.sequences = [answer.sequence for answer in answers]
        self._queue = asyncio.Queue[Delta]()
        for choice, answer in enumerate(answers):
            answer.connect(choice, partial(dispatcher.post, self._queue))
        dispatcher.worker.submit(self.sequences, is_admitted)
        self._disconnect_watcher = asyncio.create_task(self._cancel_on_disconnect(receive))

    async def deltas(self) -> AsyncGenerator[Delta | None, None]:
        """Yield deltas until every answer has finished, and None whenever nothing has come for a moment."""
        n_unfinished = len(self.sequences)
        try:
            while n_unfinished:
                delta = await self._next_delta()
                if delta:
                    if error := self.sequences[delta.choice].error:
                        raise HttpError.from_exception(error)
                    if delta.finish == "cancelled":
                        raise HttpError(499, "the client has gone")
                    if delta.finish is not None:
                        n_unfinished -= 1
                yield delta
        finally:
            self._disconnect_watcher.cancel()

    async def _next_delta(self) -> Delta | None:
        if not self._queue.empty():
            return self._queue.get_nowait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_SECONDS):
                return await self._queue.get()
        return None

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        """Cancel the sequences when the client leaves, even during a silence, or when this task is cancelled."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            for sequence in self.sequences:
                sequence.requested_finish = "cancelled"
