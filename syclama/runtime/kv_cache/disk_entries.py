"""A prompt cache folder with a thread that writes to it, and a limit on the host memory that waits for that thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import numpy as np

from syclama.notices import note
from syclama.runtime.prefix_folder import PrefixFolder

_MAX_QUEUED_BYTES = 256 << 20  # The queue may exceed this by one entry.
_MAX_JOINED_BYTES = 4 << 20
# Writing takes a core and the GIL from the engine. So an entry waits this long for the engine to go idle.
_MAX_DELAY_SECONDS = 2
_MAX_WAIT_SECONDS = 5  # A disk that finishes no entry in this time is not waited for until it has caught up.


def _joined_if_small(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Summing and writing each small array would take the GIL from the engine's thread twice, which costs more."""
    if not arrays or sum(array.nbytes for array in arrays) > _MAX_JOINED_BYTES:
        return arrays
    return [np.concatenate(arrays, axis=None)]


class DiskEntries:
    """The engine's thread calls this. Entries are written in order, so that each finds its parent."""

    def __init__(self, folder: PrefixFolder) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1, "syclama-prompt-cache")  # Python waits for its queue before it exits.
        self._changed = threading.Condition()  # It guards what follows.
        self._queued: dict[bytes, int] = {}  # This has the bytes of each entry that has yet to be written.
        self._queued_bytes = 0
        self._is_stalled = False
        self._is_engine_busy = False

    @property
    def is_read_only(self) -> bool:
        return self._folder.read_only

    def set_engine_busy(self, is_busy: bool) -> None:
        with self._changed:
            self._is_engine_busy = is_busy
            self._changed.notify_all()

    def has(self, key: bytes) -> bool:
        return key in self._folder

    def labels_of_children(self, parent: bytes) -> list[bytes]:
        labels = map(self._folder.label, self._folder.children(parent))
        return [label for label in labels if label]

    def read(self, key: bytes) -> np.ndarray | None:
        """Return an entry's bytes, or None if it is damaged or gone."""
        return self._folder.get(key)

    def drop(self, key: bytes) -> None:
        self._folder.drop(key)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Mark entries as used, in the background."""

        def touch_all() -> None:
            for key in keys:
                self._folder.touch(key)

        self._submit(touch_all)

    def write(self, key: bytes, parent: bytes | None, label: bytes, read: Callable[[], list[np.ndarray]]) -> None:
        """Queue what `read` returns, unless the entry exists or could not be stored. It waits if the queue is full."""
        if self._is_coming(key) or (parent and not self._is_coming(parent)) or not self._wait_for_room():
            return
        arrays = read()
        deadline = monotonic() + _MAX_DELAY_SECONDS
        with self._changed:
            self._queued[key] = sum(array.nbytes for array in arrays)
            self._queued_bytes += self._queued[key]
            if self._is_filling_up():
                self._changed.notify_all()

        def put() -> None:
            try:
                with self._changed:
                    self._changed.wait_for(self._should_write_now, deadline - monotonic())
                self._folder.put(key, parent, _joined_if_small(arrays), label)
            finally:
                arrays.clear()
                with self._changed:
                    self._queued_bytes -= self._queued.pop(key)
                    self._is_stalled = False
                    self._changed.notify_all()

        self._submit(put)

    def close(self) -> None:
        """Finish the writes."""
        self.set_engine_busy(False)
        self._writer.shutdown()
        self._folder.close()

    def _is_filling_up(self) -> bool:
        return self._queued_bytes > _MAX_QUEUED_BYTES // 2

    def _should_write_now(self) -> bool:
        return not self._is_engine_busy or self._is_filling_up()

    def _is_coming(self, key: bytes) -> bool:
        """Say whether an entry is queued or stored. It leaves the queue only after it was stored."""
        return key in self._queued or self.has(key)

    def _wait_for_room(self) -> bool:
        with self._changed:
            while self._queued_bytes > _MAX_QUEUED_BYTES:
                if self._is_stalled:
                    return False
                if not self._changed.wait(_MAX_WAIT_SECONDS):
                    self._is_stalled = True
                    note(f"the prompt cache {self._folder.path} is too slow, so a part of this prompt is not saved")
        return True

    def _submit(self, task: Callable[[], None]) -> None:
        try:
            self._writer.submit(task)
        except RuntimeError:  # Python is exiting, and runs nothing more in other threads.
            task()
