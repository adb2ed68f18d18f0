"""Turns the sequences of a step into one batch for the model, and divides the results among them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from syclama.generation.drafter import Drafter
from syclama.generation.sequence import Sequence
from syclama.runtime.batch import Input, hidden_by_input
from syclama.runtime.executor import ModelExecutor


class BatchEntry(NamedTuple):
    """One sequence's rows in a batch."""

    input: Input
    draft: list[int]  # These guesses are the last of the input's tokens.


class BatchOutput(NamedTuple):
    """Each sequence's part of a batch's results."""

    logits: dict[Sequence, np.ndarray]  # Each is [rows, n_vocab], and is valid until the next batch.
    hidden_states: dict[Sequence, np.ndarray]  # Each is [rows, n_embd]. There are none if nothing needs any.


class BatchRunner:
    """Runs the model over a step's sequences. It neither chooses them nor samples."""

    def __init__(self, executor: ModelExecutor) -> None:
        self._executor = executor
        self._network = executor.memory_plan.network
        # This buffer is reused, and grows to the largest batch.
        self._logits = np.empty((0, self._network.n_logits), np.float32)

    def entry(self, sequence: Sequence, count: int, draft: list[int], drafter: Drafter | None) -> BatchEntry:
        """Describe the next `count` tokens of `sequence` that the cache lacks, followed by `draft`."""
        start = self._executor.cache.length(sequence.seq_id)
        tokens = sequence.tokens[start : start + count] + draft
        n_logits, n_hidden_only = sequence.output_counts(start, start + count)
        if drafter and drafter.needs_all_hidden_states and sequence.generates:
            n_hidden_only = count - n_logits
        rows = Input(
            tokens,
            sequence.prompt.positions(start, start + len(tokens)),
            n_logits=n_logits + len(draft),
            seq_id=sequence.seq_id,
            n_hidden_only=n_hidden_only,
            spans=sequence.prompt.spans_between(start, start + count),
        )
        return BatchEntry(rows, draft)

    def forward(self, entries: Mapping[Sequence, BatchEntry], drafter: Drafter | None) -> BatchOutput:
        """Run the model. If it raises an error, no sequence has changed."""
        batch = [entry.input for entry in entries.values()]
        n_logits = sum(each.n_logits for each in batch)
        n_hidden_only = sum(each.n_hidden_only for each in batch)
        if n_logits > len(self._logits):
            self._logits = np.empty((n_logits, self._network.n_logits), np.float32)
        logits = self._logits[:n_logits]
        hidden_states = {}
        if n_hidden_only or (drafter and drafter.needs_hidden_states):
            hidden = np.empty((n_logits + n_hidden_only, self._network.n_embd), np.float32)
            self._executor.forward(batch, logits, hidden)
            hidden_states = dict(zip(entries, hidden_by_input(batch, hidden), strict=True))
        else:
            self._executor.forward(batch, logits)
        if self._network.generates:
            logits[:, self._network.suppressed_tokens] = -np.inf
        logits_by_sequence = {}
        first_row = 0
        for sequence, entry in entries.items():
            logits_by_sequence[sequence] = logits[first_row : first_row + entry.input.n_logits]
            first_row += entry.input.n_logits
        return BatchOutput(logits_by_sequence, hidden_states)
