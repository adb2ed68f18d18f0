"""With -sm context, ranks take turns to hold a cache's positions. Every kernel variant must attend to such a shard."""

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

LENGTH = 300
WINDOW = 250
HEAD_SIZE = 32
RANK = 1
N_RANKS = 3
SHAPE = CacheShape(1, HeadLayout(HEAD_SIZE, HEAD_SIZE, F16, F16), WINDOW)


def upload_rows(device, array):
    return Rows(device.upload(array).at(0), len(array), array[0].size, array[0].size)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("path", "n_queries", "two_way"),
    [("tiled", 40, range(0)), ("split", 2, range(0)), ("tiled", 40, range(265, 291)), ("split", 4, range(290, 299))],
)
def test_a_rank_attends_to_its_own_positions_alone(variant, path, n_queries, two_way):
    device = guarded_device(variant)
    rng = np.random.default_rng(0)
    q = 3 * rng.standard_normal((n_queries, 2, HEAD_SIZE), np.float32)
    k, v = rng.standard_normal((2, LENGTH, 1, HEAD_SIZE)).astype(np.float16).astype(np.float32)
    table = PageTable(LENGTH, N_RANKS * SHAPE.page_size, WINDOW)
    pool = PagePool(device.facts, SHAPE, table.n_pages)
    batch = BatchIndex(1, LENGTH, table.n_pages, RANK, N_RANKS)
    device.allocate([*pool.buffers, batch.buffer])
    pool.write_addresses(device)

    batch.write(device, table, {0: LENGTH}, table.append({0: LENGTH}))
    store_graph = CommandGraph(device.facts)
    store(store_graph, pool, kv=(upload_rows(device, k), upload_rows(device, v)), slots=batch.slots(1))
    ExecutableGraph(device, store_graph).run()

    batch.write(device, table, {0: n_queries}, two_way={0: two_way})
    graph = CommandGraph(device.facts)
    queries = store(graph, pool, q=upload_rows(device, q))
    out = upload_rows(device, np.zeros_like(q))
    lse = device.buffer(8 * n_queries)
    chosen = plan(AttentionSpec(SHAPE, 2, n_queries, LENGTH // N_RANKS, n_queries), device.facts, Policy(path))
    attend(graph, chosen, AttentionCall(pool, batch, queries, out, lse))
    ExecutableGraph(device, graph).run()

    hide_other_ranks = np.where(np.arange(LENGTH) % N_RANKS == RANK, 0, -np.inf)
    bias = np.broadcast_to(hide_other_ranks, (1, n_queries, LENGTH))
    expected = reference.attention(q, k, v, window=WINDOW, bias=bias, two_way=two_way)[0]
    assert chosen.path == path
    assert worst_nmse(device.read(out.place, q.shape), expected) <= 1e-5
    device.check_guards()
