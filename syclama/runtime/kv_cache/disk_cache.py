"""The prefix cache's third tier, after the device and host memory: a prompt cache folder.

Pages are copied from the device right after the batch that filled them, and a thread writes the copies. So nothing is
read from a page that has been reused, and nothing is left to do when the engine goes idle. A prefix is loaded a few
pages in each step, while its request holds its slot and the others go on.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from syclama.runtime.kv_cache.device_store import DeviceKVStore, DraftHeadCache
from syclama.runtime.kv_cache.disk_entries import DiskEntries
from syclama.runtime.kv_cache.disk_layout import Node, PagePart, Part, full_nodes, hashed_key, page_parts, state_part
from syclama.runtime.kv_cache.request import MIN_CACHED_PREFIX, Request
from syclama.runtime.prompt import common_prefix_length
from syclama.runtime.states import PAGE_SIZE
from syclama.runtime.two_way import TwoWaySpans

_MIN_SAVED = 256  # A shorter sequence, such as a request for a title, is not written.
_MIN_GAIN = 32  # A sequence is written again once it has this many tokens more than the folder can give it.
_MIN_GAIN_FROM_ANSWER = 64
_DECODED_AT_ONCE = 256  # Reading pages makes the host wait for the device, so decoding does it only this often.
# Nothing says where a document ends and its question begins. So a recurrent state is kept this many tokens before the
# end of a long prompt. The first distance serves any prompt, since a chat template may rewrite the last tokens.
_STATE_DISTANCES = (8, 40, 72, 104, 168, 296)
_RESUMABLE_END = 256  # A window's rows and FP16 rows are kept for every length this near the end of a prompt.
_RESUMABLE_EVERY = 4096  # A long prefill that is interrupted can go on from at most about this far back.
_LOAD_SECONDS_PER_STEP = 0.05
_EVALUATED_PER_LOADED = 64  # Evaluating one token is taken to cost as much as loading this many.


class DiskMatch(NamedTuple):
    """What the folder has of a prompt."""

    length: int  # A sequence can be restored to this length.
    nodes: list[Node]  # These are its pages. The last may go on with other tokens.
    n_shared: int  # The folder has the pages of this many tokens, whether or not a sequence can go on from there.

    def is_better_than(self, n_in_memory: int) -> bool:
        """Say whether loading the whole prefix costs less than evaluating what the one in memory lacks."""
        return self.length - n_in_memory >= max(MIN_CACHED_PREFIX, self.length // _EVALUATED_PER_LOADED)


@dataclass
class _Saving:
    """How far a running request has been written."""

    n_resumable: int  # The folder could restore it to this length.
    pauses: set[int]  # It is to be made resumable at each of these lengths.
    nodes: list[Node] = field(default_factory=list)  # These full pages have been written.


class _Loading(NamedTuple):
    """A prefix that is on its way to the device."""

    length: int
    entries: deque[tuple[Part, Node]]  # These have yet to be read.


class DiskCache:
    """Decides what is written of each request and when, finds prefixes, and loads them."""

    def __init__(
        self,
        entries: DiskEntries,
        store: DeviceKVStore,
        model_id: bytes,
        head: DraftHeadCache | None,
        head_id: bytes,
        on_loaded: Callable[[int], None],
    ) -> None:
        """The ids are hashes of all that the model's and the draft head's caches depend on, apart from the tokens."""
        self.entries = entries
        self._store = store
        self._head = head
        self._on_loaded = on_loaded
        self._parts = page_parts(store)
        self._state = state_part(store)
        self._head_parts = page_parts(head.store, head_id, head.n_entries_behind) if head else []
        self._root = hashed_key(model_id + self._parts[0].tag)
        self._pages_suffice = len(self._parts) == 1 and not self._state
        self._saving: dict[Request, _Saving] = {}
        self._loading: dict[Request, _Loading] = {}

    # The next methods find a prefix and load it.

    def find(self, request: Request, n_in_memory: int) -> DiskMatch:
        """Find the longest prefix of a request. One that is much shorter than `n_in_memory` is not looked for."""
        keys = request.keys()[: min(request.max_reused, len(request.tokens) - 1)]
        two_way = TwoWaySpans(request.prompt.spans)
        path: list[Node] = []
        for node in full_nodes(self._root, keys):
            if not self.entries.has(node.key):
                break
            path.append(node)
        n_shared = len(path) * PAGE_SIZE
        lowest = max((n_in_memory - _MIN_SAVED) // PAGE_SIZE, 1)
        for number in range(len(path), lowest - 1, -1):
            for length, last in self._branches(path[number - 1], keys):
                n_shared = max(n_shared, length)
                length = two_way.round_down(length)
                nodes = [*path[:number], last]
                if length > number * PAGE_SIZE and self._can_resume(nodes, length, len(keys)):
                    return DiskMatch(length, nodes, n_shared)
        return DiskMatch(0, [], n_shared)

    def _branches(self, parent: Node, keys: np.ndarray) -> list[tuple[int, Node]]:
        """List the pages that follow `parent`, each with the length to which it agrees with `keys`, longest first."""
        branches = []
        for label in self.entries.labels_of_children(parent.key):
            page_keys = np.frombuffer(label, "<i8", len(label) // 8)
            if n_shared := common_prefix_length(page_keys, keys[parent.end :]):
                branches.append((parent.end + n_shared, Node.of(parent.key, parent.number + 1, page_keys)))
        return sorted(branches, reverse=True)

    def _can_resume(self, nodes: list[Node], length: int, position: int) -> bool:
        """Say whether a sequence can go on from `length`, with logits at `position` as accurate as fresh ones."""
        last = nodes[-1]
        if self._state and (length != last.end or not self.entries.has(self._state.key(last))):
            return False
        for part in self._parts[1:]:

            def has_page(number: int, part: PagePart = part) -> bool:
                return self.entries.has(part.key(nodes[number]))

            if part.is_exact:
                if part.states[0].reusable_length(length, position, has_page) < length:
                    return False
            elif not all(map(has_page, part.pages(length))):
                return False
        return self.entries.has(last.key)

    def _entries_of(self, parts: list[PagePart], match: DiskMatch) -> list[tuple[Part, Node]] | None:
        """List what restores `parts`, or return None if a page is missing. FP16 pages may be missing."""
        entries: list[tuple[Part, Node]] = []
        for part in parts:
            for number in part.pages(match.length):
                if self.entries.has(part.key(match.nodes[number])):
                    entries.append((part, match.nodes[number]))
                elif not part.is_exact:
                    return None
        return entries

    def _model_entries(self, match: DiskMatch) -> list[tuple[Part, Node]] | None:
        entries = self._entries_of(self._parts, match)
        if entries and self._state:
            entries.insert(0, (self._state, match.nodes[-1]))
        return entries

    def start_loading(self, request: Request, match: DiskMatch) -> None:
        """Give the request's empty sequence the length of `match`, unless the prefix has gone meanwhile."""
        entries = self._model_entries(match)
        if not entries:
            return
        self._store.restore(request.seq_id, match.length, ())
        head = self._head
        head_entries = self._entries_of(self._head_parts, match)
        if head and head_entries and head.store.has_room_to_restore(request.seq_id, match.length):
            head.store.restore(request.seq_id, match.length - head.n_entries_behind, ())
            head.resume_at(request.seq_id, match.length)
            entries += head_entries
        entries.sort(key=lambda entry: _is_exact(entry[0]))
        self._loading[request] = _Loading(match.length, deque(entries))

    def is_loading(self, request: Request) -> bool:
        """While this is true, the request's pages hold nothing that may be used."""
        return request in self._loading

    def continue_loading(self, request: Request) -> bool:
        """Load for a short while. Return False if an entry is damaged or gone, which leaves the sequence empty."""
        loading = self._loading[request]
        # The scheduler would take a sequence that resumes after a preemption for one that is ready to decode.
        may_pause = not request.n_generated
        deadline = perf_counter() + _LOAD_SECONDS_PER_STEP
        while loading.entries:
            part, node = loading.entries.popleft()
            data = self.entries.read(part.key(node))
            if data is None or not part.write(request.seq_id, node, data):
                self.entries.drop(part.key(node))
                self.forget(request)
                return False
            # The FP16 pages come last and together, since another sequence's batch might take them away.
            if may_pause and loading.entries and not _is_exact(part) and perf_counter() > deadline:
                return True
        del self._loading[request]
        self._on_loaded(loading.length)
        return True

    def forget(self, request: Request) -> None:
        """Stop following a request. If its prefix was only partly loaded, its sequence is emptied."""
        self._saving.pop(request, None)
        self.entries.set_engine_busy(bool(self._saving))
        if self._loading.pop(request, None):
            self._store.free(request.seq_id)

    # The next methods write a request's pages and states.

    def plan(self, request: Request, match: DiskMatch) -> None:
        """Choose where a request that has just started will be made resumable, and mark its prefix as used."""
        if self.entries.is_read_only:
            return
        if match.length:
            entries = [*(self._model_entries(match) or ()), *(self._entries_of(self._head_parts, match) or ())]
            self.entries.touch([part.key(node) for part, node in entries])
        start = self._store.length(request.seq_id)
        n_prompt = request.n_prompt
        pauses = set() if self._pages_suffice else {*request.checkpoints, match.n_shared}
        if self._state:
            distances = _STATE_DISTANCES if n_prompt - start >= _MIN_SAVED else _STATE_DISTANCES[:1]
            pauses.update(n_prompt - distance for distance in distances)
            # The next question may be about the same images, which should not have to be encoded again.
            pauses.update(span.end for span in request.prompt.spans[-1:])
        else:
            pauses.add(n_prompt)
        lowest = max(start + 1, match.length + _MIN_GAIN, PAGE_SIZE + 1)
        allowed = map(TwoWaySpans(request.prompt.spans).round_up, pauses if n_prompt >= _MIN_SAVED else ())
        self._saving[request] = _Saving(match.length, {pause for pause in allowed if lowest <= pause <= n_prompt})
        self.entries.set_engine_busy(True)

    def next_pause(self, request: Request, length: int) -> int:
        """Return how far one batch may take a request that has `length` tokens in the cache."""
        saving = self._saving.get(request)
        pauses = [pause for pause in saving.pauses if pause > length] if saving else []
        return min(pauses, default=len(request.tokens))

    def after_prefill_batch(self, request: Request) -> None:
        saving = self._saving.get(request)
        length = request.n_evaluated
        if not saving or request.n_prompt < _MIN_SAVED or length - saving.n_resumable < _MIN_GAIN:
            return
        is_due = length in saving.pauses or length - saving.n_resumable >= _RESUMABLE_EVERY
        ends = [length] if is_due else []
        if not self._state:
            ends.append(max(request.n_prompt - _RESUMABLE_END, PAGE_SIZE))
        self._save(request, length, ends, is_resumable=is_due)

    def after_decode_step(self, request: Request) -> None:
        saving = self._saving.get(request)
        length = len(request.tokens) - 1  # The cache may also have a token that was only predicted.
        if saving and length - max(len(saving.nodes) * PAGE_SIZE, saving.n_resumable) >= _DECODED_AT_ONCE:
            self._save(request, length, [], is_resumable=False)

    def after_last_step(self, request: Request) -> None:
        saving = self._saving.get(request)
        if not saving:
            return
        length = self._store.length(request.seq_id)
        if length >= _MIN_SAVED and length - saving.n_resumable >= _MIN_GAIN_FROM_ANSWER:
            self._save(request, length, [length], is_resumable=True)

    def _save(self, request: Request, length: int, ends: list[int], is_resumable: bool) -> None:
        """Write the new full pages up to `length`, and what the device has of the pages that any of `ends` needs.

        If it `is_resumable`, a page that is not full is written too, and so is the state.
        """
        saving = self._saving[request]
        seq_id = request.seq_id
        keys = request.keys()[:length]
        first_new = max(len(saving.nodes) - 1, 0)  # A draft head fills each page one token later than the model.
        saving.nodes += list(full_nodes(self._root, keys, saving.nodes))
        nodes = list(saving.nodes)
        if is_resumable and length % PAGE_SIZE:
            nodes.append(Node.of(nodes[-1].key, len(nodes), keys[nodes[-1].end :]))
        parts = self._parts
        if self._head and self._head_parts and self._head.catch_up_fully(seq_id, length):
            parts = parts + self._head_parts
        for part in parts:
            numbers = set(range(first_new, len(nodes))) if part.is_needed_whole else _pages_from(part, ends, len(nodes))
            for number in sorted(numbers):
                if part.is_on_device(seq_id, nodes[number]):
                    self._save_entry(part, seq_id, nodes[number])
        if is_resumable:
            if self._state:
                self._save_entry(self._state, seq_id, nodes[-1])
            saving.n_resumable = length

    def _save_entry(self, part: Part, seq_id: Hashable, node: Node) -> None:
        key = part.key(node)
        read = partial(part.read, seq_id, node)
        if key == node.key:
            self.entries.write(key, node.parent if node.number else None, node.label, read)
        else:
            self.entries.write(key, node.key, b"", read)


def _is_exact(part: Part) -> bool:
    return isinstance(part, PagePart) and part.is_exact


def _pages_from(part: PagePart, ends: list[int], n_pages: int) -> set[int]:
    """Return those of the first `n_pages` that a sequence needs to go on from any of `ends`, or from further on."""
    numbers: set[int] = set()
    for end in ends:
        numbers.update(part.pages(end), range(end // PAGE_SIZE, n_pages))
    return {number for number in numbers if number < n_pages}
