"""The one thread that uses the device."""

import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence

from syclama.generation import Job, Scheduler
from syclama.server.errors import Refusal


class Worker:
    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self.scheduler, self._limit = scheduler, scheduler.engine.layout.settings.n_slots + max_queue
        self._arrived, self._wake = deque[Job](), threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._stopping = False
        self.n_unfinished = 0  # only the event loop touches it
        self.after_step: Callable[[], object] = lambda: None
        self.pages = self._count_pages()

    def check_room(self, n_jobs: int = 1) -> None:
        if self._stopping:
            raise Refusal(503, "the server is shutting down")
        if n_jobs > self._limit:
            raise Refusal(400, f"the server takes {self._limit} answers at a time, and this request has {n_jobs}", "n")
        if self.n_unfinished + n_jobs > self._limit:
            raise Refusal(429, f"the queue is full: {self.n_unfinished} answers are under way; try again shortly")

    def submit(self, jobs: Sequence[Job]) -> None:
        self.check_room(len(jobs))
        self.n_unfinished += len(jobs)
        self._arrived.extend(jobs)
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
        running, tables = [job.seq for job in self.scheduler.running], self.scheduler.engine.tables.values()

        def held_by(sequences: list[object]) -> int:
            return sum(len({p for seq in sequences if seq in t.sequences for p in t[seq].pages}) for t in tables)

        active = held_by([*running])
        cached = held_by([*running, *self.scheduler.prefixes.kept]) - active
        return {"active": active, "cached": cached, "free": sum(table.free_pages for table in tables)}

    def _run(self) -> None:
        scheduler, shape = self.scheduler, None
        while not self._stopping:
            self._wake.clear()
            while self._arrived:
                scheduler.waiting.append(self._arrived.popleft())
            if not scheduler.busy:
                self._wake.wait(0.2)
                continue
            try:
                scheduler.step()
            except Exception as error:  # a fault of ours must not leave clients waiting
                traceback.print_exc()
                for job in list(scheduler.running or scheduler.waiting):
                    scheduler.fail(job, error)
            # Counting takes as long as a small model's step, so it waits for a change.
            now = (
                [*scheduler.running],
                [*scheduler.prefixes.kept],
                [t.free_pages for t in scheduler.engine.tables.values()],
            )
            if now != shape:
                shape, self.pages = now, self._count_pages()
            self.after_step()
        scheduler.waiting.extend(self._arrived)
        for job in [*scheduler.running, *scheduler.waiting]:
            scheduler.fail(job, Refusal(503, "the server is shutting down"))
        self.after_step()
