"""Cases for the operations that DFlash2 adds: BLOCK_CONV and SELECTOR."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.ops.case import NMSE, Case, require_close, require_equal, run
from bench.ops.transfer import read_rows, upload_rows
from graphs import sampling
from graphs.block_convolution import convolve_block
from graphs.gather import gather
from graphs.norm import norm_gate_add
from graphs.rows import Rows
from graphs.selector import BlockCandidates, list_candidates, select
from sycl_backend import CommandGraph, Device

_N_VOCAB = 200
_ANCHOR_STRIDE = 3


@dataclass(frozen=True)
class BlockConvolution(Case):
    """Convolves `n_blocks` blocks of `block_size` rows."""

    OP = "BLOCK_CONV"

    n_blocks: int
    block_size: int
    width: int
    n_taps: int
    group_size: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        x = rng.standard_normal((self.n_blocks, self.block_size, self.width), np.float32)
        base = rng.standard_normal((self.n_taps, self.width), np.float32)
        dynamic = rng.standard_normal((*x.shape[:2], self.n_taps, self.width // self.group_size), np.float32)
        weights = base + dynamic.astype(np.float64).repeat(self.group_size, axis=-1)
        want = np.zeros(x.shape)
        for tap in range(min(self.n_taps, self.block_size)):
            want[:, tap:] += weights[:, tap:, tap] * x[:, : self.block_size - tap]

        n_rows = self.n_blocks * self.block_size
        graph = CommandGraph(device.facts)
        rows = upload_rows(device, x.reshape(n_rows, -1))
        dynamic_rows = upload_rows(device, dynamic.reshape(n_rows, -1))
        result = convolve_block(graph, rows, device.upload(base), dynamic_rows, self.n_taps, self.block_size)
        norm_gate_add(graph, result, out=rows)  # The result is in scratch memory, which only the graph can read.
        run(device, graph)
        return require_close("the result", read_rows(device, rows), want.reshape(n_rows, -1), NMSE)


@dataclass(frozen=True)
class Selector(Case):
    """Walks through the candidates of `n_blocks` blocks. The values are small integers, so scores are exact and tie."""

    OP = "SELECTOR"

    n_blocks: int
    n_guesses: int
    k: int
    rank: int

    def check(self, device: Device) -> str:
        rng = self.rng()
        n_rows = self.n_blocks * self.n_guesses
        before, after = rng.integers(-1, 2, (2, _N_VOCAB, self.rank)).astype(np.float32)
        gates = rng.integers(-1, 2, (n_rows, self.rank)).astype(np.float32)
        anchors = rng.integers(_N_VOCAB, size=(self.n_blocks, _ANCHOR_STRIDE), dtype=np.int32)
        results = np.zeros(n_rows, sampling.result_type(self.k))
        results["candidates"]["token"] = [rng.choice(_N_VOCAB, self.k, replace=False) for _ in range(n_rows)]
        results["candidates"]["logit"] = rng.integers(-3, 4, (n_rows, self.k))

        want: list[int] = []
        for row, (tokens, logits) in enumerate((each["token"], each["logit"]) for each in results["candidates"]):
            previous = want[-1] if row % self.n_guesses else anchors[row // self.n_guesses, 0]
            scores = logits + after[tokens].astype(np.float64) @ (before[previous] * gates[row])
            want.append(tokens[scores.argmax()])

        slots = rng.permutation(n_rows)
        picks = device.upload(sampling.pack_picks([sampling.Pick()] * n_rows, slots.tolist()))
        predicted = device.upload(np.full(n_rows, -1, np.int32))
        candidates = BlockCandidates(device.upload(results), n_rows, self.k, self.n_guesses)
        graph = CommandGraph(device.facts)
        lists = list_candidates(graph, candidates, device.upload(anchors), _ANCHOR_STRIDE)
        predecessors, successors = (
            gather(graph, upload_rows(device, table), listed, Rows.scratch(n_rows * self.k, self.rank))
            for table, listed in zip((before, after), lists, strict=True)
        )
        select(graph, candidates, upload_rows(device, gates), predecessors, successors, picks, predicted)
        run(device, graph)
        require_equal("the slots", device.read(predicted, n_rows, np.int32)[slots], np.array(want))
        found = device.read(candidates.results, n_rows, results.dtype)
        return require_equal("the tokens", found["predicted"], np.array(want))


def cases() -> Iterator[Case]:
    yield BlockConvolution(3, 8, 512, n_taps=2, group_size=16)
    yield BlockConvolution(2, 3, 72, n_taps=4, group_size=6)
    yield Selector(2, 15, k=16, rank=256)
    yield Selector(5, 1, k=3, rank=24)
    yield Selector(3, 7, k=8, rank=4)
