"""The device memory that holds one tile's inputs, its keys and values, and its embeddings."""

from array import array

import numpy as np

from dequant import F16
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool
from graphs.cache.batch import Segment
from graphs.rows import Rows
from sycl_backend import Buffer, Device, DeviceFacts, ceil_div
from syclama.vision import ImageEncoder, Tile

_PAGE_SIZE = 64
_WORD_BYTES = 4
_NO_SLOT = -1


class TileBuffers:
    """They fit any tile of up to `max_tokens`."""

    def __init__(self, encoder: ImageEncoder, facts: DeviceFacts, max_tokens: int) -> None:
        self._encoder = encoder
        max_patches = max_tokens * encoder.merge**2
        self.pixels = Buffer(3 * max_patches * encoder.patch_size**2)
        self.tile_width = Buffer(_WORD_BYTES)
        self.coordinates = Buffer(2 * _WORD_BYTES * max_patches)
        self.position_indices = Buffer(_WORD_BYTES * max_patches * encoder.n_position_terms)
        self.position_weights = Buffer(self.position_indices.nbytes)
        self.embeddings = Rows.persistent(max_tokens, encoder.width)
        self.all = [self.pixels, self.tile_width, self.coordinates, self.embeddings.place.buffer]
        if encoder.n_position_terms:
            self.all += [self.position_indices, self.position_weights]

        # A block is done with its keys before the next one starts, so all share one pool.
        self.pool: PagePool | None = None
        n_pages = ceil_div(max_patches, _PAGE_SIZE)
        self.index = BatchIndex(1, max_patches, n_pages)
        if attention := encoder.attention:
            heads = HeadLayout(attention.head_dim, attention.head_dim, F16, F16)
            self.pool = PagePool(facts, CacheShape(attention.n_kv_heads, heads, page_size=_PAGE_SIZE), n_pages)
            self.all += self.pool.buffers + self.index.buffers

    def allocate(self, device: Device) -> None:
        device.allocate(self.all, "the image encoder")
        if self.pool:
            self.pool.write_addresses(device)

    def write_shape(self, device: Device, tile: Tile, n_padded_tokens: int) -> None:
        """Write all that depends only on the tile's shape. Padding rows repeat the first patch, and store no keys."""
        encoder = self._encoder
        merge = encoder.merge
        token_rows, token_columns, rows_in_token, columns_in_token = np.indices((*tile.grid, merge, merge))
        n_patches = token_rows.size
        n_rows = n_padded_tokens * merge**2
        padding = (0, n_rows - n_patches)
        rows = np.pad((token_rows * merge + rows_in_token).ravel(), padding)
        columns = np.pad((token_columns * merge + columns_in_token).ravel(), padding)

        device.write(self.tile_width, np.array([tile.pixels.shape[1]], np.int32))
        device.write(self.coordinates, np.stack([rows, columns], axis=1).astype(np.int32))
        if encoder.n_position_terms:
            terms = encoder.position_terms(rows, columns, (tile.grid[0] * merge, tile.grid[1] * merge))
            device.write(self.position_indices, np.ascontiguousarray(terms.indices, np.int32))
            device.write(self.position_weights, np.ascontiguousarray(terms.weights, np.float32))
        if self.pool:
            segment = Segment(0, n_rows, length=n_patches, pages_offset=0, first_key=0, position=0, period=1)
            slots = [*range(n_patches), *[_NO_SLOT] * (n_rows - n_patches)]
            self.index.upload(device, [segment], slots, array("i", range(ceil_div(n_patches, _PAGE_SIZE))))
