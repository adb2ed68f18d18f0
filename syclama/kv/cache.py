"""syclama.KVCache"""

import threading
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

from dequant import F16, cache_format
from graphs.cache import (
    BatchIndex,
    CacheShape,
    ExactEnds,
    ExactEndsTable,
    HeadLayout,
    PagePool,
    PageTable,
    prepare_pages,
    quantize_pages,
    store,
)
from graphs.cache.batch import max_filled_pages
from graphs.cache.pages import pages_for
from graphs.rows import Rows
from sycl_backend import (
    Arena,
    CommandGraph,
    Device,
    Error,
    ExecutableGraph,
    default_backend,
    footprint,
    open_device,
    round_up,
)
from sycl_backend.interop import device_for_queue, is_queue
from sycl_backend.locking import synchronized
from syclama.checks import whole_number
from syclama.kv.arrays import RangeCheck, check_ranges, checked_heads, input_rows, reaches, row_counts, sequence_name
from syclama.kv.kinds import Given

Sequences = Hashable | Mapping[Any, int]
_MANY_PAGES, _SPARE_TWINS = 64, 16
_F16_OVERFLOW = 65520.0  # the least magnitude that FP16 rounds to infinity


def _default_page_size(capacity: int) -> int:
    """Each sequence wastes part of a page, so a small cache gets small pages."""
    return next(size for size in (64, 32, 16) if capacity >= _MANY_PAGES * size or size == 16)


def _range_checks(shape: CacheShape, k: Rows, v: Rows) -> list[RangeCheck]:
    """What `append` refuses. Rotation and quantizing change magnitudes, so `attention` finds the overflows of those."""
    layout = shape.layout
    stored = layout.fp16_layout if shape.has_fp16_pages else layout
    checks = [RangeCheck(k, "k holds NaN or infinity"), RangeCheck(v, "v holds NaN or infinity")]
    sides = ("k", k, stored.type_k, layout.rotation_k), ("v", v, stored.type_v, layout.rotation_v)
    for name, rows, format, rotation in sides:
        if format == F16 and not rotation:
            message = f"{name} holds a value past 65504, which is the most that FP16 holds; use type_{name}='bf16'"
            checks.append(RangeCheck(rows, message, _F16_OVERFLOW))
    return checks


