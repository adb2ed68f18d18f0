"""The caches of the attention layers that have one window, or none. They keep the same positions in the same pages."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping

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
from syclama.runtime.batch import BatchShape, most_sequences
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states.state import Saved, State
from syclama.weights import Shard

PAGE_SIZE = 64
# Dequantizing on another device may round a few values otherwise, and quantizing changes a tenth of the bytes or more.
_MOST_CHANGED_BY_ROUNDING = 0.02


def cache_shape(state: AttentionState, settings: ContextSettings) -> CacheShape:
    heads = HeadLayout(
        state.head_dim, state.head_dim_v, settings.type_k, settings.type_v, settings.rotate_kv, state.latent
    )
    return CacheShape(state.n_kv_heads, heads, state.window, PAGE_SIZE, int(settings.kv_exact))


class PagedState(State):
    def __init__(
        self, declared: Mapping[int, AttentionState], facts: DeviceFacts, settings: ContextSettings, shard: Shard
    ) -> None:
        self.layers, self.window = declared.keys(), next(iter(declared.values())).window
        self.can_rewind, self._n_ctx = self.window is None, settings.n_ctx
        self._page_span = PAGE_SIZE * shard.period  # the positions that a page covers, on all devices together
        self._capacity = settings.n_ctx
        if self.window:  # one for each slot, and one more for a finished prompt. Each may straddle two pages
            for_slots = settings.n_slots * (self.window + 3 * self._page_span)
            self._capacity = min(settings.n_ctx, self.window + settings.n_ubatch + for_slots)
        n_pages = pages_for(self._capacity, self._page_span, self.window)
        shape = cache_shape(next(iter(declared.values())), settings)
        self._ends, self._n_fp16_pages = ExactEnds.of(shape, shard.period), 0
        if shape.has_fp16_pages:
            seen = self._ends._replace(n_last=min(self._ends.n_last, self.window or self._n_ctx))
            self._n_fp16_pages = min(
                n_pages + 1, seen.fp16_pages_for(settings.n_sequences, settings.n_ubatch, self._page_span)
            )
        # An encoder is done with a layer's keys before the next layer, so its layers of one shape share a pool.
        firsts = {state: layer for layer, state in reversed(list(declared.items())) if not state.causal}
        homes = {
            layer: firsts.get(s, layer) if s.kv_source_layer is None else s.kv_source_layer
            for layer, s in declared.items()
        }
        self._own = {
            layer: PagePool(facts, cache_shape(state, settings), n_pages, self._n_fp16_pages)
            for layer, state in declared.items()
            if homes[layer] == layer
        }
        self.pools = {layer: self._own[home] for layer, home in homes.items()}
        self._n_pages, self._shard = n_pages, shard
        self.exact_page_bytes = sum(pool.fp16_pool.shape.page_bytes for pool in self._own.values() if pool.fp16_pool)
        # A layer that reads another's cache has the wanted rows alone.
        self.indexes = {
            borrows: self.new_index(settings)
            for borrows in dict.fromkeys(state.kv_source_layer is not None for state in declared.values())
        }
        self.buffers = [buffer for pool in self._own.values() for buffer in pool.buffers]
        self.index_buffers = [buffer for index in self.indexes.values() for buffer in index.buffers]

    def new_index(self, settings: ContextSettings) -> BatchIndex:
        sizes = most_sequences(settings.n_sequences), settings.n_ubatch, settings.n_sequences * self._n_pages
        return BatchIndex(*sizes, self._shard.rank % self._shard.period, self._shard.period, self._n_fp16_pages)

    def attach(self, device: Device) -> None:
        self._device, sizes = device, (self._capacity, self._page_span, self.window)
        self.table = ExactEndsTable(*sizes, self._ends, self._n_fp16_pages) if self._n_fp16_pages else PageTable(*sizes)
        for pool in self._own.values():
            pool.write_addresses(device)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        try:
            self.table.check_room(counts)
        except Error:
            return False
        return True

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        coming = sum(ceil_div(count, self._page_span) + 1 for count in counts.values())
        return bool(self.window) or self.pages(counts)["held"] + coming <= self.table.n_pages

    def _prepare(self, appended: PageUpdates) -> None:
        prepare_pages(self._device, self._own.values(), self.indexes[False], appended)

    def settle(self, seq_id: Hashable) -> None:
        """Make its quantized part and its exact ends whole, so that they can be read."""
        if isinstance(self.table, ExactEndsTable):
            self._prepare(self.table.prepare_to_save(seq_id))

    def append(self, batch: BatchShape) -> None:
        self._prepare(appended := self.table.append(batch.rows.counts))
        self.quantizes_pages = bool(appended.quantize_after)
        for borrows, index in self.indexes.items():
            rows, stored = (batch.wanted, None) if borrows else (batch.rows, appended)
            index.write(self._device, self.table, rows.counts, stored, fillers=rows.fillers)

    def keepable(self, seq_id: Hashable, length: int) -> int:
        if seq_id not in self.table.sequences:
            return 0
        length = min(length, self.table[seq_id].length)
        return length if length >= self.table.shortest_length(seq_id) else 0

    def is_exact(self, seq_id: Hashable, number: int) -> bool:
        return not isinstance(self.table, ExactEndsTable) or self.table.is_exact(seq_id, number)

    def reusable(self, length: int, position: int, is_exact: IsExact) -> int:
        if not self.exact_page_bytes:
            return length
        return self._ends.reusable(length, position, is_exact, self._page_span, self.window)

    def keep_ends_on_host(self, n_pages: int) -> int:
        if not isinstance(self.table, ExactEndsTable):
            return 0
        of_all_kept = self._ends.fp16_pages_for(self.most_kept, 0, self._page_span)
        self.table.max_on_host = min(n_pages, of_all_kept, self.table.n_pages)
        return self.table.max_on_host * self.exact_page_bytes

    def go_back(self, seq_id: Hashable, length: int) -> bool:
        if seq_id in self.table.sequences:
            self.table.truncate(seq_id, length)
        return False

    def fork(self, source: Hashable, target: Hashable) -> None:
        self.table.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        if seq_id in self.table.sequences:
            self.table.free(seq_id)

    def _first_saved(self, length: int) -> int:
        return max(0, length - (self.window or length)) // PAGE_SIZE * PAGE_SIZE

    def _exact_pages(self, length: int, n_exact: int) -> list[int]:
        """The numbers of the saved pages whose twins are saved too."""
        ends, first = self._ends._replace(n_last=n_exact), self._first_saved(length) // PAGE_SIZE
        return [n for n in ends.pages(length, length, PAGE_SIZE, self.window) if n >= first]

    def saved(self, length: int, n_exact: int) -> Iterator[Saved]:
        for layer, pool in self._own.items():
            n_rows, n_heads, layout = length - self._first_saved(length), pool.shape.n_kv_heads, pool.shape.layout
            yield Saved(
                layer, "kv", (round_up(n_rows, PAGE_SIZE if layout.centred else 1), n_heads, layout.token_bytes)
            )
            if layout.centred or (layout.quantized and n_exact):
                pages = tuple(self._exact_pages(length, n_exact))
                n_rows = sum(min(PAGE_SIZE, length - number * PAGE_SIZE) for number in pages)
                yield from [Saved(layer, "kv_exact", (n_rows, n_heads, layout.fp16_layout.token_bytes), pages)] * bool(
                    pages
                )

    def only_exact(self, seq_id: Hashable, tensor: Saved) -> Saved | None:
        if not tensor.pages:
            return tensor
        pages = tuple(number for number in tensor.pages if self.is_exact(seq_id, number))
        n_rows = sum(min(PAGE_SIZE, self.table[seq_id].length - number * PAGE_SIZE) for number in pages)
        return tensor._replace(shape=(n_rows, *tensor.shape[1:]), pages=pages) if pages else None

    def save(self, seq_id: Hashable, tensor: Saved) -> np.ndarray:
        table, sequence, pool = self.table, self.table[seq_id], self._own[tensor.layer]
        if tensor.pages:
            return np.concatenate([self._exact_rows(seq_id, pool, number) for number in tensor.pages])[
                : tensor.shape[0]
            ]
        if isinstance(table, ExactEndsTable):
            self._prepare(table.finish_last_page(seq_id))
        tokens = pool.read_tokens(self._device, sequence.pages[-ceil_div(tensor.shape[0], PAGE_SIZE) :])
        pool.clear_unused_rows(tokens[sequence.length - self._first_saved(sequence.length) :])
        return tokens[: tensor.shape[0]]

    def _exact_rows(self, seq_id: Hashable, pool: PagePool, number: int) -> np.ndarray:
        table = self.table
        assert isinstance(table, ExactEndsTable) and pool.fp16_pool
        page = table[seq_id].pages[number - table[seq_id].first_page]
        if page in table.on_host:
            return table.on_host[page].by_pool[pool]
        if (
            page not in table.fp16_pages
        ):  # A prompt cache must hold the page even so. `restore` will see that it is not exact.
            self.settle(seq_id)
        return pool.fp16_pool.read_tokens(self._device, [table.fp16_pages[page]])

    def can_restore(self, saved_length: int, length: int) -> bool:
        return self._first_saved(length) >= self._first_saved(saved_length)

    def n_restored(self, length: int) -> int:
        return length - self._first_saved(length)

    def start_at(self, seq_id: Hashable, length: int) -> None:
        self.table.start(seq_id, first := self._first_saved(length))
        self.table.extend({seq_id: length - first})

    def restore(self, seq_id: Hashable, tensor: Saved, data: np.ndarray) -> None:
        table, sequence, pool = self.table, self.table[seq_id], self._own[tensor.layer]
        rows = data.reshape(tensor.shape)
        if not tensor.pages:
            return pool.write_tokens(self._device, sequence.pages, rows)
        if isinstance(table, ExactEndsTable) and pool.fp16_pool:
            self.settle(seq_id)
            pages = dict(enumerate(sequence.pages, sequence.first_page))
            for index, number in enumerate(tensor.pages):
                if pages.get(number) not in table.fp16_pages:
                    continue
                twin = table.fp16_pages[pages[number]]
                page_rows = rows[index * PAGE_SIZE :][:PAGE_SIZE]
                if not table.is_exact(seq_id, number) and self._adds_precision(pool.fp16_pool, twin, page_rows):
                    table.mark_exact(pages[number])
                pool.fp16_pool.write_tokens(self._device, [twin], page_rows)

    def _adds_precision(self, twins: PagePool, twin: int, rows: np.ndarray) -> bool:
        """Say whether saved FP16 `rows` are more than the dequantized page, which `twin` holds.

        A prompt cache does not record whether its sequence had lost its exact ends. If a page has any dequantized
        rows, its first row is one of them.
        """
        if self._ends.centred and len(rows) == 1:
            return True  # A lone row is its group's centre, which is kept in FP16.
        dequantized = twins.read_tokens(self._device, [twin])
        return bool(np.mean(dequantized[0] != rows[0]) > _MOST_CHANGED_BY_ROUNDING)

    def repeat_end(self, seq_id: Hashable, count: int, copies: int) -> None:
        pages, n_pages = self.table[seq_id].pages, count // PAGE_SIZE
        for _ in range(copies * n_pages):
            source = pages[-min(n_pages, len(pages))]
            self.table.extend({seq_id: PAGE_SIZE})
            for pool in self._own.values() if pages[-1] != source else ():
                pool.copy_pages(self._device, [(pages[-1], source)])

    def pages(self, sequences: Collection[Hashable] = ()) -> Counter[str]:
        table = self.table
        held = {page for seq_id in sequences if seq_id in table.sequences for page in table[seq_id].pages}
        return Counter(all=table.n_pages, free=table.free_pages, held=len(held))

    def traffic(self, first: int, count: int) -> int:
        n_keys = sum(min(length, self.window or length) for length in range(first + 1, first + count + 1))
        return n_keys * sum(pool.shape.page_bytes // PAGE_SIZE for pool in self.pools.values())

    def figures(self) -> Counter[str]:
        figures = Counter(borrowing_layers=(len(self.pools) - len(self._own)) * (True in self.indexes))
        figures.update(latent_layers=sum(pool.shape.layout.latent for pool in self._own.values()))
        twins = [buffer for pool in self._own.values() if pool.fp16_pool for buffer in pool.fp16_pool.buffers]
        figures.update(exact_bytes=footprint(twins))
        if self.window:
            unwindowed = pages_for(self._n_ctx, self._page_span, None) * sum(
                p.shape.page_bytes for p in self._own.values()
            )
            saving = max(0, unwindowed + footprint(twins) - footprint(self.buffers))
            figures.update(windowed_layers=len(self._own), window=self.window, window_saving_bytes=saving)
        return figures
