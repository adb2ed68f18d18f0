"""What the gpu family records for one token: a matmul prepares its own input, unless it would overwrite it."""

import pytest

from dequant import FORMATS
from graphs.matmul import Matrix, matmul
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import RowFunction, gated, rms_norm
from sycl_backend import Buffer, CommandGraph
from sycl_backend.generations import CARDS

FACTS = CARDS["b70"]


def matrix(columns, rows):
    return Matrix(FACTS, columns, [(FORMATS["q4_k"], rows)])


def names(graph):
    return [kernel.name for kernel in graph.kernels]


@pytest.mark.parametrize("routes", [None, Routes(FACTS, 1, 8, 2)], ids=["dense", "experts"])
def test_a_feed_forward_block_is_two_launches(routes):
    graph, x, copies = CommandGraph(FACTS), Rows.scratch(1, 256), routes.n_experts if routes else 1
    (inner,) = matmul(graph, rms_norm(x, Buffer(1024), 1e-5), matrix(256, 1024 * copies), routes=routes)
    hidden = gated(RowFunction.SWIGLU, inner.columns(0, 512), inner.columns(512, 512))
    matmul(graph, hidden, matrix(512, 256 * copies), None if routes else x, not routes, routes)
    assert names(graph) == ["matmul_decode"] * 2


def test_an_input_that_the_result_replaces_is_copied_first():
    graph, x = CommandGraph(FACTS), Rows.scratch(1, 256)
    matmul(graph, x, matrix(256, 256), x, accumulate=True)
    assert names(graph) == ["rowwise_gpu", "matmul_decode"]


def test_one_token_needs_no_slot_that_a_larger_batch_lacks():
    def demand(n_tokens):
        graph = CommandGraph(FACTS)
        matmul(graph, Rows.scratch(n_tokens, 256), matrix(256, 256))
        return graph.scratch_sizes()

    one, many = demand(1), demand(5)
    assert all(nbytes <= many.get(slot, 0) for slot, nbytes in one.items())
