"""`KVCacheManager`, the one owner of a context's cache. Its callers speak of sequences and tokens, never of pages.

It has these parts:

- `DeviceKVStore` keeps the sequences in device memory: KV pages, sliding windows and recurrent states.
- `PrefixCache` keeps finished sequences for later prompts, on the device and then in host memory.
- `DiskCache` writes prefixes to a prompt cache folder, and loads those that memory does not have.
- `Checkpoints` copies a sequence during prefill, for models whose state cannot go back to an earlier length.

A quantized cache also keeps each sequence's first and last positions in FP16, its "exact ends". The manager never
offers a prefix whose reuse would be less accurate than a fresh evaluation because those are gone.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from syclama.runtime.batch import BatchShape
from syclama.runtime.kv_cache.checkpoints import Checkpoints
from syclama.runtime.kv_cache.device_store import CacheObserver, DeviceKVStore, DraftHeadCache
from syclama.runtime.kv_cache.disk_cache import DiskCache, DiskMatch
from syclama.runtime.kv_cache.disk_entries import DiskEntries
from syclama.runtime.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from syclama.runtime.kv_cache.request import Request, new_seq_id
from syclama.runtime.prompt import common_prefix_length
from syclama.runtime.runner import DeviceRunner
from syclama.runtime.states import PAGE_SIZE, SavedTensor, in_file_order
from syclama.runtime.two_way import TwoWaySpans


class PageUsage(NamedTuple):
    """How the cache's pages are used. A page that several sequences share counts once."""

    active: int  # Running sequences have these.
    cached: int  # Only the prefix cache has these.
    free: int


class SavedSequence(Protocol):
    """A sequence's cache outside the process, such as a prompt cache file."""

    length: int
    n_exact: int  # This is the `kv_exact` of the context that saved it.

    def has_tensor(self, tensor: SavedTensor) -> bool: ...
    def read_tensor(self, tensor: SavedTensor) -> np.ndarray: ...


