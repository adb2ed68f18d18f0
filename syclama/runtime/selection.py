"""Builds the graph in which a DFlash2 drafter's selector picks a block's guesses from their candidates."""

from graphs import selector
from graphs.matmul import embed
from graphs.rows import Rows
from sycl_backend import CommandGraph, DeviceFacts
from syclama.layers.block_drafter import BlockDrafter
from syclama.runtime.batch_buffers import InputList
from syclama.runtime.forward import GraphSizes
from syclama.runtime.graph_builder import GraphBuilder


def selection_graph(
    builder: GraphBuilder, facts: DeviceFacts, first: int, count: int, n_guesses: int
) -> tuple[CommandGraph, Rows]:
    """Return the graph for `count` output rows from `first` on, of which each block has `n_guesses`, and its gates.

    Those rows' candidates and picks must be at the start of their buffers.
    """
    network = builder.network
    assert isinstance(network, BlockDrafter) and network.selector
    buffers = builder.buffers
    top_k, gate_proj, predecessor_table, successor_table = network.selector
    step = builder.new_step(facts, GraphSizes(count, count), {})
    graph = step.graph
    (gates,) = step.matmul(network.output_norm(buffers.hidden.part(first, count)), gate_proj)

    candidates = selector.BlockCandidates(buffers.candidates, count, top_k, n_guesses)
    # The tokens are the batch's first list, so their place does not depend on its size.
    anchors = buffers.input_list(InputList.TOKENS, 0).at(4 * network.block_size * (first // n_guesses))
    tokens_before, tokens = selector.list_candidates(graph, candidates, anchors, network.block_size)
    predecessors = embed(graph, predecessor_table, tokens_before, count * top_k)
    successors = embed(graph, successor_table, tokens, count * top_k)
    selector.select(graph, candidates, gates, predecessors, successors, buffers.picks, buffers.predicted_tokens)
    return graph, gates
