"""Carries out a page table's updates on the device, and converts between quantized pages and their FP16 pages.

A quantized page has an FP16 page while it holds a sequence's first or last positions (its exact ends). The centred
types (kv4, kv3, kv2) subtract a page's mean, so their new rows go to the FP16 page alone, and are quantized later.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from graphs.cache.batch import BatchIndex
from graphs.cache.pages import PagePair, PageUpdates
from graphs.cache.pool import PagePool
from graphs.cache.shape import CENTRED_PAGE_SIZE, HeadLayout
from sycl_backend import CommandGraph, Device, ExecutableGraph, Kernel, read_cl

_Conversion = Callable[[CommandGraph, PagePool, BatchIndex, int], None]


@cache
def _kernel(name: str, layout: HeadLayout) -> Kernel:
    return Kernel(name, layout.code(), layout.fp16_code(), read_cl(__file__, "fp16_pages"))


def _launch(graph: CommandGraph, name: str, pool: PagePool, index: BatchIndex, tasks_per_head: int) -> None:
    graph.launch(
        _kernel(name, pool.shape.layout),
        tasks_per_head * pool.shape.n_kv_heads,
        grain=16,
        independent=False,
        pairs=index.page_pairs,
        **pool.arguments,
        **pool.fp16_arguments,
    )


def _n_vectors(layout: HeadLayout) -> int:
    """Return the number of vectors of 16 values in one head's K and V."""
    return (layout.padded_k + layout.stored_v) // 16


def quantize_pages(graph: CommandGraph, pool: PagePool, index: BatchIndex, n_pairs: int) -> None:
    """Quantize the FP16 pages among the first `n_pairs` of `index.page_pairs` into a centred type's pages."""
    _launch(graph, "find_centres", pool, index, n_pairs * _n_vectors(pool.shape.layout))
    _launch(graph, "quantize_rows", pool, index, n_pairs * CENTRED_PAGE_SIZE)


def dequantize_pages(graph: CommandGraph, pool: PagePool, index: BatchIndex, n_pairs: int) -> None:
    """Fill the FP16 pages among the first `n_pairs` of `index.page_pairs` from their quantized pages."""
    _launch(graph, "dequantize_rows", pool, index, n_pairs * pool.shape.page_size * _n_vectors(pool.shape.layout))


def prepare_pages(device: Device, pools: Collection[PagePool], index: BatchIndex, updates: PageUpdates) -> None:
    """Carry out the updates that must come before a batch, in each of `pools`, which share one page table."""

    def convert(conversion: _Conversion, pairs: Sequence[PagePair]) -> None:
        if not pairs:
            return
        index.write_page_pairs(device, pairs)
        graph = CommandGraph(device.facts)
        for pool in pools:
            conversion(graph, pool, index, len(pairs))
        ExecutableGraph(device, graph).run()

    for fp16_page, host_rows in updates.to_host:
        host_rows.by_pool = {pool: pool.fp16_pool.read_tokens(device, [fp16_page]) for pool in pools if pool.fp16_pool}
    convert(quantize_pages, updates.quantize_before)
    if updates.copies:
        for pool in pools:
            pool.copy_pages(device, updates.copies)
            if pool.fp16_pool:
                pool.fp16_pool.copy_pages(device, updates.fp16_copies)
    convert(dequantize_pages, updates.dequantize)
    for fp16_page, host_rows in updates.from_host:
        for pool in pools:
            assert pool.fp16_pool
            pool.fp16_pool.write_tokens(device, [fp16_page], host_rows.by_pool[pool])
