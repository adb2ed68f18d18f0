"""A DFlash2 drafter on a simulated B70, with a vocabulary of 248K."""

import numpy as np
import pytest

from bench.budget.compiler import compile_kernel
from bench.budget.costs import KERNELS
from bench.speed import synthetic
from bench.speed.shapes import SHAPES, Shape
from graphs.block_convolution import convolve_block
from graphs.rows import Rows
from graphs.selector import BlockCandidates, list_candidates, select
from sycl_backend import Buffer, CommandGraph
from sycl_backend.generations import CARDS
from tests.support import traffic
from tests.support.cards import CHIPS, dry_call, require_driver
from tests.support.dflash import BLOCK, RANK, save_drafter
from tests.support.models import edited_copy

N_VOCAB = 248320


@pytest.mark.exhaustive
def test_a_drafted_step_waits_once_and_allocates_nothing(family, tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "narrow", Shape("Qwen3", 2, 256, 256, 4, 2, 64, N_VOCAB))
    model = synthetic.build("synthetic:narrow:q8_0", tmp_path)
    small = save_drafter(tmp_path / "drafter", family("qwen35")[0].with_suffix(""), 2, target_layer_ids=[0]).path
    table = ("f16", (N_VOCAB, RANK), np.zeros((N_VOCAB, RANK), np.float16))
    tables = {"selector_predecessor.weight": table, "selector_successor.weight": table}
    drafter = edited_copy(small, tmp_path / "drafter.gguf", tensors=tables)
    (steps, n_new_bytes), _ = dry_call("b70", traffic.block_drafter_steps, model, drafter)
    assert {(step["drafted"], step["tokens"], step["waits"]) for step in steps} == {(BLOCK - 1, BLOCK, 1)}
    assert all(step["bytes"] <= 4000 * step["tokens"] for step in steps)
    assert n_new_bytes == 0


def test_its_kernels_have_costs_and_do_not_spill():
    graph = CommandGraph(CARDS["b70"])
    anything = Buffer(1 << 20)
    x = Rows.scratch(16, 5120)
    convolve_block(graph, x, anything, Rows.scratch(16, 640), n_taps=2, block_size=16)
    candidates = BlockCandidates(anything, 15, 16, 15)
    list_candidates(graph, candidates, anything, 16)
    select(graph, candidates, x, x, x, anything, anything)
    assert len(graph.kernels) == 4
    for kernel in graph.kernels:
        assert kernel.name in KERNELS
        assert not compile_kernel(require_driver().ocloc, CHIPS["b70"][0], graph.facts, kernel).spilled_bytes
