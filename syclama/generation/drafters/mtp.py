"""Drafts from a model's multi-token prediction (MTP) head, or from an assistant model such as Gemma 4's.

A head takes the target model's hidden state at one position, with the token after it, and predicts the token after
that. Most heads have a KV cache of their own, with one entry for each such pair. An assistant has none, and attends to
the target's cache.

Entries are made in batches, so that a head which is not drafting costs next to nothing. Missing entries make the
guesses worse, but never make the text wrong.

On a GPU the host only queues a draft. Each guess, and each hidden state but a long prompt's, stays on the device.
"""

from collections import abc
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from graphs.sampling import Pick
from syclama.generation.drafter import Drafter
from syclama.generation.drafters.vocabulary import DraftVocabulary
from syclama.generation.sequence import Sequence
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.hidden_pool import HiddenState, PooledState

_MAX_PENDING = 32  # This many entries may wait before they are made in a batch.
_MAX_PENDING_IN_DRAFT = _MAX_PENDING // 4  # This many may be made as part of a draft's first batch.


@dataclass
class _Progress:
    """How far the head has followed one sequence.

    Of the target's `length` positions, the first `n_skipped` have no entry and never will. The last `len(hidden)` are
    pending. The head's cache has those in between.
    """

    length: int
    n_skipped: int
    hidden: list[HiddenState] = field(default_factory=list)  # Each pending position has one.
    next_tokens: list[int] = field(default_factory=list)  # The token after each is known, except for the last.

    @property
    def n_entries(self) -> int:
        return self.length - self.n_skipped - len(self.hidden)


