"""When the thread of a prompt cache folder writes."""

import threading

import numpy as np
import pytest

from syclama.runtime.kv_cache import DiskEntries, disk_entries

KEY = b"k" * 16


class WatchedFolder:
    """Stands in for a `PrefixFolder`, and shows when the first entry arrives."""

    def __init__(self):
        self.was_written = threading.Event()

    def __contains__(self, key):
        return self.was_written.is_set()

    def put(self, *entry):
        self.was_written.set()

    def close(self):
        pass


@pytest.mark.parametrize("cause", ["idle", "closing", "a full queue", "age"])
def test_an_entry_waits_for_a_busy_engine_until_there_is_a_cause(monkeypatch, cause):
    monkeypatch.setattr(disk_entries, "_MAX_DELAY_SECONDS", 0.01 if cause == "age" else 100)
    monkeypatch.setattr(disk_entries, "_MAX_QUEUED_BYTES", 100)
    folder = WatchedFolder()
    entries = DiskEntries(folder)
    entries.set_engine_busy(True)
    entries.write(KEY, None, b"", lambda: [np.zeros(40, np.uint8)])
    if cause != "age":
        assert not folder.was_written.wait(0.05)
    if cause == "idle":
        entries.set_engine_busy(False)
    elif cause == "closing":
        entries.close()
    elif cause == "a full queue":
        entries.write(b"c" * 16, KEY, b"", lambda: [np.zeros(40, np.uint8)])
    assert folder.was_written.wait(30)
    entries.close()
