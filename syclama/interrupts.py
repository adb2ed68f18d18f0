"""Keeps Ctrl-C out of the cache's bookkeeping.

Python raises `KeyboardInterrupt`, and whatever else a signal handler raises, almost anywhere in the main thread. A
page table or a lock cannot be left halfway through a change, so the main thread hands such work to another thread,
which signals never reach, and waits for it.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Task:
    """One call that the main thread has handed over. It uses a bare lock, since an `Event` can be interrupted too."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self._action: Callable[[], Any] | None = action
        self._result: Any = None
        self._error: BaseException | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        assert self._action
        try:
            self._result = self._action()
        except BaseException as error:
            self._error = error
        self._action = None  # It may refer to device memory that the caller is about to give back.
        self._unfinished.release()

    def wait(self, timeout: float) -> None:
        """Wait for `run` to end, for at most `timeout` seconds. A timeout of -1 is no limit."""
        self._unfinished.acquire(timeout=timeout)

    def result(self) -> Any:
        """Return what the call returned, or raise what it raised."""
        try:
            if self._error:
                raise self._error
            return self._result
        finally:
            self._error = None  # Its traceback refers to this task, and such a cycle would keep memory.


# The key is the process, since a forked child has none of its parent's threads.
_queues: dict[int, SimpleQueue[_Task]] = {}


def _serve(tasks: SimpleQueue[_Task]) -> None:
    """Run the main thread's tasks in order, for the life of the process."""
    while True:
        tasks.get().run()


def _queue() -> SimpleQueue[_Task] | None:
    """Return the queue of the thread that works for the caller, or None if the caller does the work itself."""
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        return None
    if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
        return None  # Ctrl-C ends the process, as it does in `syclama run`.
    process = os.getpid()
    if process not in _queues:
        tasks = SimpleQueue[_Task]()
        try:
            threading.Thread(target=_serve, args=(tasks,), name="syclama", daemon=True).start()
        except RuntimeError:
            return None  # Python starts no thread for an `atexit` function.
        _queues[process] = tasks
    return _queues[process]


def _drain(tasks: SimpleQueue[_Task], timeout: float) -> None:
    """Wait for all that was handed over, however often Ctrl-C is pressed meanwhile."""
    while True:
        with suppress(KeyboardInterrupt):
            last = _Task(lambda: None)
            tasks.put(last)
            last.wait(timeout)
            return


def uninterrupted(action: Callable[[], Result], timeout: float = -1) -> Result:
    """Run `action` whole or not at all. An interrupt is raised once it has ended, so it should be short.

    With a `timeout` in seconds, the call may return None while `action` is still to finish.
    """
    tasks = _queue()
    if tasks is None:
        return action()
    task = _Task(action)
    try:
        tasks.put(task)
        task.wait(timeout)
    except BaseException:
        _drain(tasks, timeout)
        raise
    return task.result()