class MtpDrafter(Drafter):
    """Runs the head beside its target model, and follows each truncation, fork and release in the target's cache."""

    name = "its head"
    needs_hidden_states = True
    n_entries_behind = 1

    def __init__(self, target: ModelExecutor) -> None:
        head_plan = target.memory_plan.head
        assert head_plan
        self.executor = ModelExecutor(target.device, head_plan)
        self._cache = self.executor.cache
        self.store = self._cache.store  # The target's cache manager saves and restores the entries through this.
        self._network = head_plan.network
        self.vocabulary = DraftVocabulary(self.executor, target.memory_plan.network)
        self._n_ubatch = head_plan.settings.n_ubatch
        self._pool = head_plan.graph_builder.buffers.hidden_pool
        self._n_spare_states = 2 * head_plan.settings.n_sequences  # A guess reads one for a sequence, and writes one.
        self._has_cache = not self._network.uses_target_cache
        self.needs_all_hidden_states = self._has_cache
        self._progress: dict[Hashable, _Progress] = {}
        # This stands in for a hidden state that was not kept.
        self._zero_hidden = np.zeros(target.memory_plan.network.residual_width, np.float32)
        target.cache.add_observer(self)
        if self._has_cache:
            target.cache.add_draft_head(self)

    def reserve_hidden_states(self, count: int) -> list[PooledState] | None:
        pool = self._pool
        n_needed = count + self._n_spare_states
        if not pool or n_needed > pool.rows.count:
            return None
        if n_needed > pool.n_free:
            self._release_hidden_states()
        return pool.take(count) if n_needed <= pool.n_free else None

    def _release_hidden_states(self) -> None:
        """Leave each sequence only its last hidden state. Finished sequences would otherwise fill the pool."""
        for seq_id, progress in list(self._progress.items()):
            if self._has_cache:
                self._catch_up(seq_id)
            elif progress.hidden:
                self._progress[seq_id] = _Progress(progress.length, progress.length - 1, progress.hidden[-1:])

    def observe(
        self, sequence: Sequence, start: int, tokens: abc.Sequence[int], hidden: abc.Sequence[HiddenState]
    ) -> None:
        seq_id = sequence.seq_id
        if not self._has_cache:  # `hidden` has only the last rows, and nothing before them is needed.
            end = start + len(tokens)
            next_tokens = list(tokens[len(tokens) - len(hidden) + 1 :])
            self._progress[seq_id] = _Progress(end, end - len(hidden), list(hidden), next_tokens)
            return
        progress = self._progress_at(seq_id, start)
        if len(progress.next_tokens) >= _MAX_PENDING:
            progress = self._catch_up(seq_id)
        progress.next_tokens += tokens if start else tokens[1:]  # A sequence's first token follows no hidden state.
        progress.hidden += list(hidden)
        progress.length += len(tokens)

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guess one token for all sequences in each batch, feeding the head its own hidden states after the first."""
        if limits:
            self.vocabulary.follow(limits)
        sequences = {sequence.seq_id: sequence for sequence in limits}
        batch = [self._first_input(sequence, self._n_ubatch // len(limits)) for sequence in limits]
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in limits}
        try:
            while batch and self._cache.has_room({each.seq_id: len(each.tokens) for each in batch}):
                drafting = [sequences[each.seq_id] for each in batch]
                is_last_batch = all(len(drafts[sequence]) + 1 >= limits[sequence] for sequence in drafting)
                tokens, hidden = self._guess(batch, needs_hidden=not is_last_batch)
                next_batch = []
                for row, sequence in enumerate(drafting):
                    drafts[sequence].append(tokens[row])
                    if len(drafts[sequence]) < limits[sequence]:
                        next_batch.append(self._next_input(batch[row], tokens[row], hidden[row]))
                batch = next_batch
        finally:
            if self._has_cache:
                for seq_id in sequences:
                    self._drop_guessed_entries(seq_id)
        return drafts

    def _guess(self, batch: list[Input], needs_hidden: bool) -> tuple[abc.Sequence[int], abc.Sequence[HiddenState]]:
        """Run the head. Return each input's likeliest next token, and its hidden state if that is needed."""
        n_hidden = len(batch) if needs_hidden else 0
        if self._pool and self.executor.samples_on_device:
            states = self._pool.take(n_hidden)
            return self.executor.submit(batch, [Pick()] * len(batch), n_candidates=1, hidden=states), states
        logits = np.empty((len(batch), self._network.n_vocab), np.float32)
        hidden = np.empty((n_hidden, len(self._zero_hidden)), np.float32)
        self.executor.forward(batch, logits, hidden)
        logits[:, self._network.suppressed_tokens] = -np.inf
        return logits.argmax(axis=1).tolist(), list(hidden)

    def _first_input(self, sequence: Sequence, max_rows: int) -> Input:
        """Return the rows that give a sequence's first guess. They include the pending entries, if those are few."""
        seq_id = sequence.seq_id
        length = len(sequence.tokens) - 1  # The target has not evaluated the last token.
        progress = self._progress_at(seq_id, length)
        if not self._has_cache:
            hidden = progress.hidden[-1] if progress.hidden else self._zero_hidden
            return Input(sequence.tokens[-1:], [length], 1, seq_id, target_hidden=[hidden])
        if len(progress.hidden) > min(max_rows, _MAX_PENDING_IN_DRAFT):
            progress = self._catch_up(seq_id)
        return self._pending_input(seq_id, [*progress.next_tokens, sequence.tokens[-1]], n_logits=1)

    def _next_input(self, previous: Input, token: int, hidden: HiddenState) -> Input:
        position = previous.positions[-1]
        if self._has_cache:  # An assistant guesses every token from the same position.
            position += 1
        return Input([token], [position], 1, previous.seq_id, target_hidden=[hidden])

    def _pending_input(self, seq_id: Hashable, tokens: abc.Sequence[int], n_logits: int) -> Input:
        """Pair `tokens` with the first pending hidden states."""
        progress = self._progress[seq_id]
        first = progress.length - len(progress.hidden) + 1
        hidden = progress.hidden[: len(tokens)]
        return Input(tokens, range(first, first + len(tokens)), n_logits, seq_id, target_hidden=hidden)

    def _drop_guessed_entries(self, seq_id: Hashable) -> None:
        """After a draft, keep the entries that were pending, except the last, whose next token `observe` will bring."""
        progress = self._progress[seq_id]
        if self._cache.length(seq_id) > progress.n_entries:
            progress.hidden = progress.hidden[-1:]
            progress.next_tokens = []
            self._cache.truncate(progress.n_entries, seq_id)

    def _progress_at(self, seq_id: Hashable, length: int) -> _Progress:
        """Return the progress of a sequence of `length`. If the head has lost track of it, start afresh from there."""
        if seq_id not in self._progress or self._progress[seq_id].length != length:
            self.free(seq_id)
            self.resume_at(seq_id, length)
        return self._progress[seq_id]

    def _catch_up(self, seq_id: Hashable) -> _Progress:
        """Make all pending entries whose next token is known. If they do not fit, drop the sequence's entries."""
        progress = self._progress[seq_id]
        while self._has_cache and progress.next_tokens:
            count = min(len(progress.next_tokens), self._n_ubatch)
            if not self._cache.has_room({seq_id: count}):
                self.free(seq_id)
                return self.resume_at(seq_id, progress.length)
            batch = [self._pending_input(seq_id, progress.next_tokens[:count], n_logits=0)]
            if self.executor.samples_on_device:
                self.executor.submit(batch, picks=[], n_candidates=0)
            else:
                self.executor.forward(batch)
            progress.next_tokens = progress.next_tokens[count:]
            progress.hidden = progress.hidden[count:]
        return progress

    # The target's cache manager calls the remaining methods.

    def resume_at(self, seq_id: Hashable, length: int) -> _Progress:
        """Continue a sequence of `length` tokens from the entries in the head's cache, which end one before."""
        n_entries = self._cache.length(seq_id) if self._has_cache else 0
        n_skipped = max(length - 1, 0) - n_entries
        hidden: list[HiddenState] = [self._zero_hidden] if length else []
        self._progress[seq_id] = _Progress(length, n_skipped, hidden)
        return self._progress[seq_id]

    def catch_up_fully(self, seq_id: Hashable, length: int) -> bool:
        """Make the entries that are pending, and say whether the head's cache then has all of them."""
        self._progress_at(seq_id, length)
        return length > 1 and not self._catch_up(seq_id).n_skipped

    def truncate(self, length: int, seq_id: Hashable) -> None:
        progress = self._progress.get(seq_id)
        if not progress or length >= progress.length:
            return
        n_pending = len(progress.hidden) - (progress.length - length)
        if n_pending > 0:
            hidden = progress.hidden[:n_pending]
            next_tokens = progress.next_tokens[: n_pending - 1]
            self._progress[seq_id] = _Progress(length, progress.n_skipped, hidden, next_tokens)
        else:
            self._cache.truncate(max(length - 1 - progress.n_skipped, 0), seq_id)
            self.resume_at(seq_id, length)

    def fork(self, source: Hashable, target: Hashable) -> None:
        if source not in self._progress:
            return
        progress = self._catch_up(source)  # Both sequences then share the entries.
        self._progress[target] = replace(progress, hidden=list(progress.hidden), next_tokens=list(progress.next_tokens))
        if progress.n_entries:
            self._cache.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        self._progress.pop(seq_id, None)
        self._cache.free(seq_id)
