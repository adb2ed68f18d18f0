"""One layer's pages on the device."""

from collections.abc import Iterable, Sequence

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
        self._addresses = Buffer(8 * len(self._slabs), holds_addresses=True) if len(self._slabs) > 1 else None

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

    def _sides(self, page: np.ndarray) -> list[np.ndarray]:
        """A page's K and V, each as a view of [token][head][bytes]."""
        shape, layout = self.shape, self.shape.layout
        sides = np.split(
            page.reshape(shape.n_kv_heads, -1), [shape.page_size * layout.type_k.row_bytes(layout.padded_k)], 1
        )
        return [side.reshape(shape.n_kv_heads, shape.page_size, -1).swapaxes(0, 1) for side in sides]

    def read_tokens(self, device: Device, pages: Sequence[int]) -> np.ndarray:
        """The blocks in `pages` as [token][head][K's bytes, then V's], whatever the layout of a page."""
        shape = self.shape
        tokens = np.empty((len(pages), shape.page_size, shape.n_kv_heads, shape.layout.token_bytes), np.uint8)
        for page, rows in zip(pages, tokens, strict=True):
            np.concatenate(self._sides(device.read(self.page(page), shape.page_bytes, np.uint8)), axis=2, out=rows)
        return tokens.reshape(-1, *tokens.shape[2:])

    def write_tokens(self, device: Device, pages: Sequence[int], tokens: np.ndarray) -> None:
        """The inverse of `read_tokens`. The last page need not be full."""
        for index, page in enumerate(pages):
            rows = tokens[index * self.shape.page_size :][: self.shape.page_size]
            k, v = self._sides(contents := np.zeros(self.shape.page_bytes, np.uint8))
            k[: len(rows)], v[: len(rows)] = np.split(rows, [k.shape[2]], axis=2)
            device.write(self.page(page), contents)

    def copy_pages(self, device: Device, copies: Iterable[tuple[int, int]]) -> None:
        for target, source in copies:
            device.copy(self.page(target), self.page(source), self.shape.page_bytes)
