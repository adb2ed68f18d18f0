"""Checks what a block drafter runs beside its layers: the projection that fills its cache, and its selector."""

from collections.abc import Hashable

import numpy as np

from graphs import sampling
from sycl_backend import ExecutableGraph
from syclama.layers.block_drafter import BlockDrafter
from syclama.runtime.batch import Input
from syclama.runtime.batch_buffers import InputList
from syclama.runtime.first_run.comparison import Mismatch
from syclama.runtime.first_run.operations import callback, launched_by, operations_in
from syclama.runtime.first_run.pair import Pair
from syclama.runtime.first_run.reference import read_rows
from syclama.runtime.forward import GraphSizes
from syclama.runtime.selection import selection_graph

SELECTOR = "a drafter's selector"
# A pick may score this share of the scores' spread below the best, since the card adds up in f32.
_MAX_SHORTFALL = 1e-3
_N_GUESSES = 3


def check_block_drafter(pair: Pair, network: BlockDrafter) -> None:
    """Raise `Mismatch` if an operation is wrong. It leaves the pair's cache empty."""
    _check_filling(pair)
    if network.selector:
        n_logit_rows = pair.builder.buffers.n_logit_rows
        n_guesses = min(_N_GUESSES, network.block_size - 1)
        n_blocks = min(n_logit_rows // n_guesses, pair.plan.settings.n_ubatch // network.block_size)
        for count in sorted({1, n_blocks}):
            _check_selector(pair, network, count, n_guesses)


def _check_filling(pair: Pair) -> None:
    """Fill the cache at each size that launches other kernels. The one that stores is attention's, which has passed."""
    checked: set[Hashable] = set()
    for n_rows in range(1, pair.plan.settings.n_ubatch + 1):
        graph = pair.builder.layers(pair.plan.facts, GraphSizes(n_rows, 0), {})
        launched = tuple(operation.launched for operation in operations_in(graph))
        if launched not in checked:
            checked.add(launched)
            pair.cache.free(0)
            pair.executor.forward([Input([0] * n_rows, range(n_rows), 0)])
    pair.cache.free(0)


def _check_selector(pair: Pair, network: BlockDrafter, n_blocks: int, n_guesses: int) -> None:
    """Have the card pick among random candidates, and score its picks again from the CPU's rows of the tables."""
    assert network.selector
    k, _, predecessor_table, successor_table = network.selector
    card = pair.executor.device
    buffers = pair.builder.buffers
    n_rows = n_blocks * n_guesses
    tokens = np.array([pair.random.choice(network.n_vocab, k, replace=False) for _ in range(n_rows)])
    blocks = pair.random.integers(network.n_vocab, size=(n_blocks, network.block_size), dtype=np.int32)
    results = np.zeros(n_rows, sampling.result_type(k))
    results["candidates"]["token"] = tokens
    results["candidates"]["logit"] = pair.random.standard_normal((n_rows, k))
    slots = np.arange(n_rows)[::-1]
    card.write(buffers.hidden.place, pair.random.standard_normal((n_rows, buffers.hidden.stride), np.float32))
    card.write(buffers.input_list(InputList.TOKENS, 0), blocks)
    card.write(buffers.candidates, results)
    card.write(buffers.picks, sampling.pack_picks([sampling.Pick()] * n_rows, slots.tolist()))

    # The matmul that makes the gates is compared as any other is.
    graph, gate_rows = selection_graph(pair.builder, pair.plan.facts, 0, n_rows, n_guesses)
    launched = tuple(each for each in launched_by(graph.steps) if not isinstance(each, str))
    gates: list[np.ndarray] = []
    graph.steps.append(callback(lambda bound: gates.append(read_rows(card, bound[0])), [gate_rows]))
    ExecutableGraph(card, graph, pair.plan.arena).run()
    picked = card.read(buffers.candidates, n_rows, results.dtype)["predicted"]
    is_picked = tokens == picked[:, None]
    in_slots = card.read(buffers.predicted_tokens, n_rows, np.int32)[slots]
    if not is_picked.any(axis=1).all() or not np.array_equal(in_slots, picked):
        raise Mismatch(SELECTOR, SELECTOR, launched, np.inf)

    before = np.hstack([blocks[:, :1], picked.reshape(n_blocks, n_guesses)[:, :-1]])
    predecessors = pair.reference.table_rows(predecessor_table, before.ravel().tolist()).astype(np.float64)
    successors = pair.reference.table_rows(successor_table, tokens.ravel().tolist()).reshape(n_rows, k, -1)
    scores = results["candidates"]["logit"] + np.einsum("rkd,rd->rk", successors, predecessors * gates[0])
    shortfall = (scores.max(axis=1) - scores[is_picked]).max()
    excess = float(np.nan_to_num(shortfall / (_MAX_SHORTFALL * (np.ptp(scores) or 1)), nan=np.inf))
    if excess > 1:
        raise Mismatch(SELECTOR, SELECTOR, launched, excess)
    pair.comparison.note_pass(launched, excess)
