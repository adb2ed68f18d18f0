"""The state behind a `KVCache`: its page table and its device memory. `KVCache` and `attention` both work on it.

A quantized cache may have FP16 pages beside its quantized ones. They hold each sequence's first and last positions (its
exact ends), and the pages of a centred type (kv4, kv3, kv2) that are not full yet. A `KVCache` does not know how many
sequences it will get, so that pool grows and shrinks as needed.
"""

import threading
import warnings
from collections.abc import Hashable, Mapping

from dequant import F16
from graphs.cache import (
    BatchIndex,
    CacheShape,
    ExactEnds,
    ExactEndsTable,
    PagePool,
    PageTable,
    max_filled_pages,
    pages_for,
    prepare_pages,
    quantize_pages,
    store,
)
from graphs.rows import Rows
from sycl_backend import Arena, CommandGraph, Device, Error, ExecutableGraph, default_backend, round_up
from sycl_backend.interop import device_for_queue
from syclama.kv.arrays import CallerArray
from syclama.kv.range_checks import RangeCheck, check_ranges
from syclama.kv.transfers import can_use_in_place, input_rows

_SPARE_FP16_PAGES = 16  # The pool shrinks when it has this many more than twice what is needed.
_PAGE_LIST_STEP = 256  # Room for page lists comes in steps, so that a growing sequence seldom needs a new buffer.
_F16_OVERFLOW = 65520.0  # This is the least magnitude that FP16 rounds to infinity.


def _append_checks(shape: CacheShape, k: Rows, v: Rows) -> list[RangeCheck]:
    """Return the checks of new K and V.

    Rotating and quantizing change magnitudes, so the overflows of those show only in the result of `attention`.
    """
    layout = shape.layout
    unquantized = layout.fp16_layout if shape.has_fp16_pages else layout
    checks = [RangeCheck(k, "k holds NaN or infinity"), RangeCheck(v, "v holds NaN or infinity")]
    if unquantized.type_k == F16 and not layout.rotation_k:
        checks.append(_fp16_check("k", k))
    if unquantized.type_v == F16 and not layout.rotation_v:
        checks.append(_fp16_check("v", v))
    return checks


def _fp16_check(name: str, rows: Rows) -> RangeCheck:
    message = f"{name} holds a value past 65504, which is the most that FP16 holds; use type_{name}='bf16'"
    return RangeCheck(rows, message, _F16_OVERFLOW)


