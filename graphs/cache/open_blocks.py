"""Tracks the indexer's unfinished blocks: which slot holds which sequence's, at which length. No device is involved.

A block's key comes from the sum of its positions' raw keys, and from the RoPE of its first position. So to continue
from a length inside a block, a sequence needs the sum so far and those angles. Keeping them for every position would
take more memory than a quantized KV cache does, so a few slots hold them for the lengths that are gone back to:

- the checkpoints that a recurrent state keeps. The same rule chooses them here, so a hybrid model loses none;
- the last few positions of each running sequence, for drafts.

A length at the end of a block needs no slot. A slot never changes once it is written, so forks share theirs.
"""

from collections.abc import Collection, Hashable, Mapping

import numpy as np

from graphs.recurrent import Checkpoints

ROW_FIELDS = 3
"""A row of a batch has the ints of block_pool.cl's `BlockRow`."""
_NO_SLOT = -1


class OpenBlocks:
    """Allocates slots to sequences, and tells the store kernel what each row of a batch has to do."""

    def __init__(self, block_size: int, checkpoints: Checkpoints, n_sequences: int, n_recent: int) -> None:
        """A batch has up to `n_sequences`. Each can go back to the lengths at its latest `n_recent` positions."""
        self.block_size = block_size
        # A batch reads one slot for each sequence, and writes its new recent ones while the old ones are still kept.
        self.n_slots = checkpoints.n_slots + n_sequences * (2 * n_recent + 1)
        self._checkpoints = checkpoints
        self._n_recent = n_recent
        self._slots: dict[Hashable, dict[int, int]] = {}  # Each sequence maps lengths to slots.
        self._free: list[int] = []
        self._n_batches = 0
        self._latest_batch: dict[Hashable, int] = {}

    def length(self, seq: Hashable) -> int:
        points = self._checkpoints.sequences.get(seq)
        return points[-1].length if points else 0

    def current_slot(self, seq: Hashable) -> int | None:
        """Return the slot of the sequence's unfinished block, if it has one."""
        return self._slots.get(seq, {}).get(self.length(seq))

    def append(self, counts: Mapping[Hashable, int], n_rows: int, is_undoable: bool = False) -> np.ndarray:
        """Add each sequence's count of rows. Return int32 [n_rows, ROW_FIELDS], whose padding rows do nothing."""
        starts = {seq: self.length(seq) for seq in counts}
        self._checkpoints.append(counts, is_undoable=is_undoable)
        self._n_batches += 1
        self._latest_batch.update(dict.fromkeys(counts, self._n_batches))
        self._make_room(sum(min(count, self._n_recent) for count in counts.values()), starts)

        size = self.block_size
        rows = np.zeros((n_rows, ROW_FIELDS), np.int32)
        first_row = 0
        for seq, count in counts.items():
            start = starts[seq]
            end = start + count
            slots = self._slots.setdefault(seq, {})
            first_block_end = start - start % size + size
            # The blocks that lie wholly in the batch are all alike.
            rows[first_row + first_block_end - start - 1 : first_row + count : size] = (size, _NO_SLOT, _NO_SLOT)
            recent = range(max(start, end - self._n_recent) + 1, end + 1)
            for length in {min(first_block_end, end), *recent}:
                block_start = (length - 1) // size * size
                source = slots[start] if block_start < start else _NO_SLOT
                if length % size:
                    slots[length] = self._free.pop()
                n_summed = length - max(block_start, start)
                rows[first_row + length - start - 1] = (n_summed, source, slots.get(length, _NO_SLOT))
            first_row += count
        return rows

    def start_at(self, seq: Hashable, length: int) -> None:
        """Give an empty sequence that length. The caller fills its `current_slot`."""
        self._checkpoints.append({seq: length}, use_journal=False)
        self._make_room(1, {})
        self._slots[seq] = {length: self._free.pop()} if length % self.block_size else {}

    def lengthen(self, seq: Hashable, n_blocks: int) -> None:
        """Put whole blocks before a sequence's unfinished one."""
        points = self._checkpoints.sequences[seq]
        slot = self.current_slot(seq)
        points[-1] = points[-1]._replace(length=points[-1].length + n_blocks * self.block_size)
        if slot is not None:
            self._slots[seq][self.length(seq)] = slot

    def resumable_length(self, seq: Hashable, length: int) -> int:
        """Round `length` down to one from which `seq` can continue."""
        while length % self.block_size and length not in self._slots.get(seq, ()):
            length -= 1
        return length

    def truncate(self, seq: Hashable, length: int) -> None:
        """Go back to a resumable `length`."""
        if length >= self.length(seq):
            return
        self._checkpoints.truncate(seq, length)
        if n_missing := length - self.length(seq):  # A recurrent state could not have gone back there.
            self._checkpoints.append({seq: n_missing}, use_journal=False)
        self._slots[seq] = {kept: slot for kept, slot in self._slots[seq].items() if kept <= length}

    def fork(self, source: Hashable, target: Hashable) -> None:
        self._checkpoints.fork(source, target)
        self._slots[target] = dict(self._slots.get(source, {}))

    def free(self, seq: Hashable) -> None:
        self._checkpoints.free(seq)
        self._slots.pop(seq, None)
        self._latest_batch.pop(seq, None)

    def _make_room(self, n_needed: int, starts: Mapping[Hashable, int]) -> None:
        """Free that many slots. `starts` has the lengths from which a batch's sequences are about to continue."""
        if len(self._free) >= n_needed:
            return
        for seq in self._slots:
            end = starts.get(seq, self.length(seq))
            self._keep_only(seq, range(end + 1 - self._n_recent, end + 1))
        # If that is not enough, the sequences that have been idle longest lose their recent lengths too.
        others = [seq for seq in self._slots if seq not in starts]
        idle = iter(sorted(others, key=lambda seq: self._latest_batch.get(seq, 0)))
        while True:
            in_use = {slot for slots in self._slots.values() for slot in slots.values()}
            self._free = [slot for slot in range(self.n_slots) if slot not in in_use]
            if len(self._free) >= n_needed:
                return
            self._keep_only(next(idle), ())

    def _keep_only(self, seq: Hashable, lengths: Collection[int]) -> None:
        """Forget the slots of `seq`, other than those of its checkpoints and of `lengths`."""
        kept = {*lengths, *(point.length for point in self._checkpoints.sequences[seq])}
        self._slots[seq] = {length: slot for length, slot in self._slots[seq].items() if length in kept}
