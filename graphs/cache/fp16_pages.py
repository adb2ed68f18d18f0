"""Moving rows between pages and their exact twins on the device."""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from graphs.cache.batch import BatchIndex
from graphs.cache.pages import PagePair, PageUpdates
from graphs.cache.pool import PagePool
from graphs.cache.shape import CENTRED_PAGE_SIZE, HeadLayout
from sycl_backend import CommandGraph, Device, ExecutableGraph, Kernel, read_cl


@cache
def _kernel(name: str, layout: HeadLayout) -> Kernel:
    return Kernel(name, layout.code(), layout.twin_code(), read_cl(__file__, "fp16_pages"))


def _launch(graph: CommandGraph, name: str, pool: PagePool, index: BatchIndex, tasks_a_head: int) -> None:
    kernel, tasks = _kernel(name, pool.shape.layout), tasks_a_head * pool.shape.n_kv_heads
    graph.launch(kernel, tasks, 16, False, jobs=index.jobs, **pool.arguments, **pool.twin_arguments)


def _pieces(layout: HeadLayout) -> int:
    return (layout.padded_k + layout.stored_v) // 16


def quantize_pages(graph: CommandGraph, pool: PagePool, index: BatchIndex, n_jobs: int) -> None:
    """Quantize the groups that are among `index`'s jobs."""
    _launch(graph, "find_centres", pool, index, n_jobs * _pieces(pool.shape.layout))
    _launch(graph, "quantize_rows", pool, index, n_jobs * CENTRED_PAGE_SIZE)


def dequantize_pages(graph: CommandGraph, pool: PagePool, index: BatchIndex, n_jobs: int) -> None:
    _launch(graph, "dequantize_rows", pool, index, n_jobs * pool.shape.page_size * _pieces(pool.shape.layout))


def prepare_pages(device: Device, pools: Collection[PagePool], index: BatchIndex, appended: PageUpdates) -> None:
    """All that must happen to the pages before a batch."""

    def run(operation: Callable[[CommandGraph, PagePool, BatchIndex, int], None], jobs: Sequence[PagePair]) -> None:
        if jobs:
            index.write_jobs(device, jobs)
            graph = CommandGraph(device.facts)
            for pool in pools:
                operation(graph, pool, index, len(jobs))
            ExecutableGraph(device, graph).run()

    for twin, rows in appended.to_host:
        rows.by_pool = {pool: pool.fp16_pool.read_tokens(device, [twin]) for pool in pools if pool.fp16_pool}
    run(quantize_pages, appended.quantize_before)
    for pool in pools if appended.copies else ():
        pool.copy_pages(device, appended.copies)
        if pool.fp16_pool:
            pool.fp16_pool.copy_pages(device, appended.fp16_copies)
    run(dequantize_pages, appended.dequantize)
    for twin, rows in appended.from_host:
        for pool in pools:
            assert pool.fp16_pool
            pool.fp16_pool.write_tokens(device, [twin], rows.by_pool[pool])
