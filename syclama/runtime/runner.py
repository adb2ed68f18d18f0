"""A layout's memory on its device, and the recordings that run there."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np

from sycl_backend import CommandGraph, Device, Error, ExecutableGraph
from sycl_backend.errors import DeviceFault
from syclama.runtime.attention import Plans
from syclama.runtime.batch import BatchShape, Input
from syclama.runtime.fit import require_room
from syclama.runtime.forward import PassSizes
from syclama.runtime.memory_plan import MemoryPlan

_KEPT_EXECUTABLES = 128


def _inputs(batch: Sequence[Input], shape: BatchShape) -> np.ndarray:
    """As `Passes.inputs` holds them."""
    tokens, positions, given, wanted = list[int](), list[int](), list[int](), list[int]()
    silent = list[int]()
    for each in batch:
        rows = range(len(tokens), len(tokens) + len(each.tokens))
        tokens.extend(each.tokens if each.embeddings is None else [0] * len(rows))
        given.extend([-1] * len(rows) if each.embeddings is None else rows)
        positions.extend(each.positions)
        wanted.extend(rows[len(rows) - each.n_logits :])
        silent.extend(rows[len(rows) - each.n_logits - each.n_hidden_only :][: each.n_hidden_only])
    wanted += silent
    spare, spare_wanted = [0] * sum(shape.rows.fillers), [0] * sum(shape.wanted.fillers)
    lists = tokens + spare + positions + spare + given + spare + wanted + spare_wanted
    return np.array([len(tokens), len(wanted), *lists], np.int32)


class DeviceRunner:
    def __init__(self, device: Device, memory_plan: MemoryPlan) -> None:
        self.device, self.memory_plan, self._passes = device, memory_plan, memory_plan.passes
        require_room(device, memory_plan)
        device.allocate(
            memory_plan.cache_buffers + memory_plan.workspace_buffers,
            f"a context of {memory_plan.settings.n_ctx} tokens",
        )
        for state in memory_plan.states:
            state.attach(device)
        self._programs = device.programs.prepare(memory_plan.kernels) if memory_plan.kernels else []
        self._executables: OrderedDict[Hashable, ExecutableGraph] = OrderedDict()
        # Each layer's experts have recordings of their own.
        self._max_executables = (
            _KEPT_EXECUTABLES + 8 * memory_plan.shard.is_host * memory_plan.shard.offload.n_moe_layers
        )

    def apply_failures(self) -> bool:
        """Plan without the variants that have failed in use. Returns whether any is new."""
        facts = self.memory_plan.facts
        if news := not facts.tuning.rejected.issuperset(self.device.failures):
            self.memory_plan.attention.facts = facts.with_tuning(
                rejected=facts.tuning.rejected.union(self.device.failures)
            )
            self._executables.clear()
        return news

    def _survives(self, graph: CommandGraph) -> bool:
        for variants, attempt in graph.probes:
            try:
                attempt(self.device)
            except DeviceFault:
                raise
            except Error as failure:
                for variant in variants:
                    self.device.record_failure(variant, str(failure))
                return False
        return True

    def _replay(self, key: Hashable, record: Callable[[], CommandGraph]) -> None:
        if key not in self._executables:
            while not self._survives(graph := record()):
                self.apply_failures()
            self._executables[key] = ExecutableGraph(self.device, graph, self.memory_plan.arena)
            if len(self._executables) > self._max_executables:
                self._executables.popitem(last=False)
        self._executables.move_to_end(key)
        self._executables[key].run()

    def _write_embeddings(self, batch: Sequence[Input]) -> None:
        hidden, row = self._passes.hidden, 0
        for each in batch:
            if each.embeddings is not None:
                padding = (0, 0), (0, hidden.stride - hidden.width)
                self.device.write(hidden.part(row, 1).place, np.pad(each.embeddings.astype(np.float32), padding))
            row += len(each.tokens)

    def run_layers(self, batch: Sequence[Input], shape: BatchShape, plans: Plans) -> None:
        memory_plan, rows = self.memory_plan, shape.rows.sizes
        if memory_plan.shard.is_host and not memory_plan.shard.offload.n_layers:
            return
        self.device.write(self._passes.inputs, _inputs(batch, shape))
        if has_embeddings := memory_plan.shard.runs_layer(0) and any(each.embeddings is not None for each in batch):
            self._write_embeddings(batch)
        if carried := [each.carried for each in batch if each.carried is not None]:
            padding = (0, sum(shape.rows.fillers)), (0, self._passes.carried.stride - self._passes.carried.width)
            self.device.write(self._passes.carried.place, np.pad(np.concatenate(carried), padding))
        quantizes_pages = any(state.quantizes_pages for state in memory_plan.states)
        sizes = PassSizes(rows.n_rows, shape.wanted.sizes.n_rows, rows.n_sequences, has_embeddings, quantizes_pages)
        plans = memory_plan.attention.with_fillers(plans, shape)
        key = sizes, *((p.path, p.tiling, p.spec.n_queries, p.spec.n_sequences) for p in plans.values())
        self._replay(key, lambda: self._passes.layers(memory_plan.facts, sizes, plans))

    def go_back(self, seq_id: Hashable, length: int) -> None:
        for state in self.memory_plan.states:
            if state.go_back(seq_id, length):
                self._replay(("again", state), partial(state.record_again, self.memory_plan.facts))

    def run_experts(self, layer: int, n_rows: int) -> None:
        self._replay(("experts", layer, n_rows), lambda: self._passes.experts(self.memory_plan.facts, layer, n_rows))

    def read_results(self, logits: np.ndarray | None, hidden: np.ndarray | None) -> None:
        passes, facts = self._passes, self.memory_plan.facts
        logits = np.empty((0, 0), np.float32) if logits is None else logits
        for first in range(0, len(logits), passes.logit_rows or 1):
            count = min(passes.logit_rows, len(logits) - first)
            self._replay(("logits", first, count), partial(passes.output, facts, first, count))
            for row in range(count):
                self.device.read_into(logits[first + row], passes.logits.part(row, 1).place)
        if hidden is not None and len(hidden):
            self._replay(("hidden", len(hidden)), partial(passes.hidden_states, facts, len(hidden)))
            rows = passes.results
            hidden[:] = self.device.read(rows.place, (len(hidden), rows.stride))[:, : rows.width]
        self.device.wait()
