"""Tracks which slot holds which sequence's recurrent state, and at which length. No device is involved.

A recurrent state cannot be truncated as a KV cache can. To go back, a sequence needs a checkpoint: its state at an
earlier length. A batch reads a state from one slot and may write it to another, so keeping a checkpoint costs no copy.

Speculative decoding must go back to any token of its latest batch. For that, the device keeps the inputs of a batch's
first rows in a *journal*, and the accepted rows are run again from the state before the batch.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

_NEAR_TOKENS = 64  # Checkpoints that are closer to the end than this are all worth about the same.


class StateUpdate(NamedTuple):
    """A sequence's rows in a batch, which take its state from slot `source` to slot `target`.

    A `source` of -1 is a state of zeros, and a `target` of -1 marks rows to skip. update.cl has the same fields.
    """

    first_row: int
    n_rows: int
    source: int
    target: int


class Checkpoint(NamedTuple):
    """The slot that holds a sequence's state after `length` tokens."""

    length: int
    slot: int


class _Journaled(NamedTuple):
    """A sequence's update in the latest batch, whose inputs are in the journal, and the length that it started from."""

    start: int
    update: StateUpdate


_EMPTY = Checkpoint(length=0, slot=-1)
_Kept = set[tuple[Hashable, Checkpoint]]  # These checkpoints of these sequences may not be dropped.


class Checkpoints:
    """Allocates state slots to sequences. Forked sequences share slots.

    Attributes:
        sequences: Each sequence's checkpoints, shortest first. The last is its current state.
    """

    def __init__(self, n_slots: int, n_journaled: int = 0) -> None:
        """A batch may need two slots for each sequence. Whatever is left holds earlier states.

        A sequence that lies within the latest batch's first `n_journaled` rows can go back to any of its rows.
        """
        self.n_slots = n_slots
        self.sequences: dict[Hashable, list[Checkpoint]] = {}
        self._n_journaled = n_journaled
        self._journaled: dict[Hashable, _Journaled] = {}

    def resumable_length(self, seq: Hashable, length: int) -> int:
        """Return the longest length, up to `length`, from which `seq` can continue."""
        if self._shortened_update(seq, length):
            return length
        return max((point.length for point in self.sequences.get(seq, ()) if point.length <= length), default=0)

    def truncate(self, seq: Hashable, length: int) -> StateUpdate | None:
        """Roll `seq` back to a resumable `length`.

        If that lies among its journaled rows, return the update that the caller must run over the journal.
        """
        points = self.sequences.get(seq, [])
        update = self._shortened_update(seq, length)
        self.sequences[seq] = [point for point in points if point.length <= length]
        if update:
            self.sequences[seq].append(Checkpoint(length, update.target))
            self._journaled[seq] = _Journaled(length - update.n_rows, update)
        elif points and length < points[-1].length:
            self._journaled.pop(seq, None)
        return update

    def append(
        self, counts: Mapping[Hashable, int], use_journal: bool = True, is_undoable: bool = False
    ) -> list[StateUpdate]:
        """Return an update for each sequence of a batch. `counts` has their numbers of rows, in the batch's order.

        If the batch `is_undoable`, each of its sequences can go back to where it began, until the next batch.
        """
        kept = {(seq, self.sequences[seq][-1]) for seq in counts if is_undoable and self.sequences.get(seq)}
        updates: list[StateUpdate] = []
        self._journaled = {}
        first_row = 0
        for seq, count in counts.items():
            points = self.sequences.setdefault(seq, [])
            current = points[-1] if points else _EMPTY
            is_journaled = use_journal and count > 1 and first_row + count <= self._n_journaled
            # The updates of a batch run side by side, so none may write what another reads, or will read again.
            being_read = {update.source for update in updates}
            if is_journaled:
                being_read.add(current.slot)
            target = self._allocate_slot(seq, count, being_read, kept)
            points.append(Checkpoint(current.length + count, target))
            updates.append(StateUpdate(first_row, count, current.slot, target))
            if is_journaled:
                self._journaled[seq] = _Journaled(current.length, updates[-1])
            first_row += count
        return updates

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.sequences[target] = list(self.sequences.get(source, ()))
        # Running the journal again would write the slot that they now share.
        self._journaled.pop(source, None)
        self._journaled.pop(target, None)

    def free(self, seq: Hashable) -> None:
        self.sequences.pop(seq, None)
        self._journaled.pop(seq, None)

    def _shortened_update(self, seq: Hashable, length: int) -> StateUpdate | None:
        """Return the journaled update of `seq`, cut to end at `length`, or None if `length` does not lie inside it."""
        if seq not in self._journaled:
            return None
        start, update = self._journaled[seq]
        if start < length < start + update.n_rows:
            return update._replace(n_rows=length - start)
        return None

    def _allocate_slot(self, seq: Hashable, count: int, being_read: set[int], kept: _Kept) -> int:
        """Return a slot for the state of `seq` after `count` more tokens. Checkpoints are dropped until one is free."""
        while True:
            in_use = {point.slot for points in self.sequences.values() for point in points}
            free = set(range(self.n_slots)) - in_use - being_read
            if free:
                return min(free)
            owner, index = self._least_useful_checkpoint(seq, count, kept)
            del self.sequences[owner][index]

    def _least_useful_checkpoint(self, growing: Hashable, count: int, kept: _Kept) -> tuple[Hashable, int]:
        """Return the sequence and the index of the checkpoint to drop, as `growing` is about to get `count` tokens.

        A checkpoint is worth the gap that dropping it would leave, divided by its distance from the end. So checkpoints
        thin out with their age. A current state is never dropped, except the one that `growing` is about to replace.
        """
        worth: dict[tuple[Hashable, int], float] = {}
        for seq, points in self.sequences.items():
            lengths = [0, *(point.length for point in points)]
            if seq == growing:
                lengths.append(lengths[-1] + count)
            for index in range(len(lengths) - 2):
                if (seq, points[index]) in kept:
                    continue
                before = lengths[index]
                after = lengths[index + 2]
                worth[seq, index] = (after - before) / (lengths[-1] - before + _NEAR_TOKENS)
                # Where a batch of several tokens started is where a caller most likely wants to go back to.
                if seq == growing and count > 1 and index == len(points) - 1:
                    worth[seq, index] += 1
        return min(worth, key=worth.__getitem__)
