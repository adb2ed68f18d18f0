"""A folder of immutable entries within a size limit, which threads and processes share.

A writer holds the folder's lock while it evicts, writes a temporary file and renames it. Room is made before the first
byte is written, so the folder is within its limit wherever a process is killed. Readers take no lock: they get a whole
entry with the right checksum, or nothing.
"""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock
import numpy as np

from sycl_backend import Error, format_bytes
from syclama.notices import note
from syclama.runtime.prefix_folder import sharing
from syclama.runtime.prefix_folder.entry import (
    BLOCK_BYTES,
    KEY_BYTES,
    NO_PARENT,
    DamagedEntryError,
    Entry,
    read_contents,
    read_label,
    whole_blocks,
    write_entry,
)
from syclama.runtime.prefix_folder.index import Index
from syclama.runtime.prefix_folder.journal import Change, Journal

# The user's folder may hold other things, and be open to others. All that is ours is in this directory inside it.
_DIRECTORY = "syclama-prefixes"
_TEMPORARY_NAME = re.compile(r"[0-9a-f]{16}\.kv-partial")
_SPARE_BYTES = 4 * BLOCK_BYTES  # This covers the journal, and the directory's growth by one name.
_LOCK_SECONDS = 10.0
_LOCK_POLL_SECONDS = 0.005

_Part = TypeVar("_Part")


