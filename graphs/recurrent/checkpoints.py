"""Which slot holds which sequence's recurrent state, at which length. No device is involved.

A batch reads a state from one slot and may write it to another, so keeping a checkpoint costs no copy.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

_NEAR = 64  # tokens; checkpoints that are closer to the end than this are all worth about the same


class StateUpdate(NamedTuple):
    """state.cl has the same fields."""

    first_row: int
    n_rows: int
    source: int
    target: int


class Checkpoint(NamedTuple):
    length: int
    slot: int


_EMPTY = Checkpoint(0, -1)


class Checkpoints:
    def __init__(self, n_slots: int, n_journaled: int = 0) -> None:
        """A batch may need two slots for each sequence. Whatever is left holds earlier states.

        A sequence among the latest batch's first `n_journaled` rows can go back to any of them, by a shorter move.
        """
        self.n_slots, self._n_journaled = n_slots, n_journaled
        self._noted: dict[Hashable, tuple[int, StateUpdate]] = {}  # each with the length at which it starts
        self.sequences: dict[Hashable, list[Checkpoint]] = {}  # shortest first, so that the last is the current state

    def _references(self) -> Counter[int]:
        return Counter(point.slot for points in self.sequences.values() for point in points)

    def _shortened(self, seq: Hashable, length: int) -> StateUpdate | None:
        start, move = self._noted.get(seq, (length, None))
        return move._replace(n_rows=length - start) if move and start < length < start + move.n_rows else None

    def resumable_length(self, seq: Hashable, length: int) -> int:
        """The longest length, up to `length`, from which `seq` can continue."""
        if self._shortened(seq, length):
            return length
        return max((point.length for point in self.sequences.get(seq, ()) if point.length <= length), default=0)

    def truncate(self, seq: Hashable, length: int) -> StateUpdate | None:
        """Returns the move to make over the noted rows, if `length` lies among them."""
        points, move = self.sequences.get(seq, []), self._shortened(seq, length)
        self.sequences[seq] = [point for point in points if point.length <= length]
        if move:
            self.sequences[seq].append(Checkpoint(length, move.target))
            self._noted[seq] = length - move.n_rows, move
        elif points and length < points[-1].length:
            self._noted.pop(seq, None)
        return move

    def append(self, counts: Mapping[Hashable, int], use_journal: bool = True) -> list[StateUpdate]:
        moves: list[StateUpdate] = []
        self._noted, row = {}, 0
        for seq, count in counts.items():
            points = self.sequences.setdefault(seq, [])
            start, is_noted = points[-1] if points else _EMPTY, use_journal and 1 < count <= self._n_journaled - row
            # The moves of a batch run side by side, so none may write what another reads, or will read again.
            target = self._make_room(
                seq, count, {move.source for move in moves} | ({start.slot} if is_noted else set())
            )
            points.append(Checkpoint(start.length + count, target))
            moves.append(StateUpdate(row, count, start.slot, target))
            if is_noted:
                self._noted[seq] = start.length, moves[-1]
            row += count
        return moves

    def _make_room(self, seq: Hashable, count: int, being_read: set[int]) -> int:
        """A free slot, after dropping the checkpoints that are worth least. They thin out with their age."""
        while not (free := set(range(self.n_slots)) - self._references().keys() - being_read):
            worth = {}
            for owner, points in self.sequences.items():
                lengths = [0, *(point.length for point in points)]
                lengths += [lengths[-1] + count] * (owner == seq)
                for index in range(len(lengths) - 2):
                    before, after = lengths[index], lengths[index + 2]
                    # Where a batch of several tokens started is where a caller most likely wants to go back to.
                    recent = owner == seq and count > 1 and index == len(points) - 1
                    worth[owner, index] = recent + (after - before) / (lengths[-1] - before + _NEAR)
            owner, index = min(worth, key=worth.__getitem__)
            del self.sequences[owner][index]
        return min(free)

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.sequences[target] = list(self.sequences.get(source, ()))
        for seq in (source, target):  # a shorter move would write the slot that they now share
            self._noted.pop(seq, None)

    def free(self, seq: Hashable) -> None:
        self.sequences.pop(seq, None)
        self._noted.pop(seq, None)
