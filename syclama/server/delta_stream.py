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
from syclama.llm.engine_thread import Dispatcher
from syclama.server.bodies import MAX_CHOICES
from syclama.server.errors import HttpError
from syclama.server.worker import Worker

_IDLE_SECONDS = 0.25


class DeltaDispatcher(Dispatcher):
    """Delivers deltas, and frees a sequence's place in the server's queue with its last one."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self.worker = worker

    def _deliver(self, queue: asyncio.Queue[Delta], delta: Delta) -> None:
        if delta.finish is not None:
            self.worker.n_unfinished -= 1
        super()._deliver(queue, delta)


class DeltaStream:
    """Submits one request's answers to the engine, yields their deltas, and cancels them if the client leaves.

    A request with many prompts takes only a few places in the server's queue. Each answer that ends lets the next in.
    """

    def __init__(
        self, dispatcher: DeltaDispatcher, answers: Sequence[Answer], receive: Receive, is_admitted: bool = False
    ) -> None:
        """A request that `is_admitted` has passed the queue's limit before, and now brings further sequences."""
        self.sequences = [answer.sequence for answer in answers]
        self._queue = asyncio.Queue[Delta]()
        for choice, answer in enumerate(answers):
            answer.connect(choice, partial(dispatcher.post, self._queue))
        self._worker = dispatcher.worker
        n_places = max(MAX_CHOICES, self._worker.engine.memory_plan.settings.n_slots)
        self._worker.submit(self.sequences[:n_places], is_admitted)
        self._held_back = deque(self.sequences[n_places:])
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
                        self._submit_next()
                yield delta
        finally:
            self._disconnect_watcher.cancel()

    def _submit_next(self) -> None:
        if self._held_back:
            sequence = self._held_back.popleft()
            sequence.group = self.sequences[0].group  # The request still gets only one share of each batch.
            self._worker.submit([sequence], is_admitted=True)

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