class KVCacheManager:
    """Owns every sequence of one context. A context with a lone sequence uses the default id, 0."""

    def __init__(self, runners: Sequence[DeviceRunner], caches_prefixes: bool) -> None:
        self.store = DeviceKVStore(runners)
        self.prefixes = PrefixCache(self.store, caches_prefixes)
        self._checkpoints = Checkpoints(self.store, self.prefixes, caches_prefixes)
        self._disk: DiskCache | None = None
        self.can_rewind = self.store.can_rewind  # If this is true, a sequence can go back to any earlier length.
        self.n_pages = self.store.count_pages().total
        self._usage = PageUsage(active=0, cached=0, free=self.n_pages)
        self._usage_signature: object = None

    def configure_prefix_cache(self, host_bytes: int, n_rewritten: int) -> None:
        """Let evicted prefixes use `host_bytes`, and expect a prompt's last `n_rewritten` tokens to change."""
        self.prefixes.set_host_budget(host_bytes)
        self._checkpoints.n_rewritten = n_rewritten

    def add_observer(self, observer: CacheObserver) -> None:
        """Tell `observer` of every later truncation, fork and release."""
        self.store.observers.append(observer)

    def add_draft_head(self, head: DraftHeadCache) -> None:
        """Save and restore a draft head's cache together with the model's."""
        self.prefixes.draft_head = head

    def add_disk_tier(
        self, entries: DiskEntries, model_id: bytes, head_id: bytes, on_loaded: Callable[[int], None]
    ) -> None:
        """Keep prefixes in a folder too, under these ids. `on_loaded` gets the length of each that is loaded."""
        self._disk = DiskCache(entries, self.store, model_id, self.prefixes.draft_head, head_id, on_loaded)

    # The next methods work on sequences by their ids.

    def length(self, seq_id: Hashable = 0) -> int:
        """Return the number of tokens in the cache, which is 0 for an unknown sequence."""
        return self.store.length(seq_id)

    def reusable_length(self, length: int, position: int, seq_id: Hashable = 0) -> int:
        """Return how many of the first `length` tokens to keep, if logits are first needed at `position`.

        The caller evaluates the others again. They are those that a window or a recurrent state cannot go back to,
        and those that a fresh evaluation would have in FP16 where this sequence has only their quantized form.
        """
        return self.store.reusable_length(seq_id, length, position)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        """Say whether each sequence can grow by its count of tokens now."""
        return self.store.has_room(counts)

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        """Say whether these sequences could grow by their counts and a little more, if all others were evicted."""
        return all(state.could_hold(counts) for state in self.store.states)

    def make_room(self, counts: Mapping[Hashable, int]) -> bool:
        """Evict cached prefixes until each sequence can grow by its count. Return False if that is not enough."""
        while not self.store.has_room(counts):
            if not self.prefixes.on_device:
                return False
            self.prefixes.evict_oldest()
        return True

    def allocate(self, shape: BatchShape, runner: DeviceRunner) -> None:
        """Extend the batch's sequences by its rows on one device, and tell its kernels where those go."""
        self.store.allocate(shape, runner)

    def truncate(self, length: int, seq_id: Hashable = 0) -> None:
        """Keep at most `length` tokens. A window or a recurrent state may keep fewer, as `length()` then shows."""
        self.store.truncate(length, seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start `target` as a copy of `source`. They share memory until one of them writes."""
        self.store.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        self.store.free(seq_id)

    def repeat_end(self, count: int, copies: int, seq_id: Hashable = 0) -> None:
        """Append copies of the last `count` tokens, a multiple of `PAGE_SIZE`, to give a benchmark a long context."""
        for state in self.store.states:
            state.repeat_end(seq_id, count, copies)

    # The next methods follow a request from the queue to its end.

    def find_prefix(self, request: Request, running: Iterable[Request]) -> PrefixMatch:
        """Find the longest prefix that the cache or a running request can give `request`. Nothing is changed."""
        sharing = [other for other in running if other.generates and not self._is_loading(other)]
        running_keys = {other.seq_id: other.keys() for other in sharing}
        return self.prefixes.find(_reusable_keys(request), running_keys, TwoWaySpans(request.prompt.spans))

    def will_have_longer_prefix(self, request: Request, match: PrefixMatch, other: Request) -> bool:
        """Say whether the running `other` has yet to finish a page or more of prefill that `request` needs too."""
        if other.n_cached is None:
            return False  # It generates nothing, and shares nothing.
        n_shared = common_prefix_length(_reusable_keys(request), other.keys())
        if self._is_loading(other):
            return min(n_shared, other.n_cached) >= match.length + PAGE_SIZE
        n_shared = min(n_shared, self._checkpoints.last_length(other))
        return n_shared >= other.n_cached + PAGE_SIZE and n_shared > max(match.length, self.length(other.seq_id))

    def share_prefix(self, request: Request, match: PrefixMatch) -> None:
        """Give `request` its prefix now if that is on the device, so that `could_hold` counts shared pages once."""
        if match.source not in self.prefixes.host.entries:
            self._load_prefix(request, match)

    def _load_prefix(self, request: Request, match: PrefixMatch) -> None:
        if match.length > self.length(request.seq_id):
            self.free(request.seq_id)
            self.prefixes.load(match, request.seq_id)

    def start(self, request: Request, running: Iterable[Request]) -> None:
        """Give a request that starts or resumes its longest prefix, and plan its checkpoints."""
        if not request.generates:
            return
        if self.length(request.seq_id) > request.max_reused:
            self.free(request.seq_id)  # A prompt cache file may have filled it.
        self.rewind_out_of_span(request)
        match = self.find_prefix(request, running)
        disk = self._disk if request.reuses_prefix else None
        on_disk = DiskMatch(0, [], 0)
        if disk:
            n_in_memory = max(match.length, self.length(request.seq_id))
            on_disk = disk.find(request, n_in_memory)
            if on_disk.is_better_than(n_in_memory):
                self._start_loading(request, disk, on_disk)
                # Making room may have evicted the prefix in memory.
                match = PrefixMatch() if disk.is_loading(request) else self.find_prefix(request, running)
        self._load_prefix(request, match)
        self.prefixes.touch(match.source)
        self._checkpoints.plan(request, match.source)
        if disk:
            disk.plan(request, on_disk)
        if request.n_cached is None:
            request.n_cached = self.length(request.seq_id)
        self.continue_loading(request, running)

    def _start_loading(self, request: Request, disk: DiskCache, match: DiskMatch) -> None:
        """Make room for a prefix from disk. If the running sequences leave none, the request's stays empty."""
        self.free(request.seq_id)
        while not self.store.has_room_to_restore(request.seq_id, match.length):
            if not self.prefixes.on_device:
                return
            self.prefixes.evict_oldest()
        disk.start_loading(request, match)

    def _is_loading(self, request: Request) -> bool:
        return self._disk is not None and self._disk.is_loading(request)

    def continue_loading(self, request: Request, running: Iterable[Request]) -> bool:
        """Load more of the request's prefix, if that is coming from disk. Say whether its prefill can go on."""
        if self._disk and self._disk.is_loading(request) and not self._disk.continue_loading(request):
            # The damaged entry has been dropped, so starting again finds the part before it.
            if not request.n_evaluated:
                request.n_cached = None
            self.start(request, [other for other in running if other is not request])
        return not self._is_loading(request)

    def rewind_out_of_span(self, request: Request) -> None:
        """Go back to before a two-way span, if a truncation or a restored file has left `request` inside one."""
        two_way = TwoWaySpans(request.prompt.spans)
        length = self.length(request.seq_id)
        if two_way.round_down(length) < length:
            self.truncate(two_way.round_down(length), request.seq_id)  # A window that cannot go there keeps nothing.

    def max_prefill_tokens(self, request: Request) -> int:
        """Return how many tokens one batch may add to `request`. Prefill pauses at each checkpoint."""
        length = self.length(request.seq_id)
        pause = self._checkpoints.next_pause(request, length)
        if self._disk:
            pause = min(pause, self._disk.next_pause(request, length))
        return pause - length

    def after_prefill_batch(self, request: Request) -> None:
        """Write the new pages to disk, and keep a checkpoint if the request has reached one."""
        if self._disk:
            self._disk.after_prefill_batch(request)
        self._checkpoints.keep_if_reached(request)

    def after_decode_step(self, request: Request) -> None:
        """Write the pages of a long answer to disk. Call this once any rejected draft has been taken back."""
        if self._disk:
            self._disk.after_decode_step(request)

    def preempt(self, request: Request) -> None:
        """Hand the request's sequence to the prefix cache, and give the request a new id.

        When it resumes, its tokens are evaluated again only if neither the device nor host memory has kept them.
        """
        was_loading = self._is_loading(request)
        if self._disk:
            self._disk.forget(request)
        if request.generates and not was_loading:
            self._checkpoints.keep_whole(request)
            request.seq_id = new_seq_id()
        else:
            self.free(request.seq_id)

    def release(self, request: Request, keeps_prefix: bool) -> None:
        """Free a finished request's sequence, or hand it to the prefix cache."""
        keeps_prefix = keeps_prefix and not self._is_loading(request)
        if self._disk:
            if keeps_prefix:
                self._disk.after_last_step(request)
            self._disk.forget(request)
        if keeps_prefix and request.generates:
            self._checkpoints.keep_whole(request)
        else:
            self.free(request.seq_id)
        self._checkpoints.forget(request)

    # The next methods concern the prefix cache as a whole.

    def keep_prefix(self, seq_id: Hashable, keys: Sequence[int]) -> None:
        """Hand a sequence with these keys, such as one that was restored from a file, to the prefix cache."""
        self.prefixes.add(seq_id, np.array(keys, np.int64))

    def latest_prefix(self) -> tuple[Hashable, np.ndarray] | None:
        """Return the id and the keys of the most recently used prefix on the device."""
        if not self.prefixes.on_device:
            return None
        seq_id = next(reversed(self.prefixes.on_device))
        return seq_id, self.prefixes.on_device[seq_id].keys

    def drop_prefix(self, seq_id: Hashable) -> None:
        """Free a prefix, if it is still on the device."""
        if seq_id in self.prefixes.on_device:
            self.prefixes.drop(seq_id)

    def drop_prefix_unless_alone(self, seq_id: Hashable) -> None:
        """Free a prefix on the device, if there is another."""
        if len(self.prefixes.on_device) > 1:
            self.drop_prefix(seq_id)

    @property
    def host_bytes_used(self) -> int:
        """The bytes that evicted prefixes take in host memory."""
        return self.prefixes.host.nbytes

    def page_usage(self, running: Iterable[Request]) -> PageUsage:
        """Count the pages. Call this only between steps."""
        running_ids = [request.seq_id for request in running]
        cached_ids = list(self.prefixes.on_device)
        # Counting takes as long as a small model's step, so it is done only after a change.
        signature = (running_ids, cached_ids, self.store.count_pages())
        if signature != self._usage_signature:
            active = self.store.count_pages(running_ids)
            both = self.store.count_pages(running_ids + cached_ids)
            self._usage = PageUsage(active=active.used, cached=both.used - active.used, free=both.free)
            self._usage_signature = signature
        return self._usage

    # The next methods save a sequence to a file, and restore it.

    def tensors_to_save(self, seq_id: Hashable) -> list[SavedTensor]:
        """List a sequence's tensors in a file's order. A draft head's come last, if it has all its entries."""
        length = self.length(seq_id)
        tensors = _file_tensors(self.store, length, self.store.n_exact)
        head = self.prefixes.draft_head
        if head and head.catch_up_fully(seq_id, length):
            tensors += _file_tensors(head.store, length - head.n_entries_behind, self.store.n_exact, of_draft_head=True)
        return tensors

    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        """Read the bytes of one of `tensors_to_save` from the device."""
        head = self.prefixes.draft_head
        store = head.store if head and tensor.of_draft_head else self.store
        return store.read_tensor(seq_id, tensor)

    def can_restore(self, saved_length: int, length: int) -> bool:
        """Say whether a sequence that was saved at `saved_length` can give back its first `length` tokens."""
        return self.store.can_restore(saved_length, length)

    def restore(self, seq_id: Hashable, length: int, saved: SavedSequence) -> None:
        """Give the empty `seq_id` the first `length` tokens of `saved`, or none if its state cannot go back there."""
        if not _restore(self.store, seq_id, length, saved):
            return
        head = self.prefixes.draft_head
        if head:
            _restore(head.store, seq_id, length, saved, head)
            head.resume_at(seq_id, length)


def _reusable_keys(request: Request) -> np.ndarray:
    """Return the keys that a prefix may match, and that of the first token that must be evaluated."""
    return request.keys()[: request.max_reused + 1]


def _file_tensors(store: DeviceKVStore, length: int, n_exact: int, of_draft_head: bool = False) -> list[SavedTensor]:
    tensors = in_file_order(store.saved_tensors(length, n_exact)) if length else []
    return [tensor._replace(of_draft_head=of_draft_head) for tensor in tensors]


def _restore(
    store: DeviceKVStore, seq_id: Hashable, length: int, saved: SavedSequence, head: DraftHeadCache | None = None
) -> bool:
    """Restore the model's or the draft head's part of `saved`, and say whether that was possible."""
    n_behind = head.n_entries_behind if head else 0
    length -= n_behind
    saved_length = saved.length - n_behind
    tensors = _file_tensors(store, saved_length, saved.n_exact, of_draft_head=head is not None)
    if not length or not all(map(saved.has_tensor, tensors)) or not store.can_restore(saved_length, length):
        return False
    store.restore(seq_id, length, ((tensor, saved.read_tensor(tensor)) for tensor in tensors))
    return True
