"""Copies from a mapped file to a card, through a ring of pinned host buffers.

A driver would have to pin the file's pages for each copy, and may refuse pages that are read-only.
"""

import ctypes
from collections.abc import Sequence

from sycl_backend.commands import Commands, Event
from sycl_backend.memory import Buffer, MappedBuffer, Pointer

_PIECE_BYTES = 4 << 20
_N_PIECES = 8
BOUNCE_BYTES = _N_PIECES * _PIECE_BYTES


class BounceBuffers:
    """The host fills one piece of the ring while the card copies from the others. One thread uses it at a time."""

    def __init__(self, commands: Commands, pinned: Buffer) -> None:
        self._commands = commands
        self._pinned = pinned
        self._last_uses: list[Event | None] = [None] * _N_PIECES
        self._next = 0

    def copy(self, target: Pointer, source: Pointer, nbytes: int, after: Sequence[Event]) -> None:
        """Queue a copy that starts `after` these events. Return once the file is read, which may wait for them."""
        assert isinstance(source.buffer, MappedBuffer)
        with source.buffer.in_use():
            for offset in range(0, nbytes, _PIECE_BYTES):
                self._copy_piece(target.at(offset), source.at(offset), min(_PIECE_BYTES, nbytes - offset), after)

    def _copy_piece(self, target: Pointer, source: Pointer, nbytes: int, after: Sequence[Event]) -> None:
        index = self._next
        self._next = (index + 1) % _N_PIECES
        if last_use := self._last_uses[index]:
            last_use.wait()
        piece = self._pinned.at(index * _PIECE_BYTES)
        ctypes.memmove(piece.address, source.address, nbytes)
        self._last_uses[index] = self._commands.copy(target, piece, nbytes, after=after)
