"""Computes a card's operations on the CPU device, with the CPU's own kernels.

A matrix is read from the model's file when an operation needs it, and is dropped afterwards. The KV caches and the
recurrent states stay, and go through the same batches as the card's.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphs.attention import Policy
from graphs.matmul import Matrix, embed
from graphs.moe import Routes
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, Device, ExecutableGraph, Place, Pointer, default_backend
from syclama.runtime.attention import AttentionPlanner
from syclama.runtime.batch import BatchShape, Input, RowCounts, two_way_positions
from syclama.runtime.batch_buffers import pack_inputs
from syclama.runtime.first_run.layers import LocalTransfers
from syclama.runtime.first_run.operations import Operation, callback, map_leaves, results_of
from syclama.runtime.forward import ForwardStep, GraphSizes
from syclama.runtime.graph_builder import GraphBuilder
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.states import LayerState, states_for
from syclama.weights import Projection, Selection
from syclama.weights.upload import allocate_staging, upload_matrices

FLOAT_BYTES = 4
# The output layer may take a GiB, so only this many spans of its rows are compared, the first and the last among them.
_N_VOCABULARY_SPANS = 64
_SPAN_ROWS = 96

# This maps each buffer of an operation's activations to its contents, [tokens, all floats of a token].
Inputs = Mapping[Buffer, np.ndarray]


def floats_per_token(rows: Rows, n_tokens: int) -> int:
    return rows.stride * rows.count // n_tokens


def read_rows(device: Device, rows: Rows) -> np.ndarray:
    """Return the rows as [count, width]."""
    padded = np.empty((rows.count, rows.stride), np.float32)
    n_values = (rows.count - 1) * rows.stride + rows.width  # The last row may have no padding after it.
    device.read_into(padded.reshape(-1)[:n_values], rows.place)
    return padded[:, : rows.width]


class Reference:
    """The CPU's copy of one context on `card`."""

    def __init__(self, card: Device, memory_plan: MemoryPlan, target_states: Sequence[LayerState] = ()) -> None:
        """`target_states` are those of the reference of the model that a draft head drafts for."""
        backend = default_backend()
        self._cpu = backend.host(backend.host_facts())
        self._card = card
        self._network = copy.copy(memory_plan.network)
        self._network.experts = dict(self._network.experts)
        facts = self._cpu.facts
        settings = replace(memory_plan.settings, policy=Policy(onednn_allowed=False), int8_prefill="off")
        self.states = states_for(self._network, facts, settings, target_states)
        self._planner = AttentionPlanner(self._network, facts, settings)
        self._builder = GraphBuilder(self._network, self.states, LocalTransfers(memory_plan.shard.size), settings)
        self._builder.n_ctx = memory_plan.graph_builder.n_ctx

        buffers = [self._builder.buffers.inputs, self._builder.buffers.hidden.place.buffer]
        buffers += [buffer for state in self.states for buffer in state.buffers + state.index_buffers]
        self._cpu.allocate(buffers, "the first-run check")
        for state in self.states:
            state.attach(self._cpu)
        self._build_kernels(settings.n_ubatch)

    def _build_kernels(self, n_ubatch: int) -> None:
        """Build one program for all operations. Otherwise each would compile one of its own."""
        facts = self._cpu.facts
        kernels = []
        for n_rows in (1, n_ubatch):
            plans = self._planner.plans(BatchShape.of((n_rows, n_ubatch, n_rows)))
            kernels += self._builder.layers(facts, GraphSizes(n_rows, n_rows), plans).kernels
        if n_logit_rows := self._builder.buffers.n_logit_rows:
            kernels += self._builder.logits(facts, 0, n_logit_rows).kernels
        kernels += self._builder.hidden_states(facts, n_ubatch).kernels
        self._programs = self._cpu.programs.prepare(kernels)

    def start_batch(self, batch: Sequence[Input], starts: Sequence[int]) -> None:
        """Append a batch to the states, without padding. Its sequences have the lengths `starts` so far."""
        rows = RowCounts.exact({each.seq_id: len(each.tokens) for each in batch})
        outputs = RowCounts.exact({each.seq_id: each.n_logits for each in batch})
        lengths = {each.seq_id: start + len(each.tokens) for each, start in zip(batch, starts, strict=True)}
        two_way = two_way_positions(batch, dict(zip(lengths, starts, strict=True)))
        shape = BatchShape(rows, outputs, lengths, two_way=two_way)
        self._plans = self._planner.plans(shape)
        for state in self.states:
            state.append(shape)
        self._cpu.write(self._builder.buffers.inputs, pack_inputs(batch, shape))
        self._batch = batch
        quantizes_pages = any(state.quantizes_pages for state in self.states)
        self._sizes = GraphSizes(rows.sizes.n_rows, outputs.sizes.n_rows, len(batch), quantizes_pages=quantizes_pages)

    def truncate(self, length: int, seq_id: Hashable) -> None:
        for state in self.states:
            if state.truncate(seq_id, length):
                ExecutableGraph(self._cpu, state.rollback_graph(self._cpu.facts)).run()

    def fork(self, source: Hashable, target: Hashable) -> None:
        for state in self.states:
            state.fork(source, target)

    def free(self, seq_id: Hashable) -> None:
        for state in self.states:
            state.free(seq_id)

    def look_up(self, table: Matrix, factor: float = 1.0, by_position: bool = False) -> np.ndarray:
        """Return the batch's rows of an embedding table, of which only those are read."""
        indices = [index for each in self._batch for index in (each.positions if by_position else each.tokens)]
        return self.table_rows(table, indices, factor)

    def table_rows(self, table: Matrix, indices: Sequence[int], factor: float = 1.0) -> np.ndarray:
        matrix = self._load(table, [range(index, index + 1) for index in indices])
        graph = CommandGraph(self._cpu.facts)
        rows = embed(graph, matrix, self._cpu.upload(np.arange(len(indices), dtype=np.int32)), len(indices), factor)
        (values,) = self._cpu_results(graph, [rows])
        return values

    def read_vector(self, place: Place, size: int) -> np.ndarray:
        """Read one of the card's small weights, such as a norm's. One that it streams is in host memory."""
        buffer, offset = place.at(0)
        for vector in self._network.streamed.vectors if self._network.streamed else ():
            if vector.on_card is buffer:
                return self._cpu.read(vector.on_host.at(offset), size)
        return self._card.read(place, size)

    def compared_columns(self, operation: Operation) -> np.ndarray | slice:
        """Return those columns of the operation's results that `compute` gives."""
        spans = self._vocabulary_spans(operation.arguments.get("projection"))
        return np.concatenate(spans) if spans else slice(None)

    def _vocabulary_spans(self, projection: Projection | None) -> list[range]:
        """Return the rows that are loaded of a large output layer. For any other projection, return none."""
        n_vocab = self._network.n_vocab
        if not projection or projection.widths != [[n_vocab]] or n_vocab <= _N_VOCABULARY_SPANS * _SPAN_ROWS:
            return []
        starts = np.linspace(0, n_vocab - _SPAN_ROWS, _N_VOCABULARY_SPANS, dtype=int)
        return [range(start, start + _SPAN_ROWS) for start in starts]

    def compute(self, operation: Operation, inputs: Inputs, n_tokens: int) -> list[np.ndarray]:
        """Run the operation on `n_tokens` tokens of `inputs`. Return each result as [rows, width]."""
        # The card may have planned for a longer context, and then chooses blocks even in a short one.
        plans = self._planner.with_selection(self._plans, selects=operation.arguments.get("blocks") is not None)
        step = self._builder.new_step(self._cpu.facts, self._sizes, plans)
        buffers = {buffer: self._cpu.upload(values) for buffer, values in inputs.items()}

        def rows_on_cpu(rows: Rows) -> Rows:
            token_bytes = FLOAT_BYTES * floats_per_token(rows, operation.n_tokens)
            if rows.place.buffer not in buffers:
                buffers[rows.place.buffer] = self._cpu.buffer(n_tokens * token_bytes)
            place = buffers[rows.place.buffer].at(rows.place.offset % token_bytes)
            return replace(rows, place=place, count=rows.count // operation.n_tokens * n_tokens)

        arguments = dict(operation.arguments)
        experts = arguments.pop("experts", None)
        on_cpu = self._converter(step, rows_on_cpu, n_tokens)
        arguments = map_leaves(arguments, on_cpu)
        if experts and not operation.has_host_experts:
            self._network.experts[arguments["layer"]] = map_leaves(experts, on_cpu)
        returned = getattr(step, operation.name)(**arguments)
        if experts:
            self._network.experts[arguments["layer"]] = experts
        return self._cpu_results(step.graph, results_of(returned, arguments))

    def _converter(self, step: ForwardStep, rows_on_cpu: Callable[[Rows], Rows], n_tokens: int) -> Callable[[Any], Any]:
        """Return the function that gives the CPU's form of any part of an operation's arguments."""
        loaded: dict[Matrix, Projection] = {}

        def on_cpu(leaf: Any) -> Any:
            if isinstance(leaf, Rows):
                return rows_on_cpu(leaf)
            if isinstance(leaf, Pointer | Buffer):  # It is a small weight, such as a norm's.
                buffer, offset = leaf.at(0)
                return self._cpu.upload(self.read_vector(buffer, buffer.nbytes // FLOAT_BYTES)).at(offset)
            if isinstance(leaf, Projection):
                if leaf.matrix not in loaded:
                    loaded[leaf.matrix] = self._load_projection(leaf)
                return loaded[leaf.matrix]
            if isinstance(leaf, Routes):  # A router's own routes never leave the MoE operation.
                return step.route_to_all(n_tokens, leaf.n_experts)
            return leaf

        return on_cpu

    def _load_projection(self, projection: Projection) -> Projection:
        spans = self._vocabulary_spans(projection)
        loaded = replace(projection, matrix=self._load(projection.matrix, spans), is_offloaded=False)
        if spans:
            loaded = replace(loaded, widths=[[sum(map(len, spans))]])
        if projection.adapter:
            lora_a, lora_b = projection.adapter
            loaded = replace(loaded, adapter=(self._load(lora_a), self._load(lora_b, spans)))
        return loaded

    def _load(self, matrix: Matrix, spans: Sequence[range] = ()) -> Matrix:
        """Read one of the card's matrices from its file. With `spans`, read only those rows of its lone tensor."""
        network = self._network
        owner = network.target if network.target and network.target.weights.holds(matrix) else network
        sources = owner.weights.sources_of(matrix)
        if spans:
            sources = [source._replace(rows=Selection(source.rows.total, tuple(spans))) for source in sources]
        tensors = [(source.format, source.n_rows) for source in sources]
        loaded = Matrix(self._cpu.facts, matrix.columns, tensors, affine=matrix.affine is not None)
        self._cpu.allocate(loaded.buffers, "the first-run check")
        upload_matrices(self._cpu, {loaded: sources}, allocate_staging(self._cpu, {loaded: sources}))
        return loaded

    def _cpu_results(self, graph: CommandGraph, results: list[Rows]) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        graph.steps.append(callback(lambda bound: values.extend(read_rows(self._cpu, rows) for rows in bound), results))
        ExecutableGraph(self._cpu, graph).run()
        self._cpu.wait()
        return values
