"""One request's answers on their way from the scheduler's thread to the client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial

from starlette.types import Receive

from syclama.llm.answer import Answer, Delta
from syclama.server.errors import HttpError
from syclama.server.worker import Worker

_LOOK_SECONDS = 0.25


class Mailbox:
    """Gathers a step's deltas, and wakes the event loop once for all of them."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self._loop = worker, asyncio.get_running_loop()
        self._letters = deque[tuple[asyncio.Queue[Delta], Delta]]()
        worker.after_step = lambda: self._letters and self._loop.call_soon_threadsafe(self._deliver)

    def post(self, queue: asyncio.Queue[Delta], delta: Delta) -> None:
        self._letters.append((queue, delta))

    def _deliver(self) -> None:
        while self._letters:
            queue, delta = self._letters.popleft()
            self.worker.n_unfinished -= delta.finish is not None
            queue.put_nowait(delta)


class Exchange:
    def __init__(
        self, mailbox: Mailbox, answers: Sequence[Answer], receive: Receive, is_admitted: bool = False
    ) -> None:
        self.sequences, self._queue = [answer.sequence for answer in answers], asyncio.Queue[Delta]()
        for index, answer in enumerate(answers):
            answer.connect(index, partial(mailbox.post, self._queue))
        mailbox.worker.submit(self.sequences, is_admitted)
        self._watcher = asyncio.create_task(self._watch(receive))

    async def _watch(self, receive: Receive) -> None:
        """A client may leave while nothing is being sent to it."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            for sequence in self.sequences:
                sequence.requested_finish = "cancelled"

    async def _next(self) -> Delta | None:
        if not self._queue.empty():
            return self._queue.get_nowait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                return await self._queue.get()
        return None

    async def deltas(self) -> AsyncIterator[Delta | None]:
        """None whenever nothing has come for a moment."""
        unfinished = len(self.sequences)
        try:
            while unfinished:
                if delta := await self._next():
                    if error := self.sequences[delta.choice].error:
                        raise HttpError.of(error)
                    if delta.finish == "cancelled":
                        raise HttpError(499, "the client has gone")
                    unfinished -= delta.finish is not None
                yield delta
        finally:
            self._watcher.cancel()
