"""One request's answers on their way from the scheduler's thread to the client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial

from starlette.types import Receive

from sycl_backend import Error
from syclama.llm.answer import Answer, Delta
from syclama.server.errors import Refusal
from syclama.server.worker import Worker


class Mailbox:
    """Gathers a step's deltas, and wakes the event loop once for all of them."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self._loop = worker, asyncio.get_running_loop()
        self._letters = deque[tuple[asyncio.Queue[Delta], Delta]]()
        worker.after_step = lambda: self._letters and self._loop.call_soon_threadsafe(self._deliver)

    def post(self, queue: asyncio.Queue[Delta], delta: Delta) -> None:
        if delta.parts or delta.scores or delta.finish:
            self._letters.append((queue, delta))

    def _deliver(self) -> None:
        while self._letters:
            queue, delta = self._letters.popleft()
            self.worker.n_unfinished -= delta.finish is not None
            queue.put_nowait(delta)


class Exchange:
    def __init__(self, mailbox: Mailbox, answers: Sequence[Answer], receive: Receive) -> None:
        self.jobs, self._queue = [answer.job for answer in answers], asyncio.Queue[Delta]()
        for index, answer in enumerate(answers):
            answer.connect(index, partial(mailbox.post, self._queue))
        mailbox.worker.submit(self.jobs)
        self._watcher = asyncio.create_task(self._watch(receive))

    async def _watch(self, receive: Receive) -> None:
        """A client may leave while nothing is being sent to it."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            for job in self.jobs:
                job.asked_to_end = "cancelled"

    async def deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self.jobs)
        try:
            while unfinished:
                delta = await self._queue.get()
                if error := self.jobs[delta.choice].error:
                    raise error if isinstance(error, Refusal) else _refusal(error)
                if delta.finish == "cancelled":
                    raise Refusal(499, "the client has gone")
                unfinished -= delta.finish is not None
                yield delta
        finally:
            self._watcher.cancel()


def _refusal(error: Exception) -> Refusal:
    return Refusal(400, str(error)) if isinstance(error, Error) else Refusal(500, "the server failed; its log says how")
