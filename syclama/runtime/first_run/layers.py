"""Cuts a network down to one layer of each kind, and lets a shard of it run without the other devices."""

import copy
from collections.abc import Hashable
from typing import Any, cast

import numpy as np

from graphs.rows import ROW_STEP, Rows
from sycl_backend import CommandGraph, Device, HostStep, Place, Pointer, round_up
from sycl_backend.command_graph import Launch
from sycl_backend.oneccl import Communicator
from syclama.layers.network import AttentionState, Network
from syclama.runtime.batch import BatchShape
from syclama.runtime.forward import GraphSizes
from syclama.runtime.host_jobs import HostJob, LookUpJob
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.streaming.host_mixers import NgramLookUpJob
from syclama.runtime.transfers import Transfers

_FLOAT_BYTES = 4


def _kind_of(memory_plan: MemoryPlan, layer: int, sizes: GraphSizes) -> Hashable:
    """Describe what a layer launches. A kernel is built for its weights' format, so formats tell kinds apart too."""
    network = memory_plan.network
    plans = memory_plan.attention.plans(BatchShape.of((1, 1, 1)))
    step = memory_plan.graph_builder.new_step(memory_plan.facts, sizes, plans)
    x = Rows.scratch(1, network.residual_width)
    per_layer_input = Rows.scratch(1, network.per_layer_input_width)
    network.finish(step, layer, x, network.mix(step, layer, x), per_layer_input)
    launches = [each for each in step.graph.steps if isinstance(each, Launch)]
    streaming = memory_plan.graph_builder.streaming
    # Streamed weights lie at offsets of other buffers, so they count as a kind of their own.
    is_streamed = sizes.is_streamed and streaming is not None and layer in streaming.layers
    return network.states[layer], is_streamed, *((launch.kernel, launch.tasks) for launch in launches)


def one_layer_of_each_kind(memory_plan: MemoryPlan) -> Network:
    """Return a view of the plan's network that has fewer layers. It shares the weights."""
    network = memory_plan.network
    first_of_kind: dict[Hashable, int] = {}
    for is_streamed in (False, True) if memory_plan.streaming_buffers else (False,):
        sizes = GraphSizes(1, 1, is_streamed=is_streamed)
        for layer in memory_plan.graph_builder.layers_of(sizes):
            first_of_kind.setdefault(_kind_of(memory_plan, layer, sizes), layer)
    layers = set(first_of_kind.values())

    # One of the layers whose inputs a block drafter reads stands for them all.
    layers.update(list(filter(memory_plan.shard.runs_layer, memory_plan.settings.tapped_layers))[:1])

    # A layer that reads another's cache needs that one, and so may a draft head's.
    readers = [network.states[layer] for layer in layers]
    if memory_plan.head:
        readers += memory_plan.head.network.states
    for state in readers:
        if isinstance(state, AttentionState) and state.kv_source_layer is not None:
            layers.add(state.kv_source_layer)

    view = copy.copy(network)
    view.host = None
    view.earlier_cards = ()
    view.layers = sorted(layers)
    view.states = [state if layer in layers else None for layer, state in enumerate(network.states)]
    vars(view).pop("last_stateful_layer", None)  # It was cached for all layers.
    return view


class _EqualRanks:
    """Stands in for the other ranks. They add nothing to a sum, and their attention has found what ours has."""

    def __init__(self, n_ranks: int) -> None:
        self._n_ranks = n_ranks

    def all_reduce(self, device: Device, place: Pointer, count: int) -> None:
        pass

    def all_gather(self, device: Device, source: Pointer, count: int, target: Pointer) -> None:
        nbytes = _FLOAT_BYTES * count
        for rank in range(self._n_ranks):
            device.copy(target.at(rank * nbytes), source, nbytes)


class LocalTransfers(Transfers):
    """Lets one device run its shard alone. The host's jobs repeat their input, and other stages give zeros."""

    def __init__(self, n_ranks: int) -> None:
        super().__init__()
        self.communicator = cast(Communicator, _EqualRanks(n_ranks))

    def round_trip(self, graph: CommandGraph, job: HostJob, sent: Place, results: Rows) -> None:
        def run(device: Device, places: Any) -> None:
            values = np.zeros((results.count, results.stride), np.float32)
            if not isinstance(job, LookUpJob | NgramLookUpJob):
                x = device.read(places["sent"], (results.count, round_up(job.in_width, ROW_STEP)))
                values[:] = x[:, np.arange(results.stride) % job.in_width]
            device.write(places["results"], values)

        graph.steps.append(HostStep("round trip", run, {"sent": sent, "results": results.place}))

    def receive(self, graph: CommandGraph, name: str, rows: Rows) -> Rows:
        def run(device: Device, places: Any) -> None:
            device.write(places["rows"], np.zeros((rows.count, rows.stride), np.float32))

        graph.steps.append(HostStep("receive", run, {"rows": rows.place}))
        return rows
