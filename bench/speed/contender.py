"""What is timed: a context of ours, or of a peer's, behind the same few steps."""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.weights.shard import Shard

# A deep cache is one evaluated block of tokens, repeated: evaluating it all would take longer than the test.
FILL_BLOCK = 512


class Test(NamedTuple):
    n_prompt: int
    n_gen: int
    n_depth: int

    @property
    def n_tokens(self) -> int:
        return self.n_prompt + self.n_gen

    @property
    def n_ctx(self) -> int:
        return self.n_tokens + self.n_depth

    def __str__(self) -> str:
        name = "+".join(f"{kind}{count}" for kind, count in (("pp", self.n_prompt), ("tg", self.n_gen)) if count)
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


class Contender(ABC):
    def __init__(self, test: Test, n_vocab: int) -> None:
        self.test, self.samples = test, list[float]()
        self._tokens = np.random.default_rng(0).integers(0, n_vocab, max(test.n_tokens, FILL_BLOCK)).tolist()

    @abstractmethod
    def evaluate(self, tokens: list[int]) -> None:
        """Append `tokens`, and bring the last one's logits to the host."""

    @abstractmethod
    def truncate(self, length: int) -> None: ...

    @abstractmethod
    def repeat_block(self, copies: int) -> None:
        """The cache holds FILL_BLOCK tokens; append that many copies of them."""

    def fill(self) -> None:
        """Bring an empty cache to the test's depth."""
        blocks, rest = divmod(self.test.n_depth, FILL_BLOCK)
        if blocks:
            self.evaluate(self._tokens[:FILL_BLOCK])
            self.repeat_block(blocks - 1)
        if rest:
            self.evaluate(self._tokens[:rest])

    def prepare(self, warm_up: bool) -> None:
        if warm_up and self.test.n_prompt:
            self.evaluate(self._tokens[: min(self.test.n_prompt, FILL_BLOCK)])
            self.truncate(0)
        self.fill()
        if warm_up or self.test.n_depth >= FILL_BLOCK:  # llama.cpp finishes moving the copies at its next step
            self.evaluate(self._tokens[:1])
            self.truncate(self.test.n_depth)

    def time_once(self) -> None:
        n_prompt, began = self.test.n_prompt, time.perf_counter()
        if n_prompt:
            self.evaluate(self._tokens[:n_prompt])
        for token in self._tokens[n_prompt : self.test.n_tokens]:
            self.evaluate([token])
        self.samples.append(time.perf_counter() - began)
        self.truncate(self.test.n_depth)

    @property
    def speeds(self) -> np.ndarray:
        return self.test.n_tokens / np.array(self.samples)


class Ours(Contender):
    def __init__(self, test: Test, executor: ModelExecutor) -> None:
        super().__init__(test, executor.memory_plan.network.n_vocab)
        executor.memory_plan.check_prefill(test.n_depth, test.n_depth + test.n_prompt)
        self.executor = executor

    def evaluate(self, tokens: list[int]) -> None:
        memory_plan, start = self.executor.memory_plan, self.executor.cache.length()
        for first in range(0, len(tokens), memory_plan.settings.n_ubatch):
            part = tokens[first : first + memory_plan.settings.n_ubatch]
            wanted = int(first + len(part) == len(tokens))
            batch = Input(part, range(start + first, start + first + len(part)), wanted)
            self.executor.forward([batch], np.empty((wanted, memory_plan.network.n_vocab), np.float32))

    def truncate(self, length: int) -> None:
        self.executor.cache.truncate(length)
        if self.executor.cache.length() != length:  # a window or a recurrent state could not go back that far
            self.executor.cache.truncate(0)
            self.fill()

    def repeat_block(self, copies: int) -> None:
        if self.executor.memory_plan.shard != Shard():  # only this device's pages are at hand
            return self.evaluate(self._tokens[:FILL_BLOCK] * copies)
        self.executor.cache.repeat_end(FILL_BLOCK, copies)

    def prepare(self, warm_up: bool) -> None:
        super().prepare(warm_up)
        self.executor.plans.clear()
        self.executor.peak_workspace_bytes = 0
