"""A device that surrounds each buffer with memory that no kernel may touch."""

from collections.abc import Sequence

import numpy as np

from bench.ops.case import Mismatch
from sycl_backend import Buffer, Device

# As any float it is NaN, so reading a guard, or memory that nothing wrote, spoils the result too.
_POISON = 0xFF


class GuardedDevice(Device):
    guard_bytes = 256
    allows_tuning = False  # a faulty kernel must fail here, not be replaced
    _watched: tuple[Buffer, ...] = ()

    def allocate(self, buffers: Sequence[Buffer], purpose: str = "this operation") -> None:
        super().allocate(buffers, purpose)
        for buffer in buffers:
            self.write(buffer.at(-self.guard_bytes), np.full(buffer.nbytes + 2 * self.guard_bytes, _POISON, np.uint8))
        self._watched += tuple(buffers)

    def check_guards(self) -> None:
        """Check the buffers that were allocated since the last call, and let go of them."""
        watched, self._watched = self._watched, ()
        for buffer in watched:
            for side, offset in (("before", -self.guard_bytes), ("after", buffer.nbytes)):
                if (self.read(buffer.at(offset), self.guard_bytes, np.uint8) != _POISON).any():
                    raise Mismatch(f"memory {side} a buffer of {buffer.nbytes} bytes was overwritten")