class KVCache:
    """The keys and values of one layer, for any number of sequences, in pages of GGUF blocks on a device.

    `capacity` counts the tokens of all sequences, each rounded up to whole pages. With a `window`, old pages are
    evicted, and a sequence needs only the window plus its longest append. `device` may be a `dpctl` queue. With none,
    the cache moves to the context of the first arrays that are appended, if those are on a SYCL device.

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
        head_dim, capacity = whole_number("head_dim", head_dim, 1), whole_number("capacity", capacity, 1)
        head_dim_v = head_dim if head_dim_v is None else whole_number("head_dim_v", head_dim_v, 1)
        window = None if window is None else whole_number("window", window, 1)
        page_size = _default_page_size(capacity) if page_size is None else whole_number("page_size", page_size, 1)
        layout = HeadLayout(head_dim, head_dim_v, cache_format(type_k), cache_format(type_v), bool(rotate))
        kv_exact = whole_number("kv_exact", kv_exact, 0, 1 << 30)
        shape = CacheShape(whole_number("n_kv_heads", n_kv_heads, 1, 1 << 16), layout, window, page_size, kv_exact)
        opened = device_for_queue(default_backend(), device) if is_queue(device) else open_device(device)
        sizes = capacity, shape.page_size, window
        self._allocate(opened, shape, capacity)
        self._table = ExactEndsTable(*sizes, ExactEnds.of(shape), 1) if shape.has_fp16_pages else PageTable(*sizes)
        self._may_move, self._warned, self._lock = device is None, False, threading.RLock()

    def _allocate(self, device: Device, shape: CacheShape, capacity: int) -> None:
        n_pages, purpose = pages_for(capacity, shape.page_size, shape.window), f"a cache of {capacity} tokens"
        device.require_memory(n_pages * shape.page_bytes, purpose)
        pool = PagePool(device.facts, shape, n_pages, n_fp16_pages=int(shape.has_fp16_pages))
        device.allocate(pool.buffers, purpose)
        pool.write_addresses(device)
        self._device, self._pool, self._arena, self._index = device, pool, Arena(), BatchIndex(0, 0, 0)

    def _meet(self, *arrays: Given) -> None:
        """Move to where `arrays` are if it is not too late, and otherwise say once that they are copied."""
        obstacle, queue = "", arrays[0].queue
        if self._may_move and queue and not reaches(self._device, arrays[0]):
            try:
                self._allocate(device_for_queue(default_backend(), queue), self._pool.shape, self._table.capacity)
            except Error as error:
                obstacle = f": {error}"
        self._may_move = False
        if not self._warned and not all(array.is_numpy or reaches(self._device, array) for array in arrays):
            self._warned = True
            warnings.warn(
                f"arrays outside this cache's SYCL context are copied through the host{obstacle}", stacklevel=4
            )

    @property
    def nbytes(self) -> int:
        """The device memory that its pages take."""
        return footprint(self._pool.buffers)

    def length(self, seq: Hashable = 0) -> int:
        """The positions that `seq` has had, evicted ones included; 0 if there is no such sequence."""
        return self._table[seq].length if sequence_name(seq) in self._table.sequences else 0

    @synchronized
    def append(self, k: Any, v: Any, seq: Sequences = 0) -> None:
        """Add [tokens, kv_heads, head_dim] to `seq`, which starts here if it is new. A full cache stays as it was."""
        shape = self._pool.shape
        k = checked_heads("k", k, shape.n_kv_heads, shape.layout.head_dim)
        v = checked_heads("v", v, shape.n_kv_heads, shape.layout.head_dim_v)
        if k.shape[0] != v.shape[0]:
            raise Error(f"k has {k.shape[0]} tokens and v has {v.shape[0]}")
        counts = row_counts(seq, k.shape[0])
        self._table.check_room(counts)
        self._meet(k, v)
        self._fit_twins(counts, appending=True)
        graph, index = CommandGraph(self._device.facts), self._index_for(counts)
        rows = input_rows(graph, self._device, "k", k), input_rows(graph, self._device, "v", v)
        store(graph, self._pool, kv=rows, slots=index.slots(0), fp16_slots=index.fp16_slots(0))
        if shape.layout.centred and any(
            self.length(name) % shape.page_size + count >= shape.page_size for name, count in counts.items()
        ):
            quantize_pages(graph, self._pool, index, max_filled_pages(k.shape[0], len(counts)))
        faults = check_ranges(graph, *_range_checks(shape, *rows))
        executable = self._prepare(graph)
        before = {name: self.length(name) if name in self._table.sequences else None for name in counts}
        appended = self._table.append(counts)
        prepare_pages(self._device, [self._pool], index, appended)
        index.write(self._device, self._table, {}, appended)
        executable.run()
        self._device.wait()  # the kernels may be reading the caller's own memory
        if faults:
            for name, length in before.items():
                self._table.free(name) if length is None else self._table.truncate(name, length)
            raise faults[0]

    @synchronized
    def truncate(self, n: int, seq: Hashable = 0) -> None:
        """Keep the first `n` positions. A windowed cache can always go back to before its latest append, or to 0."""
        self._table.truncate(sequence_name(seq), whole_number("the number of positions to keep", n, 0))

    @synchronized
    def fork(self, source: Hashable, target: Hashable) -> None:
        """Start the new sequence `target` as a copy of `source`. They share pages until one of them writes."""
        self._table.fork(sequence_name(source), sequence_name(target))

    @synchronized
    def free(self, seq: Hashable) -> None:
        self._table.free(sequence_name(seq))

    def _fit_twins(self, counts: Mapping[Hashable, int], appending: bool) -> None:
        """No sequence loses its exact rows to another, and one long append does not hold memory for ever."""
        table, device, old = self._table, self._device, self._pool.fp16_pool
        if not old or not isinstance(table, ExactEndsTable):
            return
        needed = table.fp16_pages_needed(counts, appending)
        if not needed <= table.n_fp16_pages <= 2 * needed + _SPARE_TWINS:
            n_fp16_pages = min(needed + needed // 4 + 2, table.n_pages + 1)
            device.require_memory(n_fp16_pages * old.shape.page_bytes, purpose := "a cache's exact ends")
            device.allocate((new := PagePool(device.facts, old.shape, n_fp16_pages)).buffers, purpose)
            new.write_addresses(device)
            new.copy_pages(
                device, table.resize(n_fp16_pages, [name for name in counts if appending and counts[name]]), old
            )
            device.wait()
            self._pool.fp16_pool = new

    def _reach(self, counts: Mapping[Hashable, int]) -> BatchIndex:
        """The index for attention from the newest `counts` positions, whose exact keys are then all there."""
        self._fit_twins(counts, appending=False)
        index = self._index_for(counts)
        if isinstance(self._table, ExactEndsTable):
            prepare_pages(self._device, [self._pool], index, self._table.prepare_to_attend(counts))
        return index

    def _index_for(self, counts: Mapping[Hashable, int]) -> BatchIndex:
        held = sum(len(self._table[seq].pages) for seq in counts if seq in self._table.sequences)
        # Room for pages comes in steps, so that a growing sequence seldom needs a new buffer.
        n_fp16_pages = self._table.n_fp16_pages if isinstance(self._table, ExactEndsTable) else 0
        needed = BatchIndex(len(counts), sum(counts.values()), round_up(held + 1, 256), n_fp16_pages=n_fp16_pages)
        if any(new.nbytes > old.nbytes for new, old in zip(needed.buffers, self._index.buffers, strict=False)):
            self._device.allocate(needed.buffers)
            self._index = needed
        return self._index

    def _prepare(self, graph: CommandGraph) -> ExecutableGraph:
        self._arena.grow(self._device, graph.scratch_sizes())
        return ExecutableGraph(self._device, graph, self._arena)