class PrefixFolder:
    """Keeps bytes under keys of `KEY_BYTES` bytes. Each entry names its parent, and is kept only while that is.

    Any thread may call any method. Only the constructor raises: later, a fault of the disk gives one notice, and then
    looks like a missing entry. Only `put` and the constructor wait for other writers.
    """

    def __init__(self, path: str | os.PathLike[str], max_bytes: int, read_only: bool = False) -> None:
        """Open the folder. Unless it is `read_only`, make it if need be, and cut it down to `max_bytes`."""
        self.path = Path(path).absolute()
        self.max_bytes = max_bytes
        self.read_only = read_only
        self._directory = self.path / _DIRECTORY
        self._limits = sharing.Limits(self._directory, max_bytes)
        self._file_lock = sharing.file_lock(self._directory / "lock")
        self._writer_lock = threading.Lock()
        self._lock_seconds = _LOCK_SECONDS
        self._noted: set[str] = set()

        self._index_lock = threading.RLock()  # It guards what follows, and is never held while contents are moved.
        self._index = Index(self._directory)
        self._dropped: set[bytes] = set()  # These count as missing, and are deleted when we next hold the lock.
        self._is_writing = False
        self._journal: Journal | None = None  # The index has all changes up to this state of the journal.
        self._changes: list[Change] = []  # We have made these since we took the lock.
        self._needs_clean_up = True
        self._was_opened = False

        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise Error(f"{path}: this is not a folder; name another for the prompt cache")
        if not read_only:
            self._open_for_writing()

    def __contains__(self, key: bytes) -> bool:
        return self.count_stored([key]) == 1

    def count_stored(self, keys: Iterable[bytes]) -> int:
        """Count the first of `keys` that are stored. `get` may still find one of them damaged or evicted."""
        with self._index_lock:
            self._refresh()
            count = 0
            for key in keys:
                if not self._find(key):
                    break
                count += 1
            return count

    def children(self, parent: bytes | None) -> list[bytes]:
        """Return the keys of the entries that were stored with this parent."""
        with self._index_lock:
            self._refresh()
            return [key for key in self._index.children(parent or NO_PARENT) if self._find(key)]

    def get(self, key: bytes) -> np.ndarray | None:
        """Return an entry's checked contents as uint8 [bytes], and count that as a use. A damaged one is dropped."""
        entry = self._look_up(key)
        if not entry:
            return None
        contents = self._read(entry, read_contents)
        if contents is not None:
            self._mark_used(entry)
        return contents

    def label(self, key: bytes) -> bytes | None:
        """Return the few bytes that were stored to describe an entry, checked, without reading its contents."""
        with self._index_lock:
            entry = self._find(key) or self._look_up(key)
            label = self._index.labels.get(key)
        if not entry:
            return None
        if label is None:
            label = self._read(entry, read_label)
            with self._index_lock:
                if label is not None and key in self._index.entries:
                    self._index.labels[key] = label
        return label

    def touch(self, key: bytes) -> bool:
        """Count a use of an entry, which also keeps all before it. Return whether it is stored."""
        entry = self._look_up(key)
        return entry is not None and self._mark_used(entry)

    def put(self, key: bytes, parent: bytes | None, parts: Sequence[bytes | np.ndarray], label: bytes = b"") -> bool:
        """Store the bytes of `parts`, joined, after evicting what must go. An entry that exists is only touched.

        Return whether the entry is now stored. It is not if its parent is missing, if its chain would exceed the limit,
        or if the folder cannot be written.
        """
        assert len(key) == len(parent or NO_PARENT) == KEY_BYTES and key != NO_PARENT
        if self.touch(key):
            return True
        arrays = [_as_bytes(part) for part in parts]
        entry = Entry(key, parent or NO_PARENT, len(label) + sum(array.nbytes for array in arrays))
        with self._writer_lock:
            if self.read_only:
                return False
            try:
                with self._locked(self._lock_seconds):
                    self._lock_seconds = _LOCK_SECONDS
                    return self._store(entry, label, arrays)
            except filelock.Timeout as error:
                self._lock_seconds = 0  # A suspended process may keep the lock for days, so we wait for it only once.
                self._note_failure(error)
            except OSError as error:
                self._note_failure(error)
        return False

    def drop(self, key: bytes) -> None:
        """Delete an entry and all that follows it. If someone is writing, they are hidden now and deleted later."""
        with self._index_lock:
            self._dropped.update([key, *self._index.descendants(key)])
        if self._writer_lock.acquire(blocking=False):
            try:
                self._delete_dropped_if_free()
            finally:
                self._writer_lock.release()

    def close(self) -> None:
        """Stop writing, and stop holding other processes to this one's limit. It waits for a `put` under way."""
        with self._writer_lock:
            self._delete_dropped_if_free()
            if not self.read_only:
                self._limits.withdraw()
            self.read_only = True

    def _open_for_writing(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._locked(_LOCK_SECONDS):
                self._evict_down_to(self._room(), NO_PARENT)
        except (sharing.ForeignFolderError, NotADirectoryError, FileExistsError) as error:
            reason = error.strerror or error
            raise Error(f"{self.path}: cannot keep a prompt cache there: {reason}; name another folder") from None
        except OSError as error:
            self._note_failure(error)

    def _find(self, key: bytes) -> Entry | None:
        return None if key in self._dropped else self._index.entries.get(key)

    def _look_up(self, key: bytes) -> Entry | None:
        with self._index_lock:
            self._refresh()
            return self._find(key)

    def _refresh(self) -> None:
        """Bring the index up to date with what other processes have done."""
        if self._is_writing:
            return
        journal = Journal.read(self._directory)
        if self._follow(journal):
            return
        self._needs_clean_up = True
        try:
            if self._index.update(set(os.listdir(self._directory))):
                self._note_damage()
            self._journal = journal
        except OSError as error:
            self._index.update(set())
            self._journal = None
            if not isinstance(error, FileNotFoundError):
                self._note_once("failure", f"cannot be read ({error.strerror}), so prompts are computed again")

    def _follow(self, journal: Journal | None) -> bool:
        """Apply the journal's new changes to the index. Return False if only a listing can bring that up to date."""
        changes = journal.changes_since(self._journal) if journal and self._journal else None
        if changes is None:
            return False
        self._index.apply(changes)
        # What another process has deleted or replaced is no longer the entry that we found damaged.
        self._dropped.difference_update(change.entry.key for change in changes)
        self._journal = journal
        return True

    def _read(self, entry: Entry, read: Callable[[Path, Entry], _Part]) -> _Part | None:
        try:
            return read(self._directory / entry.name, entry)
        except FileNotFoundError:
            self._notice_missing(entry)
        except DamagedEntryError:
            self._note_damage()
            self.drop(entry.key)
        except OSError as error:
            self._note_once("damage", f"has an entry that cannot be read ({error.strerror}), so it is computed again")
            self.drop(entry.key)
        return None

    def _notice_missing(self, entry: Entry) -> None:
        """A file has gone. If the journal does not tell of that, it may have been the user, so we list the folder."""
        with self._index_lock:
            self._refresh()
            if entry.key in self._index.entries:
                self._journal = None
                self._needs_clean_up = True

    def _mark_used(self, entry: Entry) -> bool:
        """An entry's modification time is its last use. Return whether its file is still there."""
        if self.read_only:
            return True
        now = time.time_ns()  # The file system's own clock is too coarse to order uses.
        try:
            os.utime(self._directory / entry.name, ns=(now, now))
        except FileNotFoundError:
            self._notice_missing(entry)
            return False
        except OSError:
            pass  # A folder that cannot be written evicts nothing either.
        return True

    @contextmanager
    def _locked(self, seconds: float) -> Iterator[None]:
        """Hold the folder's lock, with an exact index and no leftovers. The caller has `_writer_lock`."""
        if not os.path.lexists(self._directory):
            if self._was_opened:
                self._note_once("failure", "has been removed, so its prompts are computed again")
            sharing.make_folder(self.path)
            sharing.make_folder(self._directory)
        sharing.require_private(self._directory)
        self._was_opened = True
        with self._file_lock.acquire(timeout=seconds, poll_interval=_LOCK_POLL_SECONDS):
            journal = self._begin_writing()
            # After an exception the journal stays open, so the next writer cleans up as it would after a kill.
            try:
                yield
                self._end_writing(journal)
            finally:
                self._is_writing = False

    def _begin_writing(self) -> Journal:
        with self._index_lock:
            found = Journal.read(self._directory)
            journal = found if found and not found.is_open else Journal.new()
            journal._replace(is_open=True).write(self._directory)
            self._changes = []
            is_current = self._follow(journal)
            if not is_current or self._needs_clean_up or self._dropped:
                must_tell_others = self._clean_up()
                if must_tell_others:
                    journal = Journal.new()
            self._journal = journal
            self._needs_clean_up = False
            self._is_writing = True
            return journal

    def _end_writing(self, journal: Journal) -> None:
        with self._index_lock:
            journal = journal.closed_with(self._changes)
            journal.write(self._directory)
            if self._journal:
                self._journal = journal

    def _clean_up(self) -> bool:
        """List the folder, and delete what killed writers left, what is damaged, and what has lost its parent.

        Return whether there is news that the journal cannot express, so that others must list the folder too.
        """
        names = set(os.listdir(self._directory))
        was_announced = self._limits.update(names)
        unusable = self._index.update(names)
        if unusable:
            self._note_damage()
        for name in unusable + list(filter(_TEMPORARY_NAME.fullmatch, names)):
            path = self._directory / name
            if path.is_file() and not path.is_symlink():
                path.unlink(missing_ok=True)
        for key in self._dropped & self._index.entries.keys():
            self._delete(self._index.entries[key])
        self._dropped.clear()
        for entry in self._index.orphans():
            self._delete(entry)
        return bool(unusable) or not was_announced

    def _delete_dropped_if_free(self) -> None:
        if self._dropped and not self.read_only:
            with suppress(OSError), self._locked(0):
                pass

    def _delete(self, entry: Entry) -> None:
        (self._directory / entry.name).unlink(missing_ok=True)
        self._index.remove(entry)
        self._changes.append(Change(entry, is_added=False))

    def _room(self) -> int:
        """Return the disk space that all entries together may take."""
        limit = self._limits.smallest()
        if limit < self.max_bytes:
            self._note_once("limit", f"is kept within {format_bytes(limit)} while another process with that limit runs")
        return limit - whole_blocks(self._directory.stat().st_size) - _SPARE_BYTES

    def _evict_down_to(self, n_bytes: int, parent: bytes) -> bool:
        """Evict until the entries take at most `n_bytes`, but keep the chain of `parent`. Return whether they do."""
        spared = {parent}
        while self._index.disk_bytes > n_bytes:
            with self._index_lock:
                entry = self._index.least_recently_used(spared)
                if not entry:
                    return False
                try:
                    self._delete(entry)
                except PermissionError:
                    spared.add(entry.key)  # Windows cannot delete a file that someone is reading.
        return True

    def _store(self, entry: Entry, label: bytes, parts: Sequence[np.ndarray]) -> bool:
        path = self._directory / entry.name
        if entry.key in self._index.entries:
            return True
        if entry.parent != NO_PARENT and entry.parent not in self._index.entries:
            return False
        if os.path.lexists(path):
            return False  # The index has every plain file, so this is someone else's link or folder.
        room_for_others = self._room() - entry.disk_bytes
        if self._index.disk_bytes > room_for_others:
            if self._index.chain_bytes(entry.parent) > room_for_others:
                self._note_once("size", "is too small for a whole prompt; raise --prompt-cache-size to keep all of it")
                return False
            if not self._evict_down_to(room_for_others, entry.parent):
                return False
        temporary = self._directory / f"{secrets.token_hex(8)}.kv-partial"
        try:
            write_entry(temporary, entry, label, parts)
            os.replace(temporary, path)
        except OSError as error:
            self._note_failure(error)
            temporary.unlink(missing_ok=True)
            return False
        with self._index_lock:
            self._index.add(entry)
            self._changes.append(Change(entry, is_added=True))
        return self._mark_used(entry)

    def _note_damage(self) -> None:
        self._note_once("damage", "had a damaged entry, which is computed again")

    def _note_failure(self, error: OSError) -> None:
        reason = "another process keeps it locked" if isinstance(error, filelock.Timeout) else error.strerror or error
        self._note_once("failure", f"cannot be written ({reason}), so new prompts are not saved while that lasts")

    def _note_once(self, kind: str, text: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            note(f"the prompt cache {self.path} {text}")


def _as_bytes(part: bytes | np.ndarray) -> np.ndarray:
    if isinstance(part, np.ndarray):
        return np.ascontiguousarray(part).reshape(-1).view(np.uint8)
    return np.frombuffer(part, np.uint8)
