"""Checkpoints: copies of a sequence's state that are taken during prefill, for later requests to start from.

A full KV cache can be cut back to any length, so it needs none. A sliding window or a recurrent state cannot, and a
later prompt can reuse it only from a length at which a copy was kept.
"""

from collections.abc import Hashable

from syclama.runtime.kv_cache.device_store import DeviceKVStore
from syclama.runtime.kv_cache.prefix_cache import PrefixCache
from syclama.runtime.kv_cache.request import MIN_CACHED_PREFIX, CheckpointPriority, Request, new_seq_id
from syclama.runtime.states import PAGE_SIZE
from syclama.runtime.two_way import TwoWaySpans

_MIN_SPACING = MIN_CACHED_PREFIX // 3  # A prompt's checkpoints are this many tokens apart, but for its last one.


class Checkpoints:
    """Chooses the lengths at which a request's prefill pauses, and gives the prefix cache a copy at each."""

    def __init__(self, store: DeviceKVStore, prefixes: PrefixCache, is_enabled: bool) -> None:
        self._store = store
        self._prefixes = prefixes
        self._keeps_copies = is_enabled and not store.can_rewind
        # A chat template often renders a prompt's last few tokens differently in the next turn, so the last copy is
        # taken this many tokens early. The owner sets it. At 0 the prompt's end is the only checkpoint.
        self.n_rewritten = 0
        # This has the id of each request's latest copy. When the finished sequence joins the prefix cache, it must not
        # evict that copy, from which the next turn will start.
        self._latest: dict[Request, Hashable] = {}

    def last_length(self, request: Request) -> int:
        """Return the length of a prompt's last checkpoint, which is `n_rewritten` short if the state cannot rewind."""
        is_worth_a_copy = self._keeps_copies and request.n_prompt > PAGE_SIZE and request.generates
        if not self._store.can_rewind and (request.on_prefilled or is_worth_a_copy):
            # A template rewrites no image, and the next turn should not have to encode one again.
            return max(request.n_prompt - self.n_rewritten, 1, *(span.end for span in request.prompt.spans))
        return request.n_prompt

    def next_pause(self, request: Request, length: int) -> int:
        """Return how far one batch may take a request that has `length` tokens in the cache."""
        pauses = [pause for pause in (self.last_length(request), *request.checkpoints) if pause > length]
        return min(pauses, default=len(request.tokens))

    def plan(self, request: Request, source: Hashable) -> None:
        """Set `request.checkpoints` for a request that has just started from a prefix of the sequence `source`.

        They are those that it asked for, and the place where it diverges from a cached sequence that could not go
        back there. One that is too close to another, or to the start, passes its priority to that one.
        """
        candidates = request.checkpoints
        request.checkpoints = {}
        if not self._keeps_copies or request.n_generated:
            return
        start = self._store.length(request.seq_id)
        last = self.last_length(request)
        if start >= last:  # The source is already the copy that this request would take.
            self._latest.setdefault(request, source)
        if not self.n_rewritten:  # These prompts only ever grow, as a draft model's do.
            return
        n_shared = self._prefixes.longest_shared(request.keys())
        if start + MIN_CACHED_PREFIX <= n_shared < last - MIN_CACHED_PREFIX:
            candidates = candidates | {n_shared: CheckpointPriority.BRANCH}
        two_way = TwoWaySpans(request.prompt.spans)
        allowed = [(min(two_way.round_up(length), last), priority) for length, priority in candidates.items()]
        previous = start
        for length, priority in sorted(allowed):
            is_far_enough = length >= previous + _MIN_SPACING and length >= MIN_CACHED_PREFIX
            if length == last or is_far_enough:
                request.checkpoints[length] = priority
                previous = length
            elif start <= length and previous == start:
                self._prefixes.raise_priority(source, priority)
            elif previous in request.checkpoints:
                request.checkpoints[previous] = max(request.checkpoints[previous], priority)

    def keep_if_reached(self, request: Request) -> None:
        """Copy the request's sequence if its latest batch of prefill ended at a checkpoint."""
        is_last = request.n_evaluated == self.last_length(request)
        if is_last and request.on_prefilled:
            request.on_prefilled()
        if self._keeps_copies and (is_last or request.n_evaluated in request.checkpoints):
            copy_id = new_seq_id()
            self._store.fork(request.seq_id, copy_id)
            priority = request.checkpoints.get(request.n_evaluated, CheckpointPriority.PLAIN)
            self._prefixes.add(copy_id, request.keys(), priority)
            self._latest[request] = copy_id

    def keep_whole(self, request: Request) -> None:
        """Hand the request's own sequence to the prefix cache, beside its latest checkpoint."""
        self._prefixes.add(request.seq_id, request.keys(), spared=self._latest.get(request))

    def forget(self, request: Request) -> None:
        self._latest.pop(request, None)
