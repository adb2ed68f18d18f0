"""Turns the sequences of a step into one batch for the model, and divides the results among them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from syclama.generation.drafter import Drafter
from syclama.generation.image_encoding import ImageEncoding
from syclama.generation.sequence import Sequence
from syclama.logits import Logits
from syclama.runtime.batch import Input, output_rows_by_input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.hidden_pool import PooledState
from syclama.runtime.pending import PendingToken
from syclama.runtime.scoring import Target
from syclama.sampling import Logprobs

Row = TypeVar("Row")


class BatchEntry(NamedTuple):
    """One sequence's rows in a batch."""

    start: int  # The cache had this many of its tokens before the batch.
    input: Input
    draft: list[int]  # These guesses are the last of the input's tokens.
    scored: range = range(0)  # These positions are the first with logits, which only score the prompt's next tokens.

    @property
    def n_sampled(self) -> int:
        """The number of rows whose logits go to the sequence."""
        return self.input.n_logits - len(self.scored)


@dataclass
class RunningBatch:
    """A batch that has started, and each sequence's part of its results."""

    entries: dict[Sequence, BatchEntry]
    # An array is [rows, n_embd]. There are none if nothing needs any.
    hidden_states: Mapping[Sequence, np.ndarray | list[PooledState]]
    # A batch has either whole logits, which are valid until the next batch, or the tokens that the device predicts.
    logits: dict[Sequence, list[Logits]] = field(default_factory=dict)
    predicted: dict[Sequence, list[PendingToken]] = field(default_factory=dict)
    scores: dict[Sequence, list[Logprobs]] = field(default_factory=dict)  # These belong to the entries' `scored`.

    @property
    def is_on_device(self) -> bool:
        return bool(self.predicted)

    def wait(self) -> dict[Sequence, list[Logits]]:
        """Return the logits of each sequence's rows."""
        if not self.is_on_device:
            return self.logits
        return {sequence: [token.candidates() for token in self.predicted[sequence]] for sequence in self.entries}


