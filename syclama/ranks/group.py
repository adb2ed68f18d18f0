"""Rank 0's side of a model that runs on several ranks. It sends commands to the others, and watches for their death."""

import atexit
import os
import queue
import subprocess
import sys
import threading
import time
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

# We wait this long for a rank to exit, or for the watching thread to learn which rank has failed.
_TIMEOUT_SECONDS = 5


class RankGroup:
    """The connections to ranks 1 and up, which are called followers, and the oneCCL communicator of all ranks.

    If any rank fails, this prints one error and ends the whole process.
    """

    def __init__(
        self, rank_id: RankId, connections: list[Connection], children: Sequence[subprocess.Popen[bytes]] = ()
    ) -> None:
        """`children` are the followers' processes if we started them, and are empty under `mpiexec`."""
        self.rank_id = rank_id
        self._connections = connections
        self._children = children
        self._replies = queue.SimpleQueue[tuple[int, Any]]()
        # The first thread to shut the group down takes this lock, and never releases it.
        self._shutdown_lock = threading.Lock()
        self._handles = count()
        self._handles_to_drop: list[int] = []
        atexit.register(self.close)
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

        self.communicator = Communicator(*rank_id)
        unique_id = self.communicator.unique_id()
        self.broadcast("join", unique_id.hex())
        self.communicator.join(unique_id)

    def broadcast(self, *command: Any) -> None:
        """Send a command to every follower, without waiting for it to run."""
        commands: list[tuple[Any, ...]] = []
        while self._handles_to_drop:
            commands.append(("drop", self._handles_to_drop.pop()))
        commands.append(command)
        try:
            for connection in self._connections:
                for message in commands:
                    send(connection, *message)
        except OSError as error:
            self.fail(error)

    def gather_replies(self) -> list[Any]:
        """Wait for one reply from each follower, and return them in the order of the ranks."""
        replies = [self._replies.get() for _ in self._connections]
        return [reply for _, reply in sorted(replies)]

    def handle_for(self, owner: object) -> int:
        """Return a number under which the followers keep their counterpart of a model or an executor.

        Once `owner` is garbage-collected here, the next broadcast tells them to drop theirs.
        """
        handle = next(self._handles)
        finalizer = weakref.finalize(owner, self._handles_to_drop.append, handle)
        finalizer.atexit = False
        return handle

    def fail(self, error: Exception) -> NoReturn:
        """End the process after a connection or a collective has broken.

        The usual cause is a rank's death, so the watching thread first gets time to report which rank it was.
        """
        time.sleep(_TIMEOUT_SECONDS)
        self._abort(str(error))
        raise Error(str(error))

    def close(self) -> None:
        if self._shutdown_lock.acquire(blocking=False):
            self._stop_followers()

    def _watch(self) -> None:
        """Collect replies. This thread ends the process on a failure, since the main one may hang in a collective."""
        while True:
            index = self._connections.index(wait(self._connections)[0])  # type: ignore[arg-type]
            rank = index + 1
            match receive(self._connections[index]):
                case ["reply", reply]:
                    self._replies.put((rank, reply))
                case ["error", message]:
                    self._abort(f"rank {rank}: {message}")
                    return
                case _:
                    self._abort(f"rank {rank} has died, so the other ranks have stopped")
                    return

    def _abort(self, message: str) -> None:
        """Stop all ranks, print the message and exit. This does nothing if a shutdown has already begun."""
        if self._shutdown_lock.acquire(blocking=False):
            self._stop_followers()
            print(f"\nerror: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _stop_followers(self) -> None:
        for connection in self._connections:
            with suppress(OSError):
                send(connection, "stop")
        for child in self._children:
            try:
                child.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


class LeaderExecutor(ModelExecutor):
    """Rank 0's executor. Every follower creates one too, and repeats its forward passes and cache changes."""

    def __init__(self, device: Device, memory_plan: MemoryPlan, group: RankGroup, model_handle: int) -> None:
        self._group = group
        self._handle = group.handle_for(self)
        # The followers allocate their memory while we allocate ours.
        group.broadcast("executor", self._handle, model_handle, memory_plan.settings.as_plain())
        super().__init__(device, memory_plan)
        memory_plan.transfers.communicator = group.communicator
        self.cache.add_observer(_FollowerCaches(group, self._handle))
        group.gather_replies()

    def _before_layers(self, batch: Sequence[Input]) -> None:
        self._group.broadcast("forward", self._handle, [sequence.as_plain() for sequence in batch])

    def _run_layers(self, *arguments: Any, **keywords: Any) -> None:
        try:
            super()._run_layers(*arguments, **keywords)
        except CollectiveError as error:
            self._group.fail(error)


class _FollowerCaches:
    """Repeats each change to rank 0's cache on the other ranks."""

    def __init__(self, group: RankGroup, handle: int) -> None:
        self._group = group
        self._handle = handle

    def truncate(self, length: int, seq_id: Hashable) -> None:
        self._group.broadcast("truncate", self._handle, length, seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        self._group.broadcast("fork", self._handle, source, target)

    def free(self, seq_id: Hashable) -> None:
        self._group.broadcast("free", self._handle, seq_id)
