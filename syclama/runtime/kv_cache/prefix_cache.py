"""The prefix cache: finished sequences and checkpoints that later prompts can start from.

A prefix stays on the device until its pages are needed, and then moves to host memory if there is any. Prompts are
matched against prefixes by their keys, one int64 for each token.

A quantized cache also keeps the pages at each sequence's two ends in FP16, its "exact ends". A prefix that has lost
them offers fewer tokens, so that the result is as accurate as a fresh evaluation.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from syclama.runtime.kv_cache.device_store import DeviceKVStore, DraftHeadCache
from syclama.runtime.kv_cache.host_store import HostCopy, HostEntry, HostKVStore
from syclama.runtime.kv_cache.request import MIN_CACHED_PREFIX, CheckpointPriority
from syclama.runtime.prompt import common_prefix_length
from syclama.runtime.two_way import TwoWaySpans

# Up to one part in this many of the host memory holds the exact ends of prefixes that are still on the device.
_EXACT_ENDS_SHARE = 4
# A prefix in host memory is preferred only if it gives this many more tokens than any on the device.
_MIN_GAIN_FROM_HOST = MIN_CACHED_PREFIX // 3
# This position is so late that a prompt which reaches it needs none of a prefix's last FP16 rows.
_FAR_AHEAD = 1 << 40
_TEMPORARY_ID = "a sequence that is being kept"


class PrefixMatch(NamedTuple):
    """The first `length` tokens of a prompt can be taken from the sequence `source`."""

    length: int = 0
    source: Hashable = None


class DeviceEntry(NamedTuple):
    """One prefix on the device."""

    keys: np.ndarray
    priority: CheckpointPriority


class PrefixCache:
    """Decides which sequences are kept and where, and finds the longest prefix for a prompt."""

    def __init__(self, store: DeviceKVStore, is_enabled: bool) -> None:
        self._store = store
        self._max_on_device = min(state.max_cached_prefixes for state in store.states) if is_enabled else 0
        self._has_exact_ends = any(state.exact_page_bytes for state in store.states)
        self.on_device: dict[Hashable, DeviceEntry] = {}  # The least recently used one comes first.
        self.host = HostKVStore()
        self.host_bytes = 0  # This is the whole budget, of which `host` gets what the exact ends leave.
        self.draft_head: DraftHeadCache | None = None

    def set_host_budget(self, host_bytes: int) -> None:
        exact_ends_bytes = 0
        if self._has_exact_ends:
            page_bytes = sum(state.exact_page_bytes for state in self._store.states)
            n_pages = host_bytes // _EXACT_ENDS_SHARE // page_bytes
            exact_ends_bytes = sum(state.keep_exact_ends_on_host(n_pages) for state in self._store.states)
        self.host_bytes = host_bytes
        self.host.max_bytes = host_bytes - exact_ends_bytes

    def add(
        self,
        seq_id: Hashable,
        keys: np.ndarray,
        priority: CheckpointPriority = CheckpointPriority.PLAIN,
        spared: Hashable = None,
    ) -> None:
        """Take over the sequence `seq_id`. It replaces the prefixes that it continues, other than `spared`."""
        keys = keys[: self._store.length(seq_id)]

        def replaces(other_id: Hashable, other: DeviceEntry | HostEntry) -> bool:
            if other_id == spared:
                return False
            # A state that cannot rewind cannot stand in for a shorter one. A checkpoint of higher priority then stays,
            # and so does every one at which conversations branch.
            if other.priority > min(priority, CheckpointPriority.TURN) and not self._store.can_rewind:
                return False
            return common_prefix_length(keys, other.keys) == len(other.keys)

        for other_id, device_entry in list(self.on_device.items()):
            if replaces(other_id, device_entry):
                self.drop(other_id)
        for other_id, host_entry in list(self.host.entries.items()):
            if replaces(other_id, host_entry):
                self.host.remove(other_id)
        self.on_device[seq_id] = DeviceEntry(keys, priority)
        if not len(keys):
            self.drop(seq_id)
        elif self._has_exact_ends:
            self._mark_idle(seq_id)
        self.touch(spared)
        while len(self.on_device) > self._max_on_device:
            self.evict_oldest()

    def _mark_idle(self, seq_id: Hashable) -> None:
        """Replace a sequence with a fork of itself, since a fork loses its exact ends before a running one does."""
        try:
            self._store.fork(seq_id, _TEMPORARY_ID)
            self._store.free(seq_id)
            self._store.fork(_TEMPORARY_ID, seq_id)
        finally:
            self._store.free(_TEMPORARY_ID)

    def touch(self, seq_id: Hashable) -> None:
        """Mark a prefix as the most recently used, if it is cached."""
        if seq_id in self.on_device:
            self.on_device[seq_id] = self.on_device.pop(seq_id)
        self.host.touch(seq_id)

    def raise_priority(self, seq_id: Hashable, priority: CheckpointPriority) -> None:
        entry = self.on_device.get(seq_id)
        if entry:
            self.on_device[seq_id] = entry._replace(priority=max(entry.priority, priority))

    def drop(self, seq_id: Hashable) -> None:
        """Free a prefix on the device, without copying it to host memory."""
        del self.on_device[seq_id]
        self._store.free(seq_id)

    def evict_oldest(self) -> None:
        """Free the least recently used prefix on the device, after copying it to host memory if that is worth it."""
        oldest = next(iter(self.on_device))
        if self.host_bytes and self._is_worth_copying(oldest):
            self._copy_to_host(oldest)
        self.drop(oldest)

    def _is_worth_copying(self, seq_id: Hashable) -> bool:
        """Say whether a prefix offers enough tokens that no other prefix offers."""
        keys = self.on_device[seq_id].keys
        others = list(self.host.entries)
        # A state that cannot rewind may soon lose what it offers now, so it does not count.
        if self._store.can_rewind:
            others += self.on_device
        offers = [self._reusable_length(other, keys, _FAR_AHEAD) for other in others if other != seq_id]
        gain = self._reusable_length(seq_id, keys, _FAR_AHEAD) - max(offers, default=0)
        if self._store.can_rewind or len(keys) < MIN_CACHED_PREFIX:
            return gain >= MIN_CACHED_PREFIX
        return gain > 0

    def _copy_to_host(self, seq_id: Hashable) -> None:
        keys, priority = self.on_device[seq_id]
        nbytes = HostCopy.max_bytes(self._store, len(keys))
        if nbytes > self.host.max_bytes:
            return
        self.host.make_room(nbytes)
        head_copy = None
        if self.draft_head and self.draft_head.catch_up_fully(seq_id, len(keys)):
            head_copy = HostCopy(self.draft_head.store, seq_id)
        self.host.add(seq_id, HostEntry(keys, priority, HostCopy(self._store, seq_id), head_copy))

    def _reusable_length(self, seq_id: Hashable, keys: np.ndarray, position: int) -> int:
        """Return how many of `keys` a prompt can take from a cached prefix, if it first needs logits at `position`."""
        entry = self.host.entries.get(seq_id)
        if entry:
            return entry.model_copy.reusable_length(common_prefix_length(keys, entry.keys), position)
        n_shared = common_prefix_length(keys, self.on_device[seq_id].keys)
        return self._store.reusable_length(seq_id, n_shared, position)

    def find(self, keys: np.ndarray, running: Mapping[Hashable, np.ndarray], two_way: TwoWaySpans) -> PrefixMatch:
        """Find the longest prefix of `keys` in the cache or among the `running` sequences, which map ids to keys.

        The last token is always left out, since its logits are needed. No prefix ends inside a `two_way` span.
        """
        position = len(keys) - 1
        limit = position
        while True:
            match = self._longest(keys[:limit], position, running)
            limit = two_way.round_down(match.length)
            if limit == match.length:
                return match

    def _longest(self, keys: np.ndarray, position: int, running: Mapping[Hashable, np.ndarray]) -> PrefixMatch:
        """Find the longest prefix of `keys` for a prompt that first needs logits at `position`."""
        best = PrefixMatch()
        for seq_id in reversed(self.on_device):
            length = self._reusable_length(seq_id, keys, position)
            if length > best.length:
                best = PrefixMatch(length, seq_id)
        for seq_id, running_keys in running.items():
            length = self._store.reusable_length(seq_id, common_prefix_length(keys, running_keys), position)
            if length > best.length:
                best = PrefixMatch(length, seq_id)
        best_on_host = PrefixMatch()
        for seq_id in self.host.entries:
            length = self._reusable_length(seq_id, keys, position)
            if length > best_on_host.length:
                best_on_host = PrefixMatch(length, seq_id)
        return best_on_host if best_on_host.length >= best.length + _MIN_GAIN_FROM_HOST else best

    def longest_shared(self, keys: np.ndarray) -> int:
        """Count the keys, short of the last, that any prefix shares, whether or not its state can go back there."""
        entries: list[DeviceEntry | HostEntry] = [*self.on_device.values(), *self.host.entries.values()]
        return max((common_prefix_length(keys[:-1], entry.keys) for entry in entries), default=0)

    def load(self, match: PrefixMatch, target: Hashable) -> None:
        """Start the empty sequence `target` with what `find` found."""
        if match.source in self.host.entries:
            self._load_from_host(match, target)
        else:
            self._store.fork(match.source, target)
            self._store.truncate(match.length, target)

    def _load_from_host(self, match: PrefixMatch, target: Hashable) -> None:
        """Restore a prefix. If the running sequences leave no room for it, `target` stays empty."""
        length = match.length
        entry = self.host.entries[match.source]
        self.touch(match.source)
        while not entry.model_copy.has_room(target, length):
            if not self.on_device:
                return
            self.evict_oldest()
        entry.model_copy.restore(target, length)
        head_copy = entry.draft_head_copy
        if not self.draft_head or not head_copy:
            return
        n_entries = length - self.draft_head.n_entries_behind
        if head_copy.restorable_length(n_entries) and head_copy.has_room(target, length):
            head_copy.restore(target, n_entries)
            self.draft_head.resume_at(target, length)
