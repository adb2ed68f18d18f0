"""A process's view of a prefix folder: which entries there are, how they chain, and which should leave first."""

import heapq
import os
import stat
import time
from collections.abc import Container, Iterable
from pathlib import Path

from syclama.runtime.prefix_folder.entry import NO_PARENT, Entry, parse_name
from syclama.runtime.prefix_folder.journal import Change

_CLOCK_SKEW_NS = 3600 * 10**9


class Index:
    """The entries form trees. Only a leaf is evicted, so a chain goes from its end. This class changes no file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[bytes, Entry] = {}
        self.labels: dict[bytes, bytes] = {}  # These are the labels that have been read so far.
        self.disk_bytes = 0
        self._names: dict[str, bytes] = {}
        self._children: dict[bytes, set[bytes]] = {}
        # A heap of (last use, key). A time may be too early, since any process may have used the entry since.
        self._leaves: list[tuple[int, bytes]] = []
        self._in_heap: set[bytes] = set()

    def add(self, entry: Entry) -> None:
        self.entries[entry.key] = entry
        self._names[entry.name] = entry.key
        self._children.setdefault(entry.parent, set()).add(entry.key)
        self.disk_bytes += entry.disk_bytes
        self._push(entry.key)

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.key]
        del self._names[entry.name]
        self.labels.pop(entry.key, None)
        self.disk_bytes -= entry.disk_bytes
        siblings = self._children[entry.parent]
        siblings.remove(entry.key)
        if not siblings:
            del self._children[entry.parent]
            self._push(entry.parent)

    def apply(self, changes: Iterable[Change]) -> None:
        """Follow another process's changes. A listing may have shown some of them already."""
        for entry, is_added in changes:
            if entry.key in self.entries:
                self.remove(self.entries[entry.key])
            if is_added:
                self.add(entry)
        self._trim_heap()

    def update(self, names: set[str]) -> list[str]:
        """Take in a listing of the folder. Return the entries' files that have the wrong size or repeat a key."""
        for name in self._names.keys() - names:
            self.remove(self.entries[self._names[name]])
        unusable = []
        for name in names - self._names.keys():
            entry = parse_name(name)
            if not entry:
                continue
            try:
                status = os.lstat(os.path.join(self._path, name))
            except FileNotFoundError:
                continue
            if not stat.S_ISREG(status.st_mode):
                continue  # We make no links or folders, so this is someone else's.
            if status.st_size != entry.file_bytes or entry.key in self.entries or entry.key == NO_PARENT:
                unusable.append(name)
            else:
                self.add(entry)
        self._trim_heap()
        return unusable

    def children(self, key: bytes) -> list[bytes]:
        return sorted(self._children.get(key, ()))

    def descendants(self, key: bytes) -> list[bytes]:
        """Return all that follows `key`, each parent before its children."""
        found = [key]
        for parent in found:
            if parent in self._children:
                found += self._children[parent] - {key}
        return found[1:]

    def orphans(self) -> list[Entry]:
        """Return the entries whose chain has lost its beginning."""
        return [self.entries[key] for key in self.entries.keys() - self.descendants(NO_PARENT)]

    def chain_bytes(self, key: bytes) -> int:
        """Return the disk space of an entry and all before it. The folder must have no orphans."""
        total = 0
        while key != NO_PARENT:
            entry = self.entries[key]
            total += entry.disk_bytes
            key = entry.parent
        return total

    def least_recently_used(self, spared: Container[bytes]) -> Entry | None:
        """Return the leaf that was used longest ago. Only a candidate's time is read from the disk."""
        skipped = []
        found = None
        while self._leaves and not found:
            known_use, key = heapq.heappop(self._leaves)
            if key not in self.entries or key in self._children:
                self._in_heap.remove(key)
            elif key in spared:
                skipped.append((known_use, key))
            else:
                last_use = self._last_use(self.entries[key])
                heapq.heappush(self._leaves, (last_use, key))
                if last_use <= known_use:
                    found = self.entries[key]
        for leaf in skipped:
            heapq.heappush(self._leaves, leaf)
        return found

    def _trim_heap(self) -> None:
        """Keys that other processes evicted would stay in the heap for ever, if this one never evicts."""
        if len(self._leaves) > 2 * len(self.entries):
            self._leaves = sorted(leaf for leaf in self._leaves if leaf[1] in self.entries)
            self._in_heap = {key for _, key in self._leaves}

    def _push(self, key: bytes) -> None:
        if key in self.entries and key not in self._in_heap:
            self._in_heap.add(key)
            heapq.heappush(self._leaves, (0, key))

    def _last_use(self, entry: Entry) -> int:
        try:
            modified = os.lstat(os.path.join(self._path, entry.name)).st_mtime_ns
        except FileNotFoundError:
            return 0
        # A date in the future, left by a wrong clock, must not keep an entry for ever.
        return modified if modified < time.time_ns() + _CLOCK_SKEW_NS else 0
