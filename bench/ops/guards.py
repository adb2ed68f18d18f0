"""A device that detects out-of-bounds writes, and reads of memory that nothing has written."""

from collections.abc import Sequence

import numpy as np

from bench.ops.case import Mismatch
from sycl_backend import Buffer, Device

# This byte makes a NaN in every float type, so a kernel that reads it also spoils its result.
_POISON = 0xFF


class GuardedDevice(Device):
    """Surrounds each buffer with guard bytes, and fills both the buffer and its guards with NaN."""

    guard_bytes = 256
    allows_tuning = False  # A faulty kernel must fail its test, so the tuner may not replace it.
    _unchecked: tuple[Buffer, ...] = ()

    def allocate(self, buffers: Sequence[Buffer], purpose: str = "this operation") -> None:
        super().allocate(buffers, purpose)
        for buffer in buffers:
            poison = np.full(buffer.nbytes + 2 * self.guard_bytes, _POISON, np.uint8)
            self.write(buffer.at(-self.guard_bytes), poison)
        self._unchecked += tuple(buffers)

    def check_guards(self) -> None:
        """Raise `Mismatch` if a guard was overwritten. This covers the buffers allocated since the last call."""
        buffers = self._unchecked
        self._unchecked = ()
        for buffer in buffers:
            for side, offset in (("before", -self.guard_bytes), ("after", buffer.nbytes)):
                guard = self.read(buffer.at(offset), self.guard_bytes, np.uint8)
                if (guard != _POISON).any():
                    raise Mismatch(f"memory {side} a buffer of {buffer.nbytes} bytes was overwritten")
