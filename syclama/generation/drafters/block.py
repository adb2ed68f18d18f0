"""Drafts from a block drafter, such as DFlash, which makes all of a draft's guesses in one pass.

The drafter's KV cache has an entry for each of the target's tokens. Each batch of the target leaves the hidden states
that it needs, the "taps", on the device, and they become entries at once. So the entries of rejected guesses are simply
truncated with the target's. Missing entries make the guesses worse, but never make the text wrong.

Positions count the tokens, even where the target gives all of an image's tokens one position.
"""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from syclama.generation.drafter import Drafter
from syclama.generation.drafters.vocabulary import DraftVocabulary
from syclama.generation.sequence import Sequence
from syclama.layers.block_drafter import BlockDrafter
from syclama.runtime.batch import BatchShape, Input
from syclama.runtime.block_guesser import BlockGuesser
from syclama.runtime.executor import ModelExecutor

_FLOAT_BYTES = 4


class DFlashDrafter(Drafter):
    """Runs the drafter beside its target, and follows each batch, truncation, fork and release of the target's."""

    name = "DFlash"
    guesses_at_once = True
    n_entries_behind = 0

    def __init__(self, target: ModelExecutor) -> None:
        plan = target.memory_plan.head
        assert plan and isinstance(plan.network, BlockDrafter)
        self._network = plan.network
        self.executor = ModelExecutor(target.device, plan)
        self._cache = self.executor.cache
        self.store = self._cache.store  # The target's cache manager saves and restores the entries through this.
        self.vocabulary = DraftVocabulary(self.executor, target.memory_plan.network)
        self._guesser = BlockGuesser(self.executor, plan.network)
        self._n_ubatch = plan.settings.n_ubatch
        self._max_guesses = min(plan.network.block_size - 1, plan.graph_builder.buffers.n_logit_rows)
        self._taps = target.memory_plan.graph_builder.buffers.taps
        self._input = plan.graph_builder.buffers.target_hidden
        # A batch's padding is computed too, from whatever these rows hold.
        target.device.write(self._input.place, np.zeros((self._input.count, self._input.stride), np.float32))
        # This many of each sequence's first tokens have no entry. The least recently used sequence comes first.
        self._n_skipped: dict[Hashable, int] = {}
        target.after_layers = self._follow_batch
        target.cache.add_observer(self)
        target.cache.add_draft_head(self)

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        blocks_per_batch = self._n_ubatch // self._network.block_size
        if not limits or not blocks_per_batch:
            return {}
        self.vocabulary.follow(limits)
        n_guesses = min(max(limits.values()), self._max_guesses)
        sequences = list(limits)
        drafts: dict[Sequence, list[int]] = {}
        for first in range(0, len(sequences), blocks_per_batch):
            drafts |= self._guess(sequences[first : first + blocks_per_batch], n_guesses)
        return {sequence: draft[: limits[sequence]] for sequence, draft in drafts.items()}

    def _guess(self, sequences: list[Sequence], n_guesses: int) -> dict[Sequence, list[int]]:
        """Run a whole block for each sequence, as the drafter was trained, however few guesses are wanted of it."""
        size = self._network.block_size
        blocks = []
        for sequence in sequences:
            start = len(sequence.tokens) - 1  # The target has not evaluated the last token.
            tokens = [sequence.tokens[-1], *[self._network.mask_token] * (size - 1)]
            positions = range(start, start + size)
            n_trailing = size - 1 - n_guesses
            blocks.append(Input(tokens, positions, n_guesses, sequence.seq_id, n_trailing=n_trailing, is_two_way=True))
        if not self._prepare(blocks):
            return {}
        n_entries = {block.seq_id: self._cache.length(block.seq_id) for block in blocks}
        try:
            guesses = list(self._guesser.guess(blocks))
        finally:
            for seq_id, length in n_entries.items():
                self._cache.truncate(length, seq_id)
        return {sequence: guesses[index * n_guesses :][:n_guesses] for index, sequence in enumerate(sequences)}

    def _follow_batch(self, shape: BatchShape) -> None:
        """Make the entries for the target's latest batch, before its next one overwrites the taps."""
        row_bytes = _FLOAT_BYTES * self._taps.stride
        first_row = 0
        for batch in self._batches_for(shape):
            n_rows = sum(len(each.tokens) for each in batch)
            if self._prepare(batch):
                self.executor.device.copy(self._input.place, self._taps.part(first_row, 1).place, n_rows * row_bytes)
                if self.executor.samples_on_device:
                    self.executor.submit(batch, picks=[], n_candidates=0)
                else:
                    self.executor.forward(batch)
            first_row += n_rows

    def _batches_for(self, shape: BatchShape) -> Iterator[list[Input]]:
        """Divide the target's rows, in their order, among the drafter's smaller batches.

        A draft is never divided, since a sliding window can only go back within its latest batch.
        """
        batch: list[Input] = []
        n_free_rows = self._n_ubatch
        for seq_id, count in shape.rows.counts.items():
            end = shape.lengths[seq_id]
            for start in range(end - count, end, self._n_ubatch):
                positions = range(start, min(start + self._n_ubatch, end))
                if len(positions) > n_free_rows:
                    yield batch
                    batch = []
                    n_free_rows = self._n_ubatch
                batch.append(Input([0] * len(positions), positions, 0, seq_id))  # The tokens are not read.
                n_free_rows -= len(positions)
        yield batch

    def _prepare(self, batch: list[Input]) -> bool:
        """Make each sequence's entries end where its input starts, and find room. Say whether there is enough."""
        for each in batch:
            start = each.positions[0]
            n_skipped = self._n_skipped.pop(each.seq_id, 0)
            if n_skipped + self._cache.length(each.seq_id) != start:  # Entries were lost, so it starts afresh.
                self._cache.free(each.seq_id)
                n_skipped = start
            self._n_skipped[each.seq_id] = n_skipped
        # The drafter may have sliding windows where its target has none, and then holds fewer finished sequences.
        counts = {each.seq_id: len(each.tokens) for each in batch}
        while not self._cache.has_room(counts):
            oldest = next(iter(self._n_skipped))
            if oldest in counts:
                return False
            self.free(oldest)
        return True

    # The target's cache manager calls the remaining methods.

    def resume_at(self, seq_id: Hashable, length: int) -> None:
        self._n_skipped[seq_id] = length - self._cache.length(seq_id)

    def catch_up_fully(self, seq_id: Hashable, length: int) -> bool:
        """Say whether the cache has all of a sequence's entries. None is ever pending."""
        return 0 < length == self._cache.length(seq_id) and not self._n_skipped[seq_id]

    def truncate(self, length: int, seq_id: Hashable) -> None:
        if seq_id in self._n_skipped:
            self._cache.truncate(max(length - self._n_skipped[seq_id], 0), seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        if self._cache.length(source):
            self._cache.fork(source, target)
            self._n_skipped[target] = self._n_skipped[source]

    def free(self, seq_id: Hashable) -> None:
        self._n_skipped.pop(seq_id, None)
        self._cache.free(seq_id)
