"""`DeviceRunner` allocates one device's part of a context, and runs its command graphs there.

A graph is built the first time that a batch of its padded sizes comes, and is then replayed with new inputs.

When part of a model is offloaded, the "host" is the CPU that runs it, and the "card" is the device that runs the rest.
A "variant" is one of several kernels that can do an operation. If one fails on the device, that is recorded in the
device's "facts", from which graphs are planned, and the graphs are built again without it.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphs.matmul.int8.outcome import int8_outcomes
from graphs.vocabulary import VocabularySubset
from sycl_backend import CommandGraph, Device, ExecutableGraph
from syclama.runtime.attention import Plans
from syclama.runtime.batch import BatchShape, Input
from syclama.runtime.batch_buffers import pack_inputs
from syclama.runtime.fit import require_room
from syclama.runtime.forward import GraphSizes
from syclama.runtime.hidden_pool import PooledState
from syclama.runtime.host_jobs import HostJob
from syclama.runtime.int8_report import BatchMatmuls
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.pending import PendingToken
from syclama.runtime.probes import passes_probes
from syclama.runtime.span_inputs import spans_of
from syclama.runtime.streaming.host_mixers import MixerJob

_MAX_CACHED_GRAPHS = 256
_GRAPHS_PER_HOST_JOB = 8  # On the CPU, each job that a card gives it has graphs of its own.


class _PlannedBatch(NamedTuple):
    """All that a graph of layers is built from."""

    sizes: GraphSizes
    plans: Plans

    @property
    def key(self) -> Hashable:
        plans = self.plans.values()
        return self.sizes, *((plan.path, plan.tiling, plan.spec.n_queries, plan.spec.n_sequences) for plan in plans)


class DeviceRunner:
    """Writes a batch's inputs to one device, runs the layers that it has, and reads the results."""

    def __init__(self, device: Device, memory_plan: MemoryPlan) -> None:
        self.device = device
        self.memory_plan = memory_plan
        self._builder = memory_plan.graph_builder
        self._buffers = memory_plan.graph_builder.buffers
        self.vocabulary_subset: VocabularySubset | None = None  # If it is set, only these tokens get logits.
        require_room(device, memory_plan)
        purpose = f"a context of {memory_plan.settings.n_ctx} tokens"
        device.allocate(memory_plan.cache_buffers + memory_plan.workspace_buffers, purpose)
        for state in memory_plan.states:
            state.attach(device)
        # The kernels are compiled ahead of the first batch, and these references keep them loaded.
        self._programs = device.programs.prepare(memory_plan.kernels) if memory_plan.kernels else []
        # The least recently used graph comes first.
        self._executables: OrderedDict[Hashable, ExecutableGraph] = OrderedDict()
        self.largest_batch = BatchMatmuls(0, Counter())  # If any batch has run matmuls in int8, this one has.
        self._max_executables = _MAX_CACHED_GRAPHS + _GRAPHS_PER_HOST_JOB * len(memory_plan.jobs)
        self._latest_batch = _PlannedBatch(GraphSizes(0, 0), {})

    def run_layers(self, batch: Sequence[Input], shape: BatchShape, plans: Plans) -> None:
        """Run this device's layers. The cache must have been prepared for `shape`."""
        memory_plan = self.memory_plan
        shard = memory_plan.shard
        if shard.is_host and not shard.offload.n_layers:
            return  # The CPU has only single tensors, and the card's graph calls `run_job` for those.
        self.device.queue_write(self._buffers.inputs, pack_inputs(batch, shape))
        self._take_pending_tokens(batch, shape)
        has_embeddings = any(each.spans for each in batch)
        if has_embeddings:
            self._buffers.span_inputs.start_batch(self.device, batch, shape.rows.sizes.n_rows)
        if has_embeddings and shard.runs_layer(0):
            self._write_embeddings(batch)
        if memory_plan.network.target:
            self._write_target_hidden(batch, shape)
        sizes = GraphSizes(
            n_rows=shape.rows.sizes.n_rows,
            n_outputs=shape.outputs.sizes.n_rows,
            n_sequences=shape.rows.sizes.n_sequences,
            has_embeddings=has_embeddings,
            quantizes_pages=any(state.quantizes_pages for state in memory_plan.states),
            is_streamed=shape.is_streamed,
        )
        plans = memory_plan.attention.padded(plans, shape)
        self._latest_batch = _PlannedBatch(sizes, plans)
        self.run_graph(self._latest_batch.key, partial(self._build_layers, sizes, plans))

    def _build_layers(self, sizes: GraphSizes, plans: Plans) -> CommandGraph:
        graph = self._builder.layers(self.memory_plan.facts, sizes, plans)
        if sizes.n_rows >= self.largest_batch.n_tokens and self._builder.layers_of(sizes):
            self.largest_batch = BatchMatmuls(sizes.n_rows, int8_outcomes(graph))
        return graph

    def _take_pending_tokens(self, batch: Sequence[Input], shape: BatchShape) -> None:
        """Fill in the tokens that are only on the device. They end their inputs, and all come from one model."""
        sources = {each.tokens[-1].source for each in batch if isinstance(each.tokens[-1], PendingToken)}
        if sources:
            (source,) = sources
            n_rows = shape.rows.sizes.n_rows
            self.run_graph((source, n_rows), lambda: self._builder.take_tokens(self.memory_plan.facts, source, n_rows))

    def _write_embeddings(self, batch: Sequence[Input]) -> None:
        """Write each span to its rows of the hidden buffer."""
        hidden = self._buffers.embeddings
        padding = [(0, 0), (0, hidden.stride - hidden.width)]
        for span in spans_of(batch):
            embeddings = span.embeddings[:, : hidden.width]  # Any further values are deepstack's.
            self.device.write(hidden.part(span.start, 1).place, np.pad(embeddings.astype(np.float32), padding))

    def _write_target_hidden(self, batch: Sequence[Input], shape: BatchShape) -> None:
        """Write the hidden states that a draft head takes from its model."""
        buffer = self._buffers.target_hidden
        n_rows = shape.rows.sizes.n_rows
        states = [state for each in batch for state in each.target_hidden]
        pool_rows = {row: state.row for row, state in enumerate(states) if isinstance(state, PooledState)}
        # Padding repeats a state of the pool, or else is zeros.
        indices = np.full(n_rows, next(iter(pool_rows.values()), -1), np.int32)
        indices[: len(states)] = [pool_rows.get(row, -1) for row in range(len(states))]
        if len(pool_rows) < len(states):
            rows = np.zeros((n_rows, buffer.stride), np.float32)
            for row, state in enumerate(states):
                if isinstance(state, np.ndarray):
                    rows[row, : buffer.width] = state
            self.device.queue_write(buffer.place, rows)
        if pool_rows:
            assert self._buffers.hidden_pool
            self.device.queue_write(self._buffers.hidden_pool.indices, indices)
            self.run_graph(("from pool", n_rows), lambda: self._builder.from_pool(self.memory_plan.facts, n_rows))

    def keep_hidden_states(self, states: Sequence[PooledState]) -> None:
        """Queue the latest batch's first output rows' hidden states to go to `states`."""
        pool = states[0].pool
        count = len(states)
        indices = np.full(pool.rows.count, -1, np.int32)
        indices[[state.row for state in states]] = range(count)
        self.device.queue_write(pool.indices, indices)
        self.run_graph((pool, count), lambda: self._builder.to_pool(self.memory_plan.facts, count, pool))

    def allocate_job_buffers(self, cards: Sequence[Device]) -> None:
        """Allocate the memory through which the inputs and the results of this host's jobs pass."""
        buffers = self.memory_plan.job_buffers
        # Intel's driver aborts if one card copies from memory that was pinned for another. Memory that is not pinned
        # serves any card, with slower copies.
        unpinned = self.device.allocate_pinned(buffers, cards[0]) if len(cards) == 1 else buffers
        self.device.allocate(unpinned, "the CPU's part of a batch")
        for buffer in buffers:  # A driver that executes nothing then sends zeros.
            self.device.write(buffer, np.zeros(buffer.nbytes, np.uint8))

    def start_job(self, job: HostJob, n_rows: int) -> None:
        """Queue a job on the rows that a card has sent."""
        batch = self._latest_batch if isinstance(job, MixerJob) else _PlannedBatch(GraphSizes(n_rows, 0), {})
        self.run_graph((job, batch.key), lambda: self._builder.host_job(self.memory_plan.facts, job, *batch))

    def run_job(self, job: HostJob, n_rows: int) -> None:
        self.start_job(job, n_rows)
        self.device.wait()

    def read_results(self, logits: np.ndarray | None, hidden: np.ndarray | None) -> None:
        """Run the output layer, fill `logits` and `hidden` with the latest batch's first output rows, and wait."""
        if logits is not None and len(logits):
            self._read_logits(logits)
        if hidden is not None and len(hidden):
            self._read_hidden_states(hidden)
        self.device.wait()

    def _read_logits(self, logits: np.ndarray) -> None:
        buffer = self._buffers.logits
        chunk_rows = self._buffers.n_logit_rows
        for first in range(0, len(logits), chunk_rows):
            count = min(chunk_rows, len(logits) - first)
            self.run_output_layer(first, count)
            for row in range(count):
                self.device.read_into(logits[first + row], buffer.part(row, 1).place)

    def run_output_layer(self, first: int, count: int, buffer_row: int = 0) -> None:
        """Compute the logits of `count` output rows from `first` on, into the logits buffer from `buffer_row` on."""
        subset = self.vocabulary_subset
        key = ("logits", first, count, buffer_row, subset)
        self.run_graph(key, lambda: self._builder.logits(self.memory_plan.facts, first, count, buffer_row, subset))

    def _read_hidden_states(self, hidden: np.ndarray) -> None:
        count, width = hidden.shape
        network = self.memory_plan.network
        if network.n_streams > 1 and width >= network.residual_width:
            residual = self._buffers.hidden
            hidden[:, : residual.width] = self.device.read(residual.place, (count, residual.width))
            hidden = hidden[:, residual.width :]
            if not hidden.size:
                return
        self.run_graph(("hidden", count), lambda: self._builder.hidden_states(self.memory_plan.facts, count))
        buffer = self._buffers.hidden_out
        hidden[:] = self.device.read(buffer.place, (count, buffer.stride))[:, : buffer.width]

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Take this device's states back to a resumable `length`. A recurrent state may need a graph for that."""
        for state in self.memory_plan.states:
            if state.truncate(seq_id, length):
                self.run_graph(("rollback", state), partial(state.rollback_graph, self.memory_plan.facts))

    def apply_failures(self) -> bool:
        """Stop planning with the kernel variants that have failed on the device. Return whether any is new."""
        facts = self.memory_plan.facts
        rejected = facts.tuning.rejected
        if rejected.issuperset(self.device.failures):
            return False
        self.memory_plan.attention.facts = facts.with_tuning(rejected=rejected.union(self.device.failures))
        self._executables.clear()
        return True

    def run_graph(self, key: Hashable, build: Callable[[], CommandGraph]) -> None:
        """Run the graph that is cached under `key`, after building it if there is none.

        `build` is called again after a kernel variant has failed, and must then use the plan's new facts.
        """
        if key not in self._executables:
            graph = build()
            while not passes_probes(self.device, graph):
                self.apply_failures()
                graph = build()
            self._executables[key] = ExecutableGraph(self.device, graph, self.memory_plan.arena)
            if len(self._executables) > self._max_executables:
                self._executables.popitem(last=False)
        self._executables.move_to_end(key)
        self._executables[key].run()
