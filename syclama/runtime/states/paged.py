"""The paged KV cache of all attention layers that have the same sliding window, or none.

Each layer has a pool of pages, and one page table serves them all, since they keep the same positions.

A quantized cache also has FP16 copies of the pages at each sequence's start and end, its "exact ends". The "centred"
types (kv4, kv3, kv2) quantize a page around its mean, and so only once it is full. Until then it is in FP16 alone.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphs.cache import (
    BatchIndex,
    CacheShape,
    ExactEnds,
    ExactEndsTable,
    HeadLayout,
    PagePool,
    PageTable,
    prepare_pages,
)
from graphs.cache.exact_ends import IsExact
from graphs.cache.pages import PageUpdates, pages_for
from sycl_backend import Device, DeviceFacts, Error, ceil_div, footprint, round_up
from syclama.layers.network import AttentionState
from syclama.runtime.batch import BatchShape, max_padded_sequences
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.state import LayerState, PageCounts, SavedTensor
from syclama.weights import Shard

PAGE_SIZE = 64  # A page holds this many positions on each device.
# A saved FP16 row counts as exact if more than this share of its bytes differ from its dequantized form. Another
# device's rounding may change up to this share, whereas quantizing changes a tenth or more.
_MAX_CHANGED_BY_ROUNDING = 0.02


def cache_shape(state: AttentionState, settings: ContextSettings) -> CacheShape:
    """Return the shape of one layer's cache, with the context's cache types."""
    heads = HeadLayout(
        state.head_dim, state.head_dim_v, settings.type_k, settings.type_v, settings.rotate_kv, state.latent
    )
    return CacheShape(state.n_kv_heads, heads, state.window, PAGE_SIZE, int(settings.kv_exact))


def _pool_owners(declared: Mapping[int, AttentionState]) -> dict[int, int]:
    """Map each layer to the layer whose pool it uses."""
    owners = {}
    first_encoder_layers: dict[AttentionState, int] = {}
    for layer, state in declared.items():
        if state.kv_source_layer is not None:
            owners[layer] = state.kv_source_layer
        elif state.causal:
            owners[layer] = layer
        else:  # An encoder is done with a layer's keys before the next layer, so layers of one shape share a pool.
            owners[layer] = first_encoder_layers.setdefault(state, layer)
    return owners


def _rows_in_pages(page_numbers: Iterable[int], length: int) -> int:
    """Count the positions that those pages hold of a sequence of `length`."""
    return sum(min(PAGE_SIZE, length - number * PAGE_SIZE) for number in page_numbers)


class PagedState(LayerState):
    """Plans the pools and their table, prepares them for each batch, and saves and restores sequences.

    A "page number" counts a sequence's pages from its start, and a "page" is an index into the pools.
    """

    # This describes a batch to the layers that store K and V.
    index: BatchIndex
    # This describes only the output rows, to the layers that read another layer's cache, if there are any.
    output_index: BatchIndex | None = None

    def __init__(
        self, declared: Mapping[int, AttentionState], facts: DeviceFacts, settings: ContextSettings, shard: Shard
    ) -> None:
        first_state = next(iter(declared.values()))
        self.layers = declared.keys()
        self.window = first_state.window
        self.can_rewind = self.window is None
        # The layers share one index, which is where the kernels find a two-way span.
        self._has_two_way_spans = first_state.two_way_spans
        assert all(state.two_way_spans == first_state.two_way_spans for state in declared.values())
        self._n_ctx = settings.n_ctx
        self._shard = shard
        # When ranks split the context, a page of the table covers this many positions on all of them together.
        self._page_span = PAGE_SIZE * shard.period
        self._capacity = self._plan_capacity(settings)
        self._n_pages = pages_for(self._capacity, self._page_span, self.window)
        shape = cache_shape(first_state, settings)
        self._ends = ExactEnds.of(shape, shard.period)
        self._n_fp16_pages = self._plan_fp16_pages(settings) if shape.has_fp16_pages else 0

        owners = _pool_owners(declared)
        self._own_pools = {
            layer: PagePool(facts, cache_shape(state, settings), self._n_pages, self._n_fp16_pages)
            for layer, state in declared.items()
            if owners[layer] == layer
        }
        self.pools = {layer: self._own_pools[owner] for layer, owner in owners.items()}
        self.exact_page_bytes = sum(pool.shape.page_bytes for pool in self._fp16_pools())
        self.buffers = [buffer for pool in self._own_pools.values() for buffer in pool.buffers]

        self.index = self.new_index(settings)
        self.index_buffers = list(self.index.buffers)
        if any(state.kv_source_layer is not None for state in declared.values()):
            self.output_index = self.new_index(settings)
            self.index_buffers += self.output_index.buffers

    def _plan_capacity(self, settings: ContextSettings) -> int:
        """Return how many positions the pools hold, for all sequences together."""
        if not self.window:
            return settings.n_ctx
        # There is a window for each slot, and one more for a finished prompt. Each may straddle two pages.
        for_slots = settings.n_slots * (self.window + 3 * self._page_span)
        return min(settings.n_ctx, self.window + settings.n_ubatch + for_slots)

    def _plan_fp16_pages(self, settings: ContextSettings) -> int:
        visible_ends = self._ends._replace(n_last=min(self._ends.n_last, self.window or self._n_ctx))
        n_needed = visible_ends.fp16_pages_for(settings.n_sequences, settings.n_ubatch, self._page_span)
        return min(self._n_pages + 1, n_needed)

    def _fp16_pools(self) -> list[PagePool]:
        return [pool.fp16_pool for pool in self._own_pools.values() if pool.fp16_pool]

    def new_index(self, settings: ContextSettings) -> BatchIndex:
        """Plan the buffer that tells the kernels where a batch's sequences are in these pools."""
        max_sequences = max_padded_sequences(settings.n_sequences)
        max_pages = settings.n_sequences * self._n_pages
        period = self._shard.period
        phase = self._shard.rank % period  # When ranks split the context, each keeps one position in every `period`.
        return BatchIndex(max_sequences, settings.n_ubatch, max_pages, phase, period, self._n_fp16_pages)

    def attach(self, device: Device) -> None:
        self._device = device
        self.table: PageTable
        if self._n_fp16_pages:
            self.table = ExactEndsTable(self._capacity, self._page_span, self.window, self._ends, self._n_fp16_pages)
        else:
            self.table = PageTable(self._capacity, self._page_span, self.window)
        for pool in self._own_pools.values():
            pool.write_addresses(device)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        try:
            self.table.check_room(counts)
        except Error:
            return False
        return True

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        if self.window:
            return True  # Each slot has a window of its own.
        n_new_pages = sum(ceil_div(count, self._page_span) + 1 for count in counts.values())
        return self.count_pages(counts).used + n_new_pages <= self.table.n_pages

    def _apply(self, updates: PageUpdates) -> None:
        """Make the copies and conversions on the device that the table has asked for."""
        prepare_pages(self._device, self._own_pools.values(), self.index, updates)

    def make_readable(self, seq_id: Hashable) -> None:
        """Complete a sequence's quantized pages and its FP16 pages, so that both can be read."""
        if isinstance(self.table, ExactEndsTable):
            self._apply(self.table.prepare_to_save(seq_id))

    def append(self, batch: BatchShape) -> None:
        updates = self.table.append(batch.rows.counts)
        self._apply(updates)
        self.quantizes_pages = bool(updates.quantize_after)
        two_way = batch.two_way if self._has_two_way_spans else None
        rows = batch.rows
        self.index.write(self._device, self.table, rows.counts, updates, fillers=rows.fillers, two_way=two_way)
        if self.output_index:
            outputs = batch.outputs
            self.output_index.write(self._device, self.table, outputs.counts, fillers=outputs.fillers, two_way=two_way)

    def resumable_length(self, seq_id: Hashable, length: int) -> int:
        if seq_id not in self.table.sequences:
            return 0
        length = min(length, self.table[seq_id].length)
        return length if length >= self.table.shortest_length(seq_id) else 0

    def truncate(self, seq_id: Hashable, length: int) -> bool:
        if seq_id in self.table.sequences:
            self.table.truncate(seq_id, length)
        return False

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.table.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        if seq_id in self.table.sequences:
            self.table.free(seq_id)

    def is_exact(self, seq_id: Hashable, page_number: int) -> bool:
        return not isinstance(self.table, ExactEndsTable) or self.table.is_exact(seq_id, page_number)

    def reusable_length(self, length: int, position: int, is_exact: IsExact) -> int:
        if not self.exact_page_bytes:
            return length
        return self._ends.reusable(length, position, is_exact, self._page_span, self.window)

    def keep_exact_ends_on_host(self, n_pages: int) -> int:
        if not isinstance(self.table, ExactEndsTable):
            return 0
        n_for_all_prefixes = self._ends.fp16_pages_for(self.max_cached_prefixes, 0, self._page_span)
        self.table.max_on_host = min(n_pages, n_for_all_prefixes, self.table.n_pages)
        return self.table.max_on_host * self.exact_page_bytes

    def _first_saved(self, length: int) -> int:
        """Return the first position that is saved of a sequence of `length`: the start of its window's first page."""
        if not self.window:
            return 0
        return max(0, length - self.window) // PAGE_SIZE * PAGE_SIZE

    def _saved_exact_pages(self, length: int, n_exact: int) -> tuple[int, ...]:
        """Return the numbers of the pages whose FP16 copies are saved too."""
        ends = self._ends._replace(n_last=n_exact)
        first_number = self._first_saved(length) // PAGE_SIZE
        return tuple(number for number in ends.pages(length, length, PAGE_SIZE, self.window) if number >= first_number)

    def saved_tensors(self, length: int, n_exact: int) -> Iterator[SavedTensor]:
        for layer, pool in self._own_pools.items():
            layout = pool.shape.layout
            n_heads = pool.shape.n_kv_heads
            n_rows = length - self._first_saved(length)
            if layout.centred:  # A centred page can only be saved whole.
                n_rows = round_up(n_rows, PAGE_SIZE)
            yield SavedTensor(layer, "kv", (n_rows, n_heads, layout.token_bytes))
            has_fp16_pages = layout.centred or (layout.quantized and n_exact)
            numbers = self._saved_exact_pages(length, n_exact) if has_fp16_pages else ()
            if numbers:
                shape = (_rows_in_pages(numbers, length), n_heads, layout.fp16_layout.token_bytes)
                yield SavedTensor(layer, "kv_exact", shape, numbers)

    def without_lost_pages(self, seq_id: Hashable, tensor: SavedTensor) -> SavedTensor | None:
        if not tensor.exact_pages:
            return tensor
        numbers = tuple(number for number in tensor.exact_pages if self.is_exact(seq_id, number))
        if not numbers:
            return None
        n_rows = _rows_in_pages(numbers, self.table[seq_id].length)
        return tensor._replace(shape=(n_rows, *tensor.shape[1:]), exact_pages=numbers)

    def read_tensor(self, seq_id: Hashable, tensor: SavedTensor) -> np.ndarray:
        pool = self._own_pools[tensor.layer]
        n_rows = tensor.shape[0]
        if tensor.exact_pages:
            pages = [self._read_fp16_page(seq_id, pool, number) for number in tensor.exact_pages]
            return np.concatenate(pages)[:n_rows]
        if isinstance(self.table, ExactEndsTable):
            self._apply(self.table.finish_last_page(seq_id))
        sequence = self.table[seq_id]
        rows = pool.read_tokens(self._device, sequence.pages[-ceil_div(n_rows, PAGE_SIZE) :])
        pool.clear_unused_rows(rows[sequence.length - self._first_saved(sequence.length) :])
        return rows[:n_rows]

    def _read_fp16_page(self, seq_id: Hashable, pool: PagePool, page_number: int) -> np.ndarray:
        table = self.table
        assert isinstance(table, ExactEndsTable) and pool.fp16_pool
        page = table[seq_id].pages[page_number - table[seq_id].first_page]
        if page in table.on_host:
            return table.on_host[page].by_pool[pool]
        if page not in table.fp16_pages:
            # The copy is lost, but a file must have the page, so it is dequantized. `write_tensor` will detect that.
            self.make_readable(seq_id)
        return pool.fp16_pool.read_tokens(self._device, [table.fp16_pages[page]])

    def can_restore(self, saved_length: int, length: int) -> bool:
        return self._first_saved(length) >= self._first_saved(saved_length)

    def n_restored(self, length: int) -> int:
        return length - self._first_saved(length)

    def start_at(self, seq_id: Hashable, length: int) -> None:
        first = self._first_saved(length)
        self.table.start(seq_id, first)
        self.table.extend({seq_id: length - first})

    def write_tensor(self, seq_id: Hashable, tensor: SavedTensor, data: np.ndarray) -> None:
        pool = self._own_pools[tensor.layer]
        rows = data.reshape(tensor.shape)
        if tensor.exact_pages:
            self._write_fp16_pages(seq_id, pool, tensor.exact_pages, rows)
        else:
            pool.write_tokens(self._device, self.table[seq_id].pages, rows)

    def _write_fp16_pages(self, seq_id: Hashable, pool: PagePool, numbers: Iterable[int], rows: np.ndarray) -> None:
        """Restore those of the saved FP16 pages that the sequence needs at its length."""
        table = self.table
        if not isinstance(table, ExactEndsTable) or not pool.fp16_pool:
            return
        self.make_readable(seq_id)  # This gives the ends FP16 pages, which it fills by dequantizing.
        page_by_number = dict(enumerate(table[seq_id].pages, table[seq_id].first_page))
        for index, number in enumerate(numbers):
            page = page_by_number.get(number)
            if page is None or page not in table.fp16_pages:
                continue
            fp16_page = table.fp16_pages[page]
            page_rows = rows[index * PAGE_SIZE :][:PAGE_SIZE]
            if not table.is_exact(seq_id, number) and self._adds_precision(pool.fp16_pool, fp16_page, page_rows):
                table.mark_exact(page)
            pool.fp16_pool.write_tokens(self._device, [fp16_page], page_rows)

    def _adds_precision(self, fp16_pool: PagePool, fp16_page: int, rows: np.ndarray) -> bool:
        """Say whether saved FP16 `rows` differ from the dequantized ones that `fp16_page` holds now.

        A file does not record whether its sequence had lost its exact ends. If a page has any dequantized rows, its
        first row is one of them.
        """
        if self._ends.centred and len(rows) == 1:
            return True  # A lone row is its page's mean, which is kept in FP16.
        dequantized = fp16_pool.read_tokens(self._device, [fp16_page])
        return bool(np.mean(dequantized[0] != rows[0]) > _MAX_CHANGED_BY_ROUNDING)

    # The next methods save and restore one page at a time, for a prompt cache folder.

    def needed_pages(self, length: int, is_exact: bool) -> Sequence[int]:
        """Return the numbers of the pages, or of the FP16 pages, that a sequence of `length` goes on from."""
        if is_exact:
            return self._saved_exact_pages(length, self._ends.n_last)
        return range(self._first_saved(length) // PAGE_SIZE, ceil_div(length, PAGE_SIZE))

    def page_tensors(self, n_rows: int, is_exact: bool) -> list[SavedTensor]:
        """List the tensors that a page of `n_rows` is saved as, or its FP16 copy."""
        tensors = []
        for layer, pool in self._own_pools.items():
            layout = pool.shape.layout
            n_heads = pool.shape.n_kv_heads
            if not is_exact:
                n_saved = PAGE_SIZE if layout.centred else n_rows
                tensors.append(SavedTensor(layer, "kv", (n_saved, n_heads, layout.token_bytes)))
            elif pool.fp16_pool:
                tensors.append(SavedTensor(layer, "kv_exact", (n_rows, n_heads, layout.fp16_layout.token_bytes)))
        return tensors

    def has_page(self, seq_id: Hashable, number: int, n_rows: int, is_exact: bool) -> bool:
        """Say whether the sequence has the first `n_rows` of that page, or their original FP16 rows."""
        sequence = self.table.sequences.get(seq_id)
        if not sequence or number < sequence.first_page or sequence.length < number * PAGE_SIZE + n_rows:
            return False
        return not is_exact or self.is_exact(seq_id, number)

    def _page(self, seq_id: Hashable, number: int) -> int:
        sequence = self.table[seq_id]
        return sequence.pages[number - sequence.first_page]

    def read_page(self, seq_id: Hashable, number: int, tensor: SavedTensor) -> np.ndarray:
        """Read one of `page_tensors` from the device."""
        pool = self._own_pools[tensor.layer]
        if tensor.name == "kv_exact":
            return self._read_fp16_page(seq_id, pool, number)[: tensor.shape[0]]
        n_rows = self.table[seq_id].length - number * PAGE_SIZE
        if n_rows < PAGE_SIZE and isinstance(self.table, ExactEndsTable):
            self._apply(self.table.finish_last_page(seq_id))
        rows = pool.read_tokens(self._device, [self._page(seq_id, number)])
        if n_rows < tensor.shape[0]:
            pool.clear_unused_rows(rows[n_rows:])
        return rows[: tensor.shape[0]]

    def write_page(self, seq_id: Hashable, number: int, tensor: SavedTensor, data: np.ndarray) -> None:
        """Restore what `read_page` returned. All quantized pages must come before the first FP16 page."""
        pool = self._own_pools[tensor.layer]
        if tensor.name == "kv_exact":
            self._write_fp16_pages(seq_id, pool, [number], data)
        else:
            pool.write_tokens(self._device, [self._page(seq_id, number)], data)

    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        pages = self.table[seq_id].pages  # The table extends this array in place.
        n_pages = count // PAGE_SIZE
        for _ in range(copies * n_pages):
            source = pages[-min(n_pages, len(pages))]
            self.table.extend({seq_id: PAGE_SIZE})
            if pages[-1] == source:
                continue  # A sliding window has just released that page and taken it again.
            for pool in self._own_pools.values():
                pool.copy_pages(self._device, [(pages[-1], source)])

    def count_pages(self, seq_ids: Collection[Hashable] = ()) -> PageCounts:
        table = self.table
        used = {page for seq_id in seq_ids if seq_id in table.sequences for page in table[seq_id].pages}
        return PageCounts(total=table.n_pages, free=table.free_pages, used=len(used))

    def traffic(self, first: int, count: int) -> int:
        n_keys = sum(min(length, self.window or length) for length in range(first + 1, first + count + 1))
        return n_keys * sum(pool.shape.page_bytes // PAGE_SIZE for pool in self.pools.values())

    def figures(self) -> Counter[str]:
        own_pools = self._own_pools.values()
        exact_bytes = footprint([buffer for pool in self._fp16_pools() for buffer in pool.buffers])
        figures = Counter(
            borrowing_layers=len(self.pools) - len(own_pools) if self.output_index else 0,
            latent_layers=sum(1 for pool in own_pools if pool.shape.layout.latent),
            exact_bytes=exact_bytes,
        )
        if self.window:
            page_bytes = sum(pool.shape.page_bytes for pool in own_pools)
            bytes_without_window = pages_for(self._n_ctx, self._page_span, None) * page_bytes + exact_bytes
            saving = max(0, bytes_without_window - footprint(self.buffers))
            figures.update(windowed_layers=len(own_pools), window=self.window, window_saving_bytes=saving)
        return figures
