"""Which slot holds which sequence's recurrent state, at which length. No device is involved.

A batch reads a state from one slot and may write it to another, so keeping a checkpoint costs no copy.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

_NEAR = 64  # tokens; checkpoints that are closer to the end than this are all worth about the same


class Move(NamedTuple):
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
    def __init__(self, n_slots: int) -> None:
        """A batch may need two slots for each sequence. Whatever is left holds earlier states."""
        self.n_slots = n_slots
        self.sequences: dict[Hashable, list[Checkpoint]] = {}  # shortest first, so that the last is the current state

    def _references(self) -> Counter[int]:
        return Counter(point.slot for points in self.sequences.values() for point in points)

    def restart(self, seq: Hashable, length: int) -> int:
        """The longest length, up to `length`, from which `seq` can continue."""
        return max((point.length for point in self.sequences.get(seq, ()) if point.length <= length), default=0)

    def truncate(self, seq: Hashable, length: int) -> None:
        self.sequences[seq] = [point for point in self.sequences.get(seq, ()) if point.length <= length]

    def append(self, counts: Mapping[Hashable, int]) -> list[Move]:
        moves: list[Move] = []
        for seq, count in counts.items():
            points = self.sequences.setdefault(seq, [])
            start = points[-1] if points else _EMPTY
            end = start.length + count
            # The moves of a batch run side by side, so none may write what another reads.
            target = self._make_room(seq, count, {move.source for move in moves})
            points.append(Checkpoint(end, target))
            moves.append(Move(sum(move.n_rows for move in moves), count, start.slot, target))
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

    def free(self, seq: Hashable) -> None:
        self.sequences.pop(seq, None)
