"""A device's second queue, on which copies from host memory run while the first queue runs kernels.

This is the one place that orders the two queues. Both rules are kept by events on the device, so the host never waits:

- A copy starts only after all that the first queue was given before it. So it overwrites nothing that is still read.
- `acquire` makes the first queue's later work start after the copies into a buffer. So no kernel reads them early.

Both queues are in order, and an event only ever waits for an older one. So work that Ctrl-C or a failure leaves half
queued runs to its end, and needs no cleaning up.

A copy from a mapped file is the exception, since the host must read the file. A thread does that and queues the copy,
beside the caller, who goes on to queue kernels. `acquire` waits for that thread.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sycl_backend.bounce import BOUNCE_BYTES, BounceBuffers
from sycl_backend.commands import Commands, Event
from sycl_backend.memory import Buffer, MappedBuffer, Pointer


class Copy(NamedTuple):
    """`source` is host memory. The link runs at full speed only if it comes from `Device.allocate_pinned`."""

    target: Pointer
    source: Pointer
    nbytes: int


def _has_ended(event: Event | None) -> bool:
    if event and not event.is_complete():
        return False
    if event:
        event.wait()  # It returns at once. OpenCL promises that a command's writes are seen only after a wait.
    return True


class CopyQueue:
    """Orders the copies of `commands` against the work of `main`, which is the device's first queue."""

    def __init__(
        self,
        commands: Commands,
        main: Commands,
        lock: AbstractContextManager[Any],
        retain: Callable[[Event, Any], None],
        pinned_buffer: Callable[[int], Buffer],
    ) -> None:
        """`retain` tells the device of work on its first queue, so that its own waits include that work."""
        self._retain = retain
        self.commands = commands
        self._main = main
        self._lock = lock
        self._last_copy_into = WeakKeyDictionary[Buffer, Event]()
        self._running: deque[tuple[Event, Copy]] = deque()  # These keep their memory alive.
        self._pinned_buffer = pinned_buffer
        self._thread = ThreadPoolExecutor(1, "syclama-copies")  # It starts with its first job.
        self._jobs: deque[tuple[Future[Event | None], set[Buffer]]] = (
            deque()
        )  # Each is listed with the buffers that it fills.

    @cached_property
    def _bounce(self) -> BounceBuffers:
        return BounceBuffers(self.commands, self._pinned_buffer(BOUNCE_BYTES))

    def start(self, copies: Sequence[Copy]) -> Callable[[], bool]:
        """Queue `copies`. They run after the first queue's earlier work, and beside its later work.

        Return a function that tells whether they have ended. Once it has said so, kernels need no `acquire`.
        """
        with self._lock:
            self.release_completed()
            earlier_work = [self._main.mark()]
            # While the thread has jobs, all copies go through it, so that they stay in order.
            if self._jobs or any(isinstance(copy.source.buffer, MappedBuffer) for copy in copies):
                job = self._thread.submit(self._queue, list(copies), earlier_work)
                self._jobs.append((job, {copy.target.buffer for copy in copies}))
                return lambda: job.done() and _has_ended(job.result())
            return partial(_has_ended, self._queue(copies, earlier_work))

    def _queue(self, copies: Sequence[Copy], earlier_work: Sequence[Event]) -> Event | None:
        """Return the last copy's event. The thread calls this without the lock, which its waiting caller may hold."""
        event = None
        for copy in copies:
            event = None
            try:
                if isinstance(copy.source.buffer, MappedBuffer):
                    self._bounce.copy(*copy, after=earlier_work)
                else:
                    event = self.commands.copy(*copy, after=earlier_work)
            finally:
                # Ctrl-C may come after the driver has taken the copy, and before its event is known.
                event = event or self.commands.mark()
                self._running.append((event, copy))
                self._last_copy_into[copy.target.buffer] = event
        return event

    def _finish_job(self) -> None:
        """Wait until the thread's oldest job has queued its copies, and raise if it failed."""
        job, _ = self._jobs[0]
        job.exception()  # Ctrl-C here leaves the job listed.
        self._jobs.popleft()
        job.result()

    def acquire(self, buffers: Iterable[Buffer]) -> None:
        """Make the first queue's later work start after all copies into `buffers` that have been queued."""
        with self._lock:
            buffers = set(buffers)
            while any(targets & buffers for _, targets in self._jobs):
                self._finish_job()
            events = [self._last_copy_into[buffer] for buffer in buffers if buffer in self._last_copy_into]
            if events:
                self._retain(self._main.wait_on_device(events), None)

    def release_completed(self) -> None:
        """Let go of the memory of the copies that have ended, and raise if any of them failed."""
        with self._lock:
            while self._jobs and self._jobs[0][0].done():
                self._finish_job()
            while self._running and self._running[0][0].is_complete():
                self._running.popleft()

    def trim(self) -> None:
        """Wait for all copies, and free the pinned memory that they pass through."""
        with self._lock:
            self.wait()
            vars(self).pop("_bounce", None)

    def wait(self) -> None:
        """Make the host wait for all copies."""
        with self._lock:
            while self._jobs:
                self._finish_job()
            while self._running:
                self._running[0][0].wait()
                self._running.popleft()
