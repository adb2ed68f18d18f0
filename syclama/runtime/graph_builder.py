"""Builds the command graphs of a forward pass on one device: its layers, its output, and its exchanges with others.

Building needs no device, and allocates nothing. forward.py has the operations of which the graphs are made.

A batch's "output rows" are those that need logits or a hidden state. When part of a model is offloaded, the "host" is
the CPU that runs it, and the "card" is the device that runs the rest.
"""

from collections.abc import Sequence

from graphs import sampling
from graphs.gather import gather
from graphs.rows import Rows
from graphs.vocabulary import VocabularySubset, suppress_others
from sycl_backend import Buffer, CommandGraph, DeviceFacts
from syclama.layers.block_drafter import BlockDrafter
from syclama.layers.network import MixerOutput, Network
from syclama.runtime.attention import Plans
from syclama.runtime.batch_buffers import InputList
from syclama.runtime.forward import ForwardContext, ForwardStep, GraphSizes
from syclama.runtime.hidden_pool import HiddenStatePool
from syclama.runtime.host_jobs import HostJob, dense_rows
from syclama.runtime.sample_layers import sample_layers
from syclama.runtime.settings import ContextSettings
from syclama.runtime.states import LayerState
from syclama.runtime.transfers import Transfers


class GraphBuilder(ForwardContext):
    """Builds each kind of graph that one device runs for a context."""

    def __init__(
        self, network: Network, states: Sequence[LayerState], transfers: Transfers, settings: ContextSettings
    ) -> None:
        super().__init__(network, states, transfers, settings)
        self._sample_layers: dict[bool, list[int]] = {}

    def layers_of(self, sizes: GraphSizes) -> list[int]:
        """Return the layers that this device's graph has."""
        if not sizes.is_sample:
            shard = self.network.weights.shard
            return list(filter(shard.runs_streamed if sizes.is_streamed else shard.runs_layer, self.network.layers))
        if sizes.is_streamed not in self._sample_layers:
            self._sample_layers[sizes.is_streamed] = sample_layers(self.network, sizes.is_streamed)
        return self._sample_layers[sizes.is_streamed]

    def new_step(self, facts: DeviceFacts, sizes: GraphSizes, plans: Plans) -> ForwardStep:
        """Start a graph. The first-run check overrides this, to watch each operation."""
        return ForwardStep(self, facts, sizes, plans)

    def layers(self, facts: DeviceFacts, sizes: GraphSizes, plans: Plans) -> CommandGraph:
        """Build the graph of this device's layers. The last layer leaves the output rows in `buffers.hidden`."""
        step = self.new_step(facts, sizes, plans)
        network = self.network
        shard = network.weights.shard
        if isinstance(network, BlockDrafter):
            self._record_block_drafter(step, network, sizes)
            return step.graph
        self._receive_taps(step, sizes)
        x, per_layer_input = self._first_inputs(step)
        if network.uses_target_cache:  # No layer keeps anything, so only the output rows matter from the start.
            x = step.output_rows(x, is_residual=True)
        for layer in self.layers_of(sizes):
            self._tap(step, sizes, layer, x)
            # `mix` is the half of a layer that mixes tokens, such as attention. `finish` treats each row separately.
            mixed = network.mix(step, layer, x)
            if layer == network.last_stateful_layer:  # No later layer keeps anything of the other rows.
                x = step.output_rows(x, is_residual=True)
                mixed = _output_rows_of_mixer(step, mixed)
                if per_layer_input:
                    per_layer_input = step.output_rows(per_layer_input)
                if not x.count:
                    break
            network.finish(step, layer, x, mixed, per_layer_input)
            if sizes.has_embeddings and layer < network.n_deepstack_layers:
                step.add(self.buffers.span_inputs.deepstack_features(step.graph, layer, x.count), onto=x)
        if not shard.is_last:
            step.send("x", x)
            if per_layer_input:
                step.send("per-layer input", per_layer_input)
        if sizes.is_streamed and self.streaming:
            self.streaming.stream(step.graph)
        return step.graph

    def _record_block_drafter(self, step: ForwardStep, network: BlockDrafter, sizes: GraphSizes) -> None:
        if not sizes.n_outputs:
            network.fill_cache(step, step.target_hidden_states())
            return
        x = step.input_embeddings()
        for layer in self.layers_of(sizes):  # No row is dropped early, since DFlash2's convolutions need them all.
            network.finish(step, layer, x, network.mix(step, layer, x), None)
        step.output_rows(x, is_residual=True)

    def _tap(self, step: ForwardStep, sizes: GraphSizes, layer: int, x: Rows) -> None:
        """Keep a layer's input if a block drafter reads it. That runs on the last device."""
        indices = [index for index, tapped in enumerate(self.buffers.tapped_layers) if tapped == layer]
        if sizes.is_sample and self.buffers.tapped_layers:  # This layer may stand for a tapped one.
            indices = [0]
        for index in indices:
            rows = self.network.tap(step, x)
            if self.network.weights.shard.is_last:
                step.copy(rows, out=self.buffers.tap_columns(index, rows.count))
            else:
                step.send(f"tap {index}", rows)

    def _receive_taps(self, step: ForwardStep, sizes: GraphSizes) -> None:
        """On the last device, take the inputs of the tapped layers that the earlier devices have run."""
        shard = self.network.weights.shard
        runs_here = shard.runs_streamed if sizes.is_streamed else shard.runs_layer
        for index, layer in enumerate(self.buffers.tapped_layers):
            if shard.is_last and not runs_here(layer):
                rows = step.receive(f"tap {index}", self.network.n_embd)
                step.copy(rows, out=self.buffers.tap_columns(index, rows.count))

    def _first_inputs(self, step: ForwardStep) -> tuple[Rows, Rows | None]:
        """Return the residual stream before this device's first layer, and the per-layer input if there is one."""
        network = self.network
        if network.weights.shard.runs_layer(0):
            x = network.first_layer_input(step, step.input_embeddings())
            return x, network.per_layer_input(step, x)
        x = step.receive("x", network.residual_width)
        if not network.per_layer_input_width:
            return x, None
        return x, step.receive("per-layer input", network.per_layer_input_width)

    def host_job(self, facts: DeviceFacts, job: HostJob, sizes: GraphSizes, plans: Plans) -> CommandGraph:
        """Build the host's graph for a job that a card gives it. All but a `MixerJob` need only the number of rows."""
        step = self.new_step(facts, sizes, plans)
        out = dense_rows(self.transfers.from_host.at(0), sizes.n_rows, job.out_width)
        job.record(step, self.network, self.transfers.to_host.at(0), out)
        return step.graph

    def logits(
        self, facts: DeviceFacts, first: int, count: int, buffer_row: int = 0, subset: VocabularySubset | None = None
    ) -> CommandGraph:
        """Build the output layer's graph for `count` output rows from `first` on. Its results start at `buffer_row`.

        With a `subset` of the vocabulary, all other tokens get minus infinity.
        """
        step = self.new_step(facts, GraphSizes(count, count), {})
        out = self.buffers.logits.part(buffer_row, count)
        self.network.logits(step, self.buffers.hidden.part(first, count), out, subset.ranges() if subset else None)
        if subset:
            suppress_others(step.graph, out, subset)
        return step.graph

    def top_k(self, facts: DeviceFacts, logits: Rows, k: int) -> CommandGraph:
        """Build the graph that finds `k` candidates in some rows of the logits buffer, and predicts their tokens."""
        graph = CommandGraph(facts)
        buffers = self.buffers
        sampling.suppress_tokens(graph, logits, buffers.suppressed_tokens, len(self.network.suppressed_tokens))
        sampling.top_k(graph, logits, k, buffers.picks, buffers.candidates, buffers.predicted_tokens)
        return graph

    def take_tokens(self, facts: DeviceFacts, source: Buffer, n_rows: int) -> CommandGraph:
        """Build the graph that fills a batch's pending tokens in from `source`, some model's `predicted_tokens`."""
        graph = CommandGraph(facts)
        tokens = self.buffers.input_list(InputList.TOKENS, n_rows)
        sampling.take_tokens(graph, tokens, n_rows, source, self.network.n_vocab)
        return graph

    def to_pool(self, facts: DeviceFacts, count: int, pool: HiddenStatePool) -> CommandGraph:
        """Build the graph that puts `count` final hidden states into those rows of `pool` that its indices name."""
        step = self.new_step(facts, GraphSizes(count, count), {})
        states = residual = self.buffers.hidden.part(0, count)
        if self.network.n_streams == 1:  # Several streams go to a draft head as they are.
            states = Rows.scratch(count, pool.rows.width)
            self.network.hidden_state(step, residual, states)
        gather(step.graph, states, pool.indices, pool.rows)
        return step.graph

    def from_pool(self, facts: DeviceFacts, n_rows: int) -> CommandGraph:
        """Build the graph that gives a draft head's batch the hidden states that its pool's indices name."""
        graph = CommandGraph(facts)
        pool = self.buffers.hidden_pool
        assert pool
        gather(graph, pool.rows, pool.indices, self.buffers.target_hidden.part(0, n_rows))
        return graph

    def hidden_states(self, facts: DeviceFacts, count: int) -> CommandGraph:
        """Build the final norm's graph. It may work in place, so it must run after the logits."""
        step = self.new_step(facts, GraphSizes(count, count), {})
        self.network.hidden_state(step, self.buffers.hidden.part(0, count), self.buffers.hidden_out.part(0, count))
        return step.graph


def _output_rows_of_mixer(step: ForwardStep, mixed: Rows) -> Rows:
    if isinstance(mixed, MixerOutput):
        return MixerOutput.of(step.output_rows(mixed.rows), step.output_rows(mixed.gates))
    return step.output_rows(mixed)
