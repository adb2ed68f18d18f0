"""The device memory of one layer's KV cache, and reading and writing its pages from the host."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from graphs.cache.shape import CENTRE_PART, CacheShape
from sycl_backend import Argument, Buffer, Device, DeviceFacts, Pointer

_ONE_SLAB_SHIFT = 30  # No pool has 2^30 pages, so with this shift every page lies in slab 0.
_ADDRESS_BYTES = 8


class PagePool:
    """One layer's pages. The caller allocates `buffers`, and then calls `write_addresses`.

    The pages lie in one allocation (a slab). If that would pass the device's limit, they lie in several slabs, each
    with a power of two of pages, and kernels find those through a table of addresses.

    Attributes:
        fp16_pool: The pages in which a quantized cache keeps some positions in FP16, or None.
    """

    def __init__(self, facts: DeviceFacts, shape: CacheShape, n_pages: int, n_fp16_pages: int = 0) -> None:
        self.shape = shape
        self.fp16_pool = PagePool(facts, shape.fp16_shape, n_fp16_pages) if n_fp16_pages else None
        max_slab_pages = facts.hardware.max_allocation_bytes // shape.page_bytes
        if n_pages <= max_slab_pages:
            self._slab_shift = _ONE_SLAB_SHIFT
        else:
            self._slab_shift = max(max_slab_pages.bit_length() - 1, 0)
        slab_pages = 1 << self._slab_shift
        self._slabs = [
            Buffer(min(slab_pages, n_pages - first) * shape.page_bytes) for first in range(0, n_pages, slab_pages)
        ]
        self._addresses: Buffer | None = None
        if len(self._slabs) > 1:
            self._addresses = Buffer(_ADDRESS_BYTES * len(self._slabs), holds_addresses=True)

    @property
    def buffers(self) -> list[Buffer]:
        buffers = list(self._slabs)
        if self._addresses:
            buffers.append(self._addresses)
        if self.fp16_pool:
            buffers += self.fp16_pool.buffers
        return buffers

    def write_addresses(self, device: Device) -> None:
        """Fill the table of the slabs' addresses. Call this once the buffers are allocated."""
        if self._addresses:
            device.write(self._addresses, np.array([slab.address for slab in self._slabs], np.uint64))
        if self.fp16_pool:
            self.fp16_pool.write_addresses(device)

    @property
    def arguments(self) -> dict[str, Argument]:
        """The arguments for a kernel's POOL_PARAMETERS, which pool.cl defines."""
        return {
            "first_slab": self._slabs[0],
            "slabs": self._addresses,
            "slab_shift": self._slab_shift,
            "page_shift": self.shape.page_size.bit_length() - 1,
            "n_kv_heads": self.shape.n_kv_heads,
        }

    @property
    def fp16_arguments(self) -> dict[str, Argument]:
        """The arguments with which a kernel finds the FP16 pages. If there are none, it ignores them."""
        arguments = (self.fp16_pool or self).arguments
        return {
            "fp16_slab": arguments["first_slab"],
            "fp16_slabs": arguments["slabs"],
            "fp16_slab_shift": arguments["slab_shift"],
        }

    def page(self, page: int) -> Pointer:
        slab, index = divmod(page, 1 << self._slab_shift)
        return self._slabs[slab].at(index * self.shape.page_bytes)

    def read_tokens(self, device: Device, pages: Sequence[int]) -> np.ndarray:
        """Return the bytes of `pages`, still quantized, as [token][head][K's bytes, then V's].

        A prompt cache stores this order, which does not depend on the layout of a page.
        """
        shape = self.shape
        tokens = np.empty((len(pages), shape.page_size, shape.n_kv_heads, shape.layout.token_bytes), np.uint8)
        for page, page_tokens in zip(pages, tokens, strict=True):
            contents = device.read(self.page(page), shape.page_bytes, np.uint8)
            np.concatenate(self._split_page(contents), axis=2, out=page_tokens)
        return tokens.reshape(-1, *tokens.shape[2:])

    def write_tokens(self, device: Device, pages: Sequence[int], tokens: np.ndarray) -> None:
        """Write what `read_tokens` returned into `pages`. The last page need not be full."""
        page_size = self.shape.page_size
        for index, page in enumerate(pages):
            page_tokens = tokens[index * page_size : (index + 1) * page_size]
            contents = np.zeros(self.shape.page_bytes, np.uint8)
            for target, source in zip(self._split_page(contents), self._split_tokens(page_tokens), strict=True):
                target[: len(page_tokens)] = source
            device.write(self.page(page), contents)

    def clear_unused_rows(self, tokens: np.ndarray) -> None:
        """Zero in place what `read_tokens` returned for slots that hold no token.

        A centred type spreads its page's mean over all of the page's slots, so those bytes stay.
        """
        k_parts, v_parts = self.shape.layout.parts
        part_numbers = [*range(len(k_parts)), *range(len(v_parts))]
        for number, part in zip(part_numbers, self._split_tokens(tokens), strict=True):
            if number != CENTRE_PART:
                part[...] = 0

    def copy_pages(self, device: Device, copies: Iterable[tuple[int, int]], origin: "PagePool | None" = None) -> None:
        """Copy each (target, source). The sources are pages of `origin`, or else of this pool."""
        source_pool = origin or self
        for target, source in copies:
            device.copy(self.page(target), source_pool.page(source), self.shape.page_bytes)

    @cached_property
    def _part_ranges(self) -> list[tuple[int, int]]:
        """Where each part of K and V starts and ends within a token's bytes: the blocks, the step and the centre."""
        k_parts, v_parts = self.shape.layout.parts
        return list(pairwise(accumulate([0, *k_parts, *v_parts])))

    def _split_tokens(self, tokens: np.ndarray) -> list[np.ndarray]:
        """Return a view [token][head][bytes] of each part of `tokens`, which is in the order of `read_tokens`."""
        return [tokens[:, :, start:end] for start, end in self._part_ranges]

    def _split_page(self, contents: np.ndarray) -> list[np.ndarray]:
        """Return a view [token][head][bytes] of each part of a page, which is [head][part][token][bytes]."""
        n_heads = self.shape.n_kv_heads
        page_size = self.shape.page_size
        heads = contents.reshape(n_heads, -1)
        parts = [heads[:, page_size * start : page_size * end] for start, end in self._part_ranges]
        return [part.reshape(n_heads, page_size, -1).swapaxes(0, 1) for part in parts]