class CacheStorage:
    """One layer's pages on a device. Its methods take arguments that were checked already.

    Attributes:
        lock: A caller holds this for the whole of an operation.
        device: Where the pages are. With `may_move`, the first append can replace this and `pool`.
    """

    def __init__(self, device: Device, shape: CacheShape, capacity: int, may_move: bool) -> None:
        self.shape = shape
        self.lock = threading.RLock()
        self._capacity = capacity
        self._may_move = may_move
        self._has_warned = False
        self._allocate(device)
        self.table: PageTable
        if shape.has_fp16_pages:
            self.table = ExactEndsTable(capacity, shape.page_size, shape.window, ExactEnds.of(shape), n_fp16_pages=1)
        else:
            self.table = PageTable(capacity, shape.page_size, shape.window)

    def length(self, seq: Hashable) -> int:
        """Return the length of `seq`, or 0 if there is no such sequence."""
        return self.table[seq].length if seq in self.table.sequences else 0

    def append(self, k: CallerArray, v: CallerArray, counts: Mapping[Hashable, int]) -> None:
        """Store `k` and `v`, whose rows belong to the sequences in `counts`. After an error, no sequence has grown."""
        self.table.check_room(counts)
        self.adapt_to(k, v)
        self._resize_fp16_pool(counts, appending=True)
        index = self._index_for(counts)

        graph = CommandGraph(self.device.facts)
        k_rows = input_rows(graph, self.device, "k", k)
        v_rows = input_rows(graph, self.device, "v", v)
        # Storing needs the rows' slots alone, so the index is written with no sequences.
        store(graph, self.pool, kv=(k_rows, v_rows), slots=index.slots(0), fp16_slots=index.fp16_slots(0))
        if self.shape.layout.centred and self._fills_a_page(counts):
            quantize_pages(graph, self.pool, index, max_filled_pages(k_rows.count, len(counts)))
        errors = check_ranges(graph, *_append_checks(self.shape, k_rows, v_rows))
        # This may run out of memory, so it comes before the table changes.
        executable = self.finalize(graph)

        old_lengths = {seq: self.table[seq].length for seq in counts if seq in self.table.sequences}
        updates = self.table.append(counts)
        prepare_pages(self.device, [self.pool], index, updates)
        index.write(self.device, self.table, {}, updates)
        executable.run()
        self.device.wait()  # The kernels may be reading the caller's own memory.
        if errors:
            for seq in counts:
                if seq in old_lengths:
                    self.table.truncate(seq, old_lengths[seq])
                else:
                    self.table.free(seq)
            raise errors[0]

    def adapt_to(self, *arrays: CallerArray) -> None:
        """Move to the SYCL context of `arrays` if it is not too late, and otherwise warn once that they are copied."""
        why_not_moved = ""
        queue = arrays[0].queue
        if self._may_move and queue and not can_use_in_place(self.device, arrays[0]):
            try:
                self._allocate(device_for_queue(default_backend(), queue))
            except Error as error:
                why_not_moved = f": {error}"
        self._may_move = False
        if self._has_warned or all(array.is_numpy or can_use_in_place(self.device, array) for array in arrays):
            return
        self._has_warned = True
        # The warning names the line that called `KVCache.append` or `attention`.
        warnings.warn(
            f"arrays outside this cache's SYCL context are copied through the host{why_not_moved}", stacklevel=4
        )

    def prepare_to_attend(self, counts: Mapping[Hashable, int]) -> BatchIndex:
        """Put in place the FP16 keys that each sequence's newest `counts` positions see.

        Return an index that is large enough for the batch, which the caller writes.
        """
        self._resize_fp16_pool(counts, appending=False)
        index = self._index_for(counts)
        if isinstance(self.table, ExactEndsTable):
            prepare_pages(self.device, [self.pool], index, self.table.prepare_to_attend(counts))
        return index

    def finalize(self, graph: CommandGraph) -> ExecutableGraph:
        """Make `graph` ready to run. Its scratch memory is this cache's, which is kept from call to call."""
        self._arena.grow(self.device, graph.scratch_sizes())
        return ExecutableGraph(self.device, graph, self._arena)

    def _allocate(self, device: Device) -> None:
        """Allocate empty pages on `device`. If that fails, nothing has changed."""
        shape = self.shape
        n_pages = pages_for(self._capacity, shape.page_size, shape.window)
        purpose = f"a cache of {self._capacity} tokens"
        device.require_memory(n_pages * shape.page_bytes, purpose)
        pool = PagePool(device.facts, shape, n_pages, n_fp16_pages=1 if shape.has_fp16_pages else 0)
        device.allocate(pool.buffers, purpose)
        pool.write_addresses(device)
        self.device = device
        self.pool = pool
        self._arena = Arena()
        self._index = BatchIndex(0, 0, 0)

    def _fills_a_page(self, counts: Mapping[Hashable, int]) -> bool:
        page_size = self.shape.page_size
        return any(self.length(seq) % page_size + count >= page_size for seq, count in counts.items())

    def _resize_fp16_pool(self, counts: Mapping[Hashable, int], appending: bool) -> None:
        """Grow the FP16 pool so that no sequence loses its exact rows to another, or shrink it after a long append."""
        table = self.table
        old_pool = self.pool.fp16_pool
        if not old_pool or not isinstance(table, ExactEndsTable):
            return
        needed = table.fp16_pages_needed(counts, appending)
        if needed <= table.n_fp16_pages <= 2 * needed + _SPARE_FP16_PAGES:
            return
        n_fp16_pages = min(needed + needed // 4 + 2, table.n_pages + 1)
        purpose = "a cache's exact ends"
        self.device.require_memory(n_fp16_pages * old_pool.shape.page_bytes, purpose)
        new_pool = PagePool(self.device.facts, old_pool.shape, n_fp16_pages)
        self.device.allocate(new_pool.buffers, purpose)
        new_pool.write_addresses(self.device)
        growing = [seq for seq, count in counts.items() if appending and count]
        new_pool.copy_pages(self.device, table.resize(n_fp16_pages, growing), old_pool)
        self.device.wait()  # The old pool is freed next.
        self.pool.fp16_pool = new_pool

    def _index_for(self, counts: Mapping[Hashable, int]) -> BatchIndex:
        """Return the last call's index if it has room for this batch, and otherwise a new one."""
        table = self.table
        n_pages = sum(len(table[seq].pages) for seq in counts if seq in table.sequences)
        n_fp16_pages = table.n_fp16_pages if isinstance(table, ExactEndsTable) else 0
        max_pages = round_up(n_pages + 1, _PAGE_LIST_STEP)
        needed = BatchIndex(len(counts), sum(counts.values()), max_pages, n_fp16_pages=n_fp16_pages)
        if any(new.nbytes > old.nbytes for new, old in zip(needed.buffers, self._index.buffers, strict=False)):
            self.device.allocate(needed.buffers)
            self._index = needed
        return self._index
