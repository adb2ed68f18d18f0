"""A context's sequences, and the forward passes that extend them."""

import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from graphs.attention import Plan
from sycl_backend import Device, default_backend
from syclama.runtime.batch import BatchShape, Input, RowCounts
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.runner import DeviceRunner


class Shadow(Protocol):
    """What keeps something for each of an engine's sequences, and so must hear of their changes."""

    def truncate(self, length: int, seq_id: Hashable) -> None: ...
    def fork(self, source: Hashable, target: Hashable) -> None: ...
    def free(self, seq_id: Hashable) -> None: ...


class ModelExecutor:
    def __init__(self, device: Device, memory_plan: MemoryPlan) -> None:
        self.device, self.memory_plan = device, memory_plan
        self.runners = [
            DeviceRunner(device if own is memory_plan else default_backend().host(own.facts), own)
            for own in memory_plan.per_device
        ]
        if memory_plan.host:  # a cycle would keep the memory after the engine is gone
            memory_plan.transfers.host = weakref.proxy(self.runners[0])
        self.states = [state for own in memory_plan.per_device for state in own.states]
        self.can_rewind = memory_plan.can_rewind
        self.plans: dict[Hashable, Plan] = {}  # the latest of each path and kind of layer
        self.peak_workspace_bytes = 0  # of any plan that has run
        self.latest_paths: list[str] = []  # of the latest pass
        self.shadows: list[Shadow] = []

    def length(self, seq_id: Hashable = 0) -> int:
        return self.keepable(1 << 62, seq_id)

    def keepable(self, length: int, seq_id: Hashable = 0) -> int:
        """How much of the first `length` positions every state can go back to."""
        while (kept := min(state.keepable(seq_id, length) for state in self.states)) < length and self.states[1:]:
            length = kept
        return kept

    def truncate(self, length: int, seq_id: Hashable = 0) -> None:
        """Keep `keepable(length)` positions. The caller evaluates the others again."""
        length = self.keepable(length, seq_id)
        for runner in self.runners:
            runner.go_back(seq_id, length)
        for shadow in self.shadows:
            shadow.truncate(length, seq_id)

    def fork(self, source: Hashable, target: Hashable) -> None:
        for state in self.states:
            state.fork(source, target)
        for shadow in self.shadows:
            shadow.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        for state in self.states:
            state.free(seq_id)
        for shadow in self.shadows:
            shadow.free(seq_id)

    def has_room(self, counts: Mapping[Hashable, int]) -> bool:
        return all(state.has_room(counts) for state in self.states)

    def could_hold(self, counts: Mapping[Hashable, int]) -> bool:
        return all(state.could_hold(counts) for state in self.states)

    def pages(self, sequences: Collection[Hashable] = ()) -> Counter[str]:
        return sum((state.pages(sequences) for state in self.states), Counter[str]())

    def forward(
        self, batch: Sequence[Input], logits: np.ndarray | None = None, hidden: np.ndarray | None = None
    ) -> None:
        """Append `batch`. Each wanted position fills a row of `logits`, and of `hidden` with what the output layer
        reads. A failure appends nothing."""
        starts = {each.seq_id: self.length(each.seq_id) for each in batch}
        try:
            self._run_layers(batch, self._shape(batch, starts))
            self.runners[-1].read_results(logits, hidden)
        except BaseException:
            for seq_id, start in starts.items():
                self.truncate(start, seq_id)
            raise

    def _shape(self, batch: Sequence[Input], starts: Mapping[Hashable, int]) -> BatchShape:
        counts = {each.seq_id: len(each.tokens) for each in batch}
        # A helping CPU would compute the fillers' experts in full.
        count = (
            RowCounts.exact
            if self.memory_plan.host
            else partial(RowCounts.padded, most_rows=self.memory_plan.settings.n_ubatch)
        )
        wanted = Counter({each.seq_id: each.n_logits for each in batch if each.n_logits})
        wanted.update({each.seq_id: each.n_hidden_only for each in batch if each.n_hidden_only})
        return BatchShape(count(counts), count(wanted), {seq_id: starts[seq_id] + counts[seq_id] for seq_id in counts})

    def _announce(self, batch: Sequence[Input]) -> None:
        """It has been planned, and is about to run."""

    def _run_layers(self, batch: Sequence[Input], shape: BatchShape) -> None:
        planned = [(runner, runner.memory_plan.attention.plans(shape)) for runner in self.runners]
        self._announce(batch)
        self.latest_paths = []
        for state in self.states:
            state.append(shape)
        for runner, plans in planned:
            runner.run_layers(batch, shape, plans)
            for kind, plan in (runner.memory_plan.attention.plans(shape) if runner.apply_failures() else plans).items():
                self.plans.pop(key := (plan.path, kind, runner.memory_plan.shard.is_host), None)
                self.plans[key] = plan
                self.latest_paths.append(plan.path)
                self.peak_workspace_bytes = max(self.peak_workspace_bytes, plan.workspace_bytes)
