"""The scheduler decides which sequences run in a step, and with how many tokens. It runs nothing itself.

Each step is one batch of at most `n_ubatch` rows. Every decoding sequence gets one row. The requests in prefill share
a budget of rows evenly, and drafts may use what is left. The sequences of one request form a `SequenceGroup`.

A span that attends both ways, such as an image in Gemma, must lie in one batch. A request whose share is too small for
its span leaves that share to the others until they have had as many rows as the span has, and then takes it whole.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from sycl_backend import Error
from syclama.generation.admission import Admission, Admitted
from syclama.generation.sequence import Sequence, SequenceGroup, by_group
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.settings import ContextSettings
from syclama.runtime.two_way import TwoWaySpans


class Schedule(NamedTuple):
    """The work of one step."""

    decoding: list[Sequence]
    prefill: dict[Sequence, int]  # Each of these evaluates that many tokens.
    n_decode_rows: int  # The decoding sequences and their drafts may use this many rows in all.
    admitted: Admitted


class Scheduler:
    """Keeps the waiting and the running sequences, and divides each batch among the running ones."""

    def __init__(self, cache: KVCacheManager, settings: ContextSettings, is_encoder: bool) -> None:
        self._cache = cache
        self._n_ubatch = settings.n_ubatch
        self._n_shared_prefill = settings.n_shared_prefill
        self._admission = Admission(cache, settings, is_encoder)
        self.waiting = self._admission.waiting
        self.running = self._admission.running
        self._rows_owed = Counter[Sequence]()  # Another has had this many rows while each waited with a span.

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def why_refused(self, sequence: Sequence) -> Error | None:
        """Return the error that ends `sequence` at once, if no batch could ever hold one of its spans."""
        longest = TwoWaySpans(sequence.prompt.spans).longest
        if longest <= self._n_ubatch:
            return None
        return Error(f"a span of {longest} tokens attends both ways, and a batch has only {self._n_ubatch}; raise -ub")

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that has finished. The caller releases its cache."""
        self._admission.remove(sequence)
        del self._rows_owed[sequence]

    def schedule(self) -> Schedule:
        """Start the waiting sequences that can start, and plan the next batch."""
        admitted = Admitted()
        if self.waiting:
            admitted = self._admission.admit(self._prefill_budget(self._decoding()))
        decoding = self._decoding()
        prefill = self._prefill_counts(decoding)
        return Schedule(decoding, prefill, self._n_ubatch - sum(prefill.values()), admitted)

    def make_room(self, n_rows: Mapping[Sequence, int]) -> list[Sequence]:
        """Make room in the cache for a batch with these rows. Return the sequences that were preempted for it.

        Cached prefixes are evicted first. A preempted sequence must be left out of the batch.
        """
        counts = dict(n_rows)
        preempted = []
        while counts and not self._cache.make_room({sequence.seq_id: count for sequence, count in counts.items()}):
            sequence = self._admission.preempt_for_room()
            counts.pop(sequence, None)
            preempted.append(sequence)
        return preempted

    def _decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if self._admission.is_decoding(sequence)]

    def _prefill_budget(self, decoding: list[Sequence]) -> int:
        """Return how many rows of the batch go to prefill."""
        if not decoding:
            return self._n_ubatch
        n_prefilling = len(self.running) - len(decoding)
        budget = max(self._n_shared_prefill, n_prefilling)
        return min(budget, self._n_ubatch - len(decoding))

    def _prefill_counts(self, decoding: list[Sequence]) -> dict[Sequence, int]:
        """Return how many tokens of each prompt this step takes."""
        if len(decoding) == len(self.running):
            return {}
        demands = {sequence: self._demand(sequence) for sequence in self.running if sequence not in decoding}
        budget = self._prefill_budget(decoding)
        counts = _share(budget, demands)
        spans = {sequence: size for sequence, count in counts.items() if count < (size := self._next_span(sequence))}
        if spans:
            counts = self._share_beside_spans(budget, self._n_ubatch - len(decoding), demands, spans)
        counts = {sequence: self._allowed_count(sequence, count) for sequence, count in counts.items()}
        counts = {sequence: count for sequence, count in counts.items() if count}
        self._rows_owed.update(dict.fromkeys(spans.keys() - counts.keys(), max(counts.values(), default=0)))
        self._rows_owed -= Counter(counts)  # This drops the counts that are no longer positive.
        return counts

    def _demand(self, sequence: Sequence) -> int:
        """Return the most tokens of a prompt that one batch could take, were it large enough."""
        if not self._cache.continue_loading(sequence, self.running):
            return 0
        self._cache.rewind_out_of_span(sequence)
        return self._allowed_count(sequence, self._cache.max_prefill_tokens(sequence))

    def _allowed_count(self, sequence: Sequence, count: int) -> int:
        """Lower a count of the sequence's next tokens, until they have one whole two-way span or none."""
        start = self._cache.length(sequence.seq_id)
        return TwoWaySpans(sequence.prompt.spans).batch_end(start, start + count) - start

    def _next_span(self, sequence: Sequence) -> int:
        """Return the length of the two-way span that begins at the sequence's next token, or 0 if none does."""
        return TwoWaySpans(sequence.prompt.spans).length_at(self._cache.length(sequence.seq_id))

    def _share_beside_spans(
        self, budget: int, room: int, demands: Mapping[Sequence, int], spans: Mapping[Sequence, int]
    ) -> dict[Sequence, int]:
        """Divide the rows when some sequences have `spans` next, of these lengths, that their shares cannot hold.

        The first span may exceed the `budget`, and take up to the `room` that the decoding sequences leave.
        """
        waiting_groups = {sequence.group for sequence in spans}
        others = {sequence: demand for sequence, demand in demands.items() if sequence.group not in waiting_groups}
        counts: dict[Sequence, int] = {}
        for sequence in sorted(spans, key=lambda each: spans[each] - self._rows_owed[each]):
            size = spans[sequence]
            is_due = self._rows_owed[sequence] >= size or size + sum(others.values()) <= budget or not others
            if not is_due or (counts and size > budget):
                break
            if size > room:
                return {}  # No other prompt may start to decode, or the span might wait for ever.
            counts[sequence] = size
            budget = max(budget - size, 0)
        return counts | _share(budget, others)


def _share(budget: int, demands: Mapping[Sequence, int]) -> dict[Sequence, int]:
    """Divide `budget` evenly among the requests. Each spends its share on its prompts in order."""
    group_demands = {
        group: sum(demands[sequence] for sequence in sequences) for group, sequences in by_group(demands).items()
    }
    shares = _split_evenly(budget, group_demands)
    counts = {}
    for sequence, demand in demands.items():
        count = min(demand, shares[sequence.group])
        if count:
            counts[sequence] = count
            shares[sequence.group] -= count
    return counts


def _split_evenly(budget: int, demands: Mapping[SequenceGroup, int]) -> dict[SequenceGroup, int]:
    """Give each request an equal share of `budget`. What one does not need goes to the others."""
    shares: dict[SequenceGroup, int] = {}
    for group in sorted(demands, key=demands.__getitem__):
        n_left = len(demands) - len(shares)
        shares[group] = min(demands[group], budget // n_left)
        budget -= shares[group]
    return shares
