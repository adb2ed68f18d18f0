"""Runs a block drafter's pass, and turns its logits into guesses. On a GPU it only queues that."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphs import sampling
from syclama.layers.block_drafter import BlockDrafter
from syclama.runtime.batch import Input
from syclama.runtime.device_sampler import DeviceSampler, Revision
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.selection import selection_graph


class BlockGuesser:
    """A guess is its position's likeliest token, or the candidate that the drafter's selector picks."""

    def __init__(self, executor: ModelExecutor, network: BlockDrafter) -> None:
        self._executor = executor
        self._network = network
        self._runner = executor.runners[-1]
        self._builder = executor.memory_plan.graph_builder
        self._buffers = self._builder.buffers
        self._sampler = DeviceSampler(self._runner) if self._buffers.can_sample else None

    def guess(self, blocks: Sequence[Input]) -> Sequence[int]:
        """Append `blocks` to the cache, and return a token for each row with logits. All have equally many of those."""
        n_guesses = blocks[0].n_logits
        n_rows = n_guesses * len(blocks)
        selector = self._network.selector
        if self._sampler and self._executor.samples_on_device:
            self._executor.submit(blocks, picks=[], n_candidates=0)
            revision = Revision(n_guesses, partial(self._select, n_guesses)) if selector else None
            k = selector.top_k if selector else 1
            return self._sampler.queue([sampling.Pick()] * n_rows, k, is_ahead=False, revision=revision)

        logits = np.empty((n_rows, self._network.n_vocab), np.float32)
        self._executor.forward(blocks, logits)
        logits[:, self._network.suppressed_tokens] = -np.inf
        guesses: list[int] = []
        if not selector:
            guesses = logits.argmax(axis=1).tolist()
            return guesses
        size = self._buffers.n_logit_rows // n_guesses * n_guesses
        for first in range(0, n_rows, size):
            guesses += self._select_from(logits[first : first + size], selector.top_k, n_guesses, first)
        return guesses

    def _select_from(self, logits: np.ndarray, k: int, n_guesses: int, first: int) -> list[int]:
        """Give the selector the candidates of logits that the host has read, as a GPU's top-k would."""
        count = len(logits)
        results = np.zeros(count, sampling.result_type(k))
        tokens = np.argpartition(logits, -k)[:, -k:]
        results["candidates"]["token"] = tokens
        results["candidates"]["logit"] = np.take_along_axis(logits, tokens, axis=1)
        device = self._executor.device
        device.write(self._buffers.candidates, results)
        device.write(self._buffers.picks, sampling.pack_picks([sampling.Pick()] * count, range(count)))
        self._select(n_guesses, first, count)
        guesses: list[int] = device.read(self._buffers.predicted_tokens, count, np.int32).tolist()
        return guesses

    def _select(self, n_guesses: int, first: int, count: int) -> None:
        sizes = (first, count, n_guesses)
        plan = self._executor.memory_plan
        self._runner.run_graph(("selection", sizes), lambda: selection_graph(self._builder, plan.facts, *sizes)[0])
