"""A draft head at work beside its model.

Its cache has an entry for each position: that position's hidden state, with the token after it. Entries are made in
batches, so that a head which is not drafting costs next to nothing. Whatever it lacks makes its guesses worse, and
nothing wrong.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor

_MOST_WAITING = 32  # entries


@dataclass
class _Trail:
    """Of a sequence's `length` positions, the cache lacks the first `skipped` and the last `len(hidden)`."""

    length: int
    skipped: int
    hidden: list[np.ndarray] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # that follow all but the last of those

    @property
    def n_entries(self) -> int:
        return self.length - self.skipped - len(self.hidden)


class MtpDrafter:
    def __init__(self, main: ModelExecutor) -> None:
        assert main.memory_plan.head
        self.executor, self._network = ModelExecutor(main.device, main.memory_plan.head), main.memory_plan.head.network
        self._n_ubatch, self._trails = self.executor.memory_plan.settings.n_ubatch, dict[Hashable, _Trail]()
        self._unknown = np.zeros(main.memory_plan.network.n_embd, np.float32)  # stands for a hidden state that is gone
        self.has_cache = not self._network.uses_target_cache
        main.shadows.append(self)

    def start_at(self, seq_id: Hashable, length: int) -> _Trail:
        """Go on from `length`, with the entries that its cache holds, which end one before."""
        skipped = max(length - 1, 0) - self.executor.length(seq_id) * self.has_cache
        self._trails[seq_id] = _Trail(length, skipped, [self._unknown] * bool(length))
        return self._trails[seq_id]

    def _trail(self, seq_id: Hashable, length: int) -> _Trail:
        if seq_id not in self._trails or self._trails[seq_id].length != length:
            self.free(seq_id)
            self.start_at(seq_id, length)
        return self._trails[seq_id]

    def follow(self, seq_id: Hashable, start: int, tokens: Sequence[int], hidden: np.ndarray) -> None:
        """The model has evaluated `tokens`. A head with no cache needs the hidden states of the wanted ones alone."""
        if not self.has_cache:
            end = start + len(tokens)
            self._trails[seq_id] = _Trail(
                end, end - len(hidden), list(hidden), list(tokens[len(tokens) - len(hidden) + 1 :])
            )
            return
        trail = self._trail(seq_id, start)
        if len(trail.tokens) >= _MOST_WAITING:
            trail = self.catch_up(seq_id)
        trail.tokens += tokens[not start :]
        trail.hidden += list(hidden)
        trail.length += len(tokens)

    def _waiting(self, seq_id: Hashable, tokens: Sequence[int], n_logits: int) -> Input:
        trail = self._trails[seq_id]
        first = trail.length - len(trail.hidden) + 1
        return Input(
            tokens, range(first, first + len(tokens)), n_logits, seq_id, carried=np.stack(trail.hidden[: len(tokens)])
        )

    def catch_up(self, seq_id: Hashable) -> _Trail:
        """Make all entries that can be made."""
        trail = self._trails[seq_id]
        while self.has_cache and (count := min(len(trail.tokens), self._n_ubatch)):
            if not self.executor.has_room({seq_id: count}):
                self.free(seq_id)
                return self.start_at(seq_id, trail.length)
            self.executor.forward([self._waiting(seq_id, trail.tokens[:count], 0)])
            trail.tokens, trail.hidden = trail.tokens[count:], trail.hidden[count:]
        return trail

    def is_whole(self, seq_id: Hashable, length: int) -> bool:
        """Bring its cache up to date, and say whether that has every entry."""
        self._trail(seq_id, length)
        return self.has_cache and length > 1 and not self.catch_up(seq_id).skipped

    def draft(
        self, texts: Mapping[Hashable, Sequence[int]], counts: Mapping[Hashable, int]
    ) -> dict[Hashable, list[int]]:
        """So many guesses for each text, of which the model has evaluated all but the last token."""
        batch = [self._opening(seq_id, text, self._n_ubatch // len(texts)) for seq_id, text in texts.items()]
        drafts: dict[Hashable, list[int]] = {seq_id: [] for seq_id in texts}
        try:
            while batch and self.executor.has_room({each.seq_id: len(each.tokens) for each in batch}):
                logits = np.empty((len(batch), self._network.n_vocab), np.float32)
                hidden = np.empty((len(batch), len(self._unknown)), np.float32)
                goes_on = [len(drafts[each.seq_id]) + 1 < counts[each.seq_id] for each in batch]
                self.executor.forward(batch, logits, hidden if any(goes_on) else None)
                logits[:, self._network.suppressed_tokens] = -np.inf
                for each, token in zip(batch, logits.argmax(1).tolist(), strict=True):
                    drafts[each.seq_id].append(token)
                batch = [
                    Input(
                        drafts[each.seq_id][-1:],
                        [each.positions[-1] + self.has_cache],
                        1,
                        each.seq_id,
                        carried=row[None],
                    )
                    for each, row, more in zip(batch, hidden, goes_on, strict=True)
                    if more
                ]
        finally:
            for seq_id in texts if self.has_cache else ():
                trail = self._trails[seq_id]
                if self.executor.length(seq_id) > trail.n_entries:
                    trail.hidden, trail.tokens = trail.hidden[-1:], []
                    self.executor.truncate(trail.n_entries, seq_id)
        return drafts

    def _opening(self, seq_id: Hashable, text: Sequence[int], most_rows: int) -> Input:
        trail = self._trail(seq_id, length := len(text) - 1)
        if not self.has_cache:
            return Input(text[-1:], [length], 1, seq_id, carried=[self._unknown, *trail.hidden][-1][None])
        if len(trail.hidden) > min(most_rows, _MOST_WAITING // 4):
            trail = self.catch_up(seq_id)
        return self._waiting(seq_id, [*trail.tokens, text[-1]], 1)

    def truncate(self, length: int, seq_id: Hashable) -> None:
        if not (trail := self._trails.get(seq_id)) or length >= trail.length:
            return
        if (kept := len(trail.hidden) - trail.length + length) > 0:
            self._trails[seq_id] = _Trail(length, trail.skipped, trail.hidden[:kept], trail.tokens[: kept - 1])
        else:
            self.executor.truncate(max(length - 1 - trail.skipped, 0), seq_id)
            self.start_at(seq_id, length)

    def fork(self, source: Hashable, target: Hashable) -> None:
        if source in self._trails:
            trail = self.catch_up(source)  # so that both share the entries
            self._trails[target] = replace(trail, hidden=list(trail.hidden), tokens=list(trail.tokens))
            if trail.n_entries:
                self.executor.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        self._trails.pop(seq_id, None)
        self.executor.free(seq_id)
