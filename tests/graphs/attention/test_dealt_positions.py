"""A cache whose positions are dealt out among ranks, as -sm context has it, on each kernel variant."""

import numpy as np
import pytest

from bench.ops import reference
from dequant import F16
from graphs.attention import AttentionCall, AttentionSpec, Policy, attend, plan
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, PageTable, store
from graphs.rows import Rows
from sycl_backend import CommandGraph, ExecutableGraph
from tests.support.devices import VARIANTS, guarded_device
from tests.support.models import worst_nmse

LENGTH, PHASE, PERIOD, WINDOW, SIZE = 300, 1, 3, 250, 32
SHAPE = CacheShape(1, HeadLayout(SIZE, SIZE, F16, F16), WINDOW)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("path", "n_queries"), [("tiled", 40), ("split", 2)])
def test_a_rank_attends_to_its_own_positions_alone(variant, path, n_queries):
    device, rng = guarded_device(variant), np.random.default_rng(0)
    q = 3 * rng.standard_normal((n_queries, 2, SIZE), np.float32)
    k, v = rng.standard_normal((2, LENGTH, 1, SIZE)).astype(np.float16).astype(np.float32)
    table = PageTable(LENGTH, PERIOD * SHAPE.page_size, WINDOW)
    pool, batch = PagePool(device.facts, SHAPE, table.n_pages), BatchIndex(1, LENGTH, table.n_pages, PHASE, PERIOD)
    device.allocate([*pool.buffers, batch.buffer])
    pool.write_addresses(device)

    def rows(array):
        return Rows(device.upload(array).at(0), len(array), array[0].size, array[0].size)

    batch.write(device, table, {0: LENGTH}, table.append({0: LENGTH}))
    store(storing := CommandGraph(device.facts), pool, kv=(rows(k), rows(v)), slots=batch.slots(1))
    ExecutableGraph(device, storing).run()
    batch.write(device, table, {0: n_queries})
    graph, out = CommandGraph(device.facts), rows(np.zeros_like(q))
    chosen = plan(AttentionSpec(SHAPE, 2, n_queries, LENGTH // PERIOD, n_queries), device.facts, Policy(path))
    attend(
        graph,
        chosen,
        AttentionCall(pool, batch, store(graph, pool, q=rows(q)), out, device.buffer(8 * n_queries)),
    )
    ExecutableGraph(device, graph).run()

    others = np.broadcast_to(np.where(np.arange(LENGTH) % PERIOD == PHASE, 0, -np.inf), (1, n_queries, LENGTH))
    expected = reference.attention(q, k, v, window=WINDOW, bias=others)[0]
    assert chosen.path == path and worst_nmse(device.read(out.place, q.shape), expected) <= 1e-5
    device.check_guards()
