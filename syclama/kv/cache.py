"""`syclama.KVCache`, the public paged KV cache of one layer. It checks arguments, and `CacheStorage` does the work."""

from collections.abc import Hashable
from typing import Any

from dequant import cache_format
from graphs.cache import CacheShape, HeadLayout
from sycl_backend import Error, default_backend, footprint, open_device
from sycl_backend.interop import device_for_queue, is_queue
from syclama.checks import whole_number
from syclama.kv.arguments import Sequences, checked_heads, row_counts, sequence_name
from syclama.kv.storage import CacheStorage

_MIN_PAGES = 64


def _default_page_size(capacity: int) -> int:
    """Each sequence wastes part of a page, so a small cache gets small pages."""
    for page_size in (64, 32):
        if capacity >= _MIN_PAGES * page_size:
            return page_size
    return 16


class KVCache:
    """The keys and values of one layer, for any number of sequences, in pages of GGUF blocks on a device.

    `capacity` counts the tokens of all sequences, each rounded up to whole pages. With a `window`, old pages are
    evicted, and a sequence needs only the window plus its longest append. `device` may be a `dpctl` queue. With none,
    the cache moves to the context of the first arrays that are appended, if those are on a SYCL device.

    With `rotate`, quantized keys and values are first rotated with a Hadamard matrix, as in llama.cpp.

    With `kv_exact`, a query sees the first 4 and the last `kv_exact` or more positions of a quantized cache in FP16.
    The memory for those follows the number of sequences and the length of their latest appends.
    """

    def __init__(
        self,
        n_kv_heads: int,
        head_dim: int,
        capacity: int,
        type_k: str = "f16",
        type_v: str = "f16",
        head_dim_v: int | None = None,
        window: int | None = None,
        page_size: int | None = None,
        rotate: bool = False,
        device: Any = None,
        kv_exact: int = 0,
    ) -> None:
        head_dim = whole_number("head_dim", head_dim, 1)
        capacity = whole_number("capacity", capacity, 1)
        head_dim_v = head_dim if head_dim_v is None else whole_number("head_dim_v", head_dim_v, 1)
        window = None if window is None else whole_number("window", window, 1)
        page_size = _default_page_size(capacity) if page_size is None else whole_number("page_size", page_size, 1)
        layout = HeadLayout(head_dim, head_dim_v, cache_format(type_k), cache_format(type_v), bool(rotate))
        kv_exact = whole_number("kv_exact", kv_exact, 0, 1 << 30)
        n_kv_heads = whole_number("n_kv_heads", n_kv_heads, 1, 1 << 16)
        shape = CacheShape(n_kv_heads, layout, window, page_size, kv_exact)
        opened = device_for_queue(default_backend(), device) if is_queue(device) else open_device(device)
        # `attention` works on this too. It is not part of the documented API.
        self.storage = CacheStorage(opened, shape, capacity, may_move=device is None)

    @property
    def nbytes(self) -> int:
        """The device memory that the cache's pages take."""
        return footprint(self.storage.pool.buffers)

    def length(self, seq: Hashable = 0) -> int:
        """Return how many positions `seq` has had, evicted ones included, or 0 if there is no such sequence."""
        return self.storage.length(sequence_name(seq))

    def append(self, k: Any, v: Any, seq: Sequences = 0) -> None:
        """Add `k` and `v`, each [tokens, kv_heads, head size], to `seq`, which starts here if it is new.

        For several sequences, `seq` maps each to its number of rows, in order. A full cache stays as it was.
        """
        shape = self.storage.shape
        with self.storage.lock:
            keys = checked_heads("k", k, shape.n_kv_heads, shape.layout.head_dim)
            values = checked_heads("v", v, shape.n_kv_heads, shape.layout.head_dim_v)
            if keys.shape[0] != values.shape[0]:
                raise Error(f"k has {keys.shape[0]} tokens and v has {values.shape[0]}; they must have as many")
            self.storage.append(keys, values, row_counts(seq, keys.shape[0]))

    def truncate(self, n: int, seq: Hashable = 0) -> None:
        """Keep the first `n` positions. A windowed cache can always go back to before its latest append, or to 0."""
        with self.storage.lock:
            self.storage.table.truncate(sequence_name(seq), whole_number("the number of positions to keep", n, 0))

    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start the new sequence `target` as a copy of `source`. They share pages until one of them writes."""
        with self.storage.lock:
            self.storage.table.fork(sequence_name(source), sequence_name(target))

    def free(self, seq: Hashable) -> None:
        """Forget `seq`, and release the pages that no other sequence shares."""
        with self.storage.lock:
            self.storage.table.free(sequence_name(seq))
