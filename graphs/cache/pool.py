"""One layer's pages on the device."""

from collections.abc import Iterable, Sequence

import numpy as np

from graphs.cache.shape import CacheShape
from sycl_backend import Argument, Buffer, Device, DeviceFacts, Pointer


class PagePool:
    def __init__(self, facts: DeviceFacts, shape: CacheShape, n_pages: int, n_fp16_pages: int = 0) -> None:
        self.shape = shape
        self.fp16_pool = PagePool(facts, shape.fp16_shape, n_fp16_pages) if n_fp16_pages else None
        # Past the device's allocation limit the pages lie in several slabs, each a power of two of them.
        fitting = facts.hardware.max_allocation_bytes // shape.page_bytes
        self._slab_shift = 30 if n_pages <= fitting else max(fitting.bit_length() - 1, 0)
        step = 1 << self._slab_shift
        self._slabs = [Buffer(min(step, n_pages - first) * shape.page_bytes) for first in range(0, n_pages, step)]
        self._addresses = Buffer(8 * len(self._slabs), holds_addresses=True) if len(self._slabs) > 1 else None

    @property
    def buffers(self) -> list[Buffer]:
        return (
            self._slabs
            + ([self._addresses] if self._addresses else [])
            + (self.fp16_pool.buffers if self.fp16_pool else [])
        )

    def write_addresses(self, device: Device) -> None:
        """Call once the buffers are allocated."""
        if self._addresses:
            device.write(self._addresses, np.array([slab.address for slab in self._slabs], np.uint64))
        if self.fp16_pool:
            self.fp16_pool.write_addresses(device)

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

    @property
    def twin_arguments(self) -> dict[str, Argument]:
        own = self.fp16_pool or self
        return {"twin_slab": own._slabs[0], "twin_slabs": own._addresses, "twin_slab_shift": own._slab_shift}

    def page(self, page: int) -> Pointer:
        slab, index = divmod(page, 1 << self._slab_shift)
        return self._slabs[slab].at(index * self.shape.page_bytes)

    def _part_ends(self) -> np.ndarray:
        return np.cumsum([size for side in self.shape.layout.parts for size in side])[:-1]

    def _parts(self, page: np.ndarray) -> list[np.ndarray]:
        """Those of a page's K and V, each as a view of [token][head][bytes]."""
        shape = self.shape
        parts = np.split(page.reshape(shape.n_kv_heads, -1), shape.page_size * self._part_ends(), 1)
        return [part.reshape(shape.n_kv_heads, shape.page_size, -1).swapaxes(0, 1) for part in parts]

    def read_tokens(self, device: Device, pages: Sequence[int]) -> np.ndarray:
        """The blocks in `pages` as [token][head][K's bytes, then V's], whatever the layout of a page."""
        shape = self.shape
        tokens = np.empty((len(pages), shape.page_size, shape.n_kv_heads, shape.layout.token_bytes), np.uint8)
        for page, rows in zip(pages, tokens, strict=True):
            np.concatenate(self._parts(device.read(self.page(page), shape.page_bytes, np.uint8)), axis=2, out=rows)
        return tokens.reshape(-1, *tokens.shape[2:])

    def clear_unused_rows(self, tokens: np.ndarray) -> None:
        """Of what `read_tokens` gave for slots that hold no token, keep only their shares of the centres."""
        is_centre = (index == 2 for side in self.shape.layout.parts for index in range(len(side)))
        for part, kept in zip(np.split(tokens, self._part_ends(), axis=2), is_centre, strict=True):
            part *= kept

    def write_tokens(self, device: Device, pages: Sequence[int], tokens: np.ndarray) -> None:
        """The inverse of `read_tokens`. The last page need not be full."""
        for index, page in enumerate(pages):
            rows = tokens[index * self.shape.page_size :][: self.shape.page_size]
            parts = self._parts(contents := np.zeros(self.shape.page_bytes, np.uint8))
            for part, values in zip(parts, np.split(rows, self._part_ends(), axis=2), strict=True):
                part[: len(rows)] = values
            device.write(self.page(page), contents)

    def copy_pages(self, device: Device, copies: Iterable[tuple[int, int]], origin: "PagePool | None" = None) -> None:
        for target, source in copies:
            device.copy(self.page(target), (origin or self).page(source), self.shape.page_bytes)
