"""One layer's pages on the device."""

from collections.abc import Iterable

import numpy as np

from graphs.cache.shape import CacheShape
from sycl_backend import Argument, Buffer, Device, DeviceFacts, Pointer


class PagePool:
    def __init__(self, facts: DeviceFacts, shape: CacheShape, n_pages: int) -> None:
        self.shape = shape
        # Past the device's allocation limit the pages lie in several slabs, each a power of two of them.
        fitting = facts.max_allocation_bytes // shape.page_bytes
        self._slab_shift = 30 if n_pages <= fitting else max(fitting.bit_length() - 1, 0)
        step = 1 << self._slab_shift
        self._slabs = [Buffer(min(step, n_pages - first) * shape.page_bytes) for first in range(0, n_pages, step)]
        self._addresses = Buffer(8 * len(self._slabs)) if len(self._slabs) > 1 else None

    @property
    def buffers(self) -> list[Buffer]:
        return self._slabs + ([self._addresses] if self._addresses else [])

    def link(self, device: Device) -> None:
        """Call once the buffers are allocated."""
        if self._addresses:
            device.write(self._addresses, np.array([slab.address for slab in self._slabs], np.uint64))

    @property
    def arguments(self) -> dict[str, Argument]:
        """A kernel's POOL_PARAMETERS."""
        return {
            "first_slab": self._slabs[0],
            "slabs": self._addresses,
            "slab_shift": self._slab_shift,
            "page_shift": self.shape.page_size.bit_length() - 1,
            "n_kv_heads": self.shape.n_kv_heads,
        }

    def page(self, page: int) -> Pointer:
        slab, index = divmod(page, 1 << self._slab_shift)
        return self._slabs[slab].at(index * self.shape.page_bytes)

    def copy_pages(self, device: Device, copies: Iterable[tuple[int, int]]) -> None:
        for target, source in copies:
            device.copy(self.page(target), self.page(source), self.shape.page_bytes)