class BatchRunner:
    """Runs the model over a step's sequences. It neither chooses them nor samples."""

    def __init__(self, executor: ModelExecutor, images: ImageEncoding | None) -> None:
        self._executor = executor
        self._images = images
        self._network = executor.memory_plan.network
        # This buffer is reused, and grows to the largest batch.
        self._logits = np.empty((0, self._network.n_logits), np.float32)

    def entry(self, sequence: Sequence, count: int, draft: list[int], drafter: Drafter | None) -> BatchEntry:
        """Describe the next `count` tokens of `sequence` that the cache lacks, followed by `draft`."""
        start = self._executor.cache.length(sequence.seq_id)
        tokens = sequence.tokens[start : start + count] + draft
        n_logits, n_hidden_only = sequence.output_counts(start, start + count)
        scored = sequence.prompt_scores.missing(start, start + count) if sequence.prompt_scores else range(0)
        n_logits += len(scored)
        if drafter and drafter.needs_all_hidden_states and sequence.generates:
            n_hidden_only = count - n_logits
        rows = Input(
            tokens,
            sequence.prompt.positions(start, start + len(tokens)),
            n_logits=n_logits + len(draft),
            seq_id=sequence.seq_id,
            n_hidden_only=n_hidden_only,
            spans=sequence.prompt.spans_between(
                start, start + count, self._images.embeddings if self._images else None
            ),
        )
        return BatchEntry(start, rows, draft, scored)

    def start(self, entries: dict[Sequence, BatchEntry], drafter: Drafter | None) -> RunningBatch:
        """Run the model, or only queue it if the device samples. If that raises an error, no sequence has changed."""
        n_logits = sum(entry.input.n_logits for entry in entries.values())
        n_hidden_only = sum(entry.input.n_hidden_only for entry in entries.values())
        needs_hidden = n_hidden_only or (drafter and drafter.needs_hidden_states)
        n_hidden = n_logits + n_hidden_only if needs_hidden else 0
        only_samples = all(sequence.generates and not entry.scored for sequence, entry in entries.items())
        if n_logits and self._executor.samples_on_device and only_samples:
            states = drafter.reserve_hidden_states(n_hidden) if drafter and n_hidden else []
            if states is not None:
                return self._submit(entries, states, is_ahead=False)
        return self._forward(entries, n_hidden)

    def start_ahead(self, previous: RunningBatch) -> RunningBatch:
        """Queue a batch of the one token that the device predicts for each sequence of `previous`."""
        entries = {}
        for sequence in previous.entries:
            start = self._executor.cache.length(sequence.seq_id)
            positions = sequence.prompt.positions(start, start + 1)
            entries[sequence] = BatchEntry(
                start, Input(previous.predicted[sequence], positions, 1, sequence.seq_id), []
            )
        return self._submit(entries, [], is_ahead=True)

    def _submit(self, entries: dict[Sequence, BatchEntry], states: list[PooledState], is_ahead: bool) -> RunningBatch:
        batch = [entry.input for entry in entries.values()]
        picks = []
        for sequence, entry in entries.items():
            picks += [sequence.sampler.pick(n_before=1 if is_ahead else 0)] * entry.input.n_logits
        n_candidates = max(sequence.sampler.n_candidates for sequence in entries)
        tokens = self._executor.submit(batch, picks, n_candidates, states, is_ahead)
        hidden_states = {}
        if states:
            for sequence, rows in zip(entries, output_rows_by_input(batch), strict=True):
                hidden_states[sequence] = [states[row] for row in rows]
        return RunningBatch(entries, hidden_states, predicted=_by_sequence(entries, tokens))

    def _forward(self, entries: dict[Sequence, BatchEntry], n_hidden: int) -> RunningBatch:
        batch = [entry.input for entry in entries.values()]
        n_logits = sum(entry.n_sampled for entry in entries.values())
        if n_logits > len(self._logits):
            self._logits = np.empty((n_logits, self._network.n_logits), np.float32)
        logits = self._logits[:n_logits]
        hidden = np.empty((n_hidden, self._hidden_width(entries)), np.float32)
        scores = {}
        if any(entry.scored for entry in entries.values()):
            scores = self._forward_and_score(entries, logits, hidden)
        else:
            self._executor.forward(batch, logits, hidden)
        network = self._network
        if network.generates:
            logits[:, network.suppressed_tokens] = -np.inf
        hidden_states = {}
        if n_hidden:
            for sequence, rows in zip(entries, output_rows_by_input(batch), strict=True):
                # A sequence that generates needs them for a draft head, and any other for its embedding.
                columns = slice(network.residual_width) if sequence.generates else slice(-network.n_embd, None)
                hidden_states[sequence] = hidden[rows, columns]
        return RunningBatch(entries, hidden_states, logits=_by_sequence(entries, list(logits)), scores=scores)

    def _forward_and_score(
        self, entries: dict[Sequence, BatchEntry], logits: np.ndarray, hidden: np.ndarray
    ) -> dict[Sequence, list[Logprobs]]:
        batch = [entry.input for entry in entries.values()]
        sampled_rows = _by_sequence(entries, list(logits))
        requests: list[Target | np.ndarray] = []
        for sequence, entry in entries.items():
            if scores := sequence.prompt_scores:
                requests += [Target(sequence.tokens[position + 1], scores.n_top) for position in entry.scored]
            requests += sampled_rows[sequence]
        rows = iter(self._executor.forward_and_score(batch, requests, hidden))
        return {sequence: list(islice(rows, len(entry.scored))) for sequence, entry in entries.items()}

    def _hidden_width(self, sequences: Collection[Sequence]) -> int:
        """A residual of several streams goes to a draft head as it is, whereas an embedding is collapsed from it."""
        network = self._network
        return sum({network.residual_width if sequence.generates else network.n_embd for sequence in sequences})


def _by_sequence(entries: Mapping[Sequence, BatchEntry], rows: list[Row]) -> dict[Sequence, list[Row]]:
    """Divide a list with an item for each row whose logits go to its sequence."""
    remaining = iter(rows)
    return {sequence: list(islice(remaining, entry.n_sampled)) for sequence, entry in entries.items()}
