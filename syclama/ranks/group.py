"""Rank 0's hold on the other ranks."""

import atexit
import os
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from sycl_backend import Device, Error
from sycl_backend.oneccl import CollectiveError, Communicator
from syclama.ranks.wire import RankId, receive, send
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.memory_plan import MemoryPlan

_PATIENCE_SECONDS = 5


class RankGroup:
    def __init__(
        self, rank_id: RankId, connections: list[Connection], children: Sequence[subprocess.Popen[bytes]] = ()
    ) -> None:
        self.rank_id, self._connections, self._children = rank_id, connections, children
        self._answers, self._closing = queue.SimpleQueue[tuple[int, Any]](), threading.Lock()
        self.numbers = count()  # for models and engines
        self.dropped: list[int] = []  # of those, the ones that the others have yet to drop
        atexit.register(self.close)
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()
        self.communicator = Communicator(*rank_id)
        unique_id = self.communicator.unique_id()
        self.broadcast("join", unique_id.hex())
        self.communicator.join(unique_id)

    def _watch(self) -> None:
        """The main thread may be inside a collective that will never end, so a rank's death ends the process here."""
        while True:
            index = self._connections.index(wait(self._connections)[0])  # type: ignore[arg-type]
            match receive(self._connections[index]):
                case ["answer", answer]:
                    self._answers.put((index, answer))
                case ["error", message]:
                    return self._abort(f"rank {index + 1}: {message}")
                case _:
                    return self._abort(f"rank {index + 1} has died, so the other ranks have stopped")

    def _abort(self, message: str) -> None:
        if self._closing.acquire(blocking=False):
            self._dismiss()
            print(f"\nerror: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _dismiss(self) -> None:
        for connection in self._connections:
            with suppress(OSError):
                send(connection, "stop")
        for child in self._children:
            try:
                child.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()

    def close(self) -> None:
        if self._closing.acquire(blocking=False):
            self._dismiss()

    def await_verdict(self, error: Exception) -> NoReturn:
        """A broken connection or collective is how a rank's death first shows. The watcher will say which."""
        threading.Event().wait(_PATIENCE_SECONDS)
        self._abort(str(error))
        raise Error(str(error))

    def broadcast(self, *order: Any) -> None:
        orders = [("drop", self.dropped.pop()) for _ in range(len(self.dropped))] + [order]
        try:
            for connection in self._connections:
                for each in orders:
                    send(connection, *each)
        except OSError as error:
            self.await_verdict(error)

    def gather_replies(self) -> list[Any]:
        """One from each other rank, in order."""
        return [answer for _, answer in sorted(self._answers.get() for _ in self._connections)]

    def handle_for(self, owner: object) -> int:
        """The others keep their counterpart of `owner` under this number, for as long as it lives here."""
        number = next(self.numbers)
        weakref.finalize(owner, self.dropped.append, number).atexit = False
        return number


class LeaderExecutor(ModelExecutor):
    def __init__(self, device: Device, memory_plan: MemoryPlan, group: RankGroup, model: int) -> None:
        self._group, self._number = group, group.handle_for(self)
        group.broadcast("executor", self._number, model, memory_plan.settings.as_plain())
        super().__init__(device, memory_plan)
        memory_plan.transfers.communicator = group.communicator
        self.cache.add_observer(_FollowerCaches(group, self._number))
        group.gather_replies()

    def _before_layers(self, batch: Sequence[Input]) -> None:
        self._group.broadcast("forward", self._number, [each.as_plain() for each in batch])

    def forward(self, batch: Sequence[Input], logits: Any = None, hidden: Any = None) -> None:
        try:
            super().forward(batch, logits, hidden)
        except CollectiveError as error:
            self._group.await_verdict(error)


class _FollowerCaches:
    """Repeats each change to rank 0's cache on the other ranks."""

    def __init__(self, group: RankGroup, number: int) -> None:
        self._group = group
        self._number = number

    def truncate(self, length: int, seq_id: Hashable) -> None:
        self._group.broadcast("truncate", self._number, length, seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        self._group.broadcast("fork", self._number, source, target)

    def free(self, seq_id: Hashable) -> None:
        self._group.broadcast("free", self._number, seq_id)
