"""Cuts a command graph into operations, and has Python called before and after each when the graph runs.

An operation is one call that a layer makes to its `Step`, such as a matmul or attention, with all that it launches.
Every method of the step counts as one unless it is listed here, so a new operation cannot be left out.
"""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial, wraps
from typing import Any, Protocol

from graphs.matmul import Matrix
from graphs.moe import Routes
from graphs.recurrent.ngram import NgramShape
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, HostStep, Kernel, Pointer
from sycl_backend.command_graph import Step
from syclama.layers.feed_forward import FeedForwardWeights
from syclama.runtime.attention import Plans
from syclama.runtime.first_run.replay import Replay
from syclama.runtime.forward import ForwardStep, GraphSizes
from syclama.runtime.graph_builder import GraphBuilder
from syclama.runtime.host_jobs import HostJob
from syclama.weights import Projection

# These methods give no result that could be compared. What they launch counts towards the next operation.
_NOT_OPERATIONS = {"input_embeddings", "target_hidden_states", "route_to_all", "send", "receive"}
_NOT_OPERATIONS |= {"store_kv"}  # It launches what `attention` does before it attends.
# These only decide which device does something.
_NOT_OPERATIONS |= {"feed_forward", "needs_host", "mixes_on_host", "offloaded_table_number"}
# This is two operations, the indexer and attention.
_NOT_OPERATIONS |= {"indexed_attention"}
_LEAVES = (Rows, Pointer, Buffer, Projection, Matrix, Routes, HostJob, NgramShape)

# A launch is known by its kernel, and a step on the host or a call of oneDNN by its name.
Launched = Kernel | str


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Copy an operation's argument, and pass each of the activations, weights and plain values in it to `function`."""
    if isinstance(value, _LEAVES):
        return function(value)
    if isinstance(value, LazyRows) and value.other and value.other_stride:  # `other` is activations too.
        up = replace(value.x, place=value.other.at(0), stride=value.other_stride)
        return replace(value, x=function(value.x), function=function(value.function), other=_place_of(function(up)))
    if isinstance(value, dict):
        return {name: map_leaves(each, function) for name, each in value.items()}
    if isinstance(value, tuple):
        items = [map_leaves(each, function) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_leaves({each.name: getattr(value, each.name) for each in fields(value)}, function))
    if isinstance(value, FeedForwardWeights):
        mapped = copy.copy(value)
        vars(mapped).update(map_leaves(vars(value), function))
        return mapped
    return function(value)


def _place_of(rows: Rows | None) -> Pointer | None:
    return rows.place if rows else None


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves


def launched_by(steps: Sequence[Step]) -> Iterator[Launched]:
    for step in steps:
        if isinstance(step, HostStep):
            yield step.name
            yield from step.kernels
        else:
            yield step.kernel


def _shape_of(leaf: Any) -> Hashable:
    """Describe all of an argument that may decide which code runs, apart from the size of the batch."""
    if isinstance(leaf, Rows):
        return leaf.width
    if isinstance(leaf, Projection):
        return leaf.is_offloaded, *map(_shape_of, [leaf.matrix, *(leaf.adapter or ())])
    if isinstance(leaf, HostJob):
        return leaf.out_width
    if isinstance(leaf, Matrix):
        return leaf.columns, tuple(leaf.tensors), leaf.affine is not None
    return leaf if isinstance(leaf, int) else type(leaf).__name__


@dataclass(eq=False)
class Operation:
    """One call of the step's method `name`, as it was recorded."""

    name: str
    arguments: dict[str, Any]
    """These are by the parameters' names. An MoE layer also has its `experts` here."""
    results: list[Rows]
    launched: tuple[Launched, ...]
    has_host_experts: bool = False
    """It is an MoE layer whose routed experts the CPU runs in this batch."""

    @cached_property
    def inputs(self) -> list[Rows]:
        """The activations that it reads. The first is the one that it works on."""
        read = {name: value for name, value in self.arguments.items() if name != "out"}
        return [leaf for leaf in leaves_of(read) if isinstance(leaf, Rows)]

    @cached_property
    def n_tokens(self) -> int:
        """The number of tokens, padding included. With routes, a token has several rows."""
        if routes := self.arguments.get("routes"):
            return int(routes.n_choices // routes.n_used)
        return (self.inputs or self.results)[0].count

    @cached_property
    def kind(self) -> Hashable:
        """Operations of one kind differ only in the values of their weights, and in the size of the batch."""
        arguments = {name: value for name, value in self.arguments.items() if name != "layer"}
        return self.name, self.has_host_experts, *map(_shape_of, leaves_of(arguments))

    @cached_property
    def identity(self) -> Hashable:
        """This is the same for one layer's operation in all batches."""
        leaves = leaves_of(self.arguments)
        return self.kind, *(id(leaf) if isinstance(leaf, Projection) else leaf for leaf in leaves if _is_constant(leaf))


def _is_constant(leaf: Any) -> bool:
    return not isinstance(leaf, Rows | Routes)


class Watcher(Protocol):
    """It is called as a graph runs, with the operation's rows at the places where they really lie."""

    def before(self, operation: Operation, inputs: list[Rows]) -> None: ...
    def after(self, operation: Operation, results: list[Rows]) -> None: ...


class _WatchedGraph(CommandGraph):
    """A command graph that lists its operations."""

    def __init__(self, facts: DeviceFacts, replay: Replay | None) -> None:
        super().__init__(facts)
        self.operations: list[Operation] = []
        self._replay = replay

    def launch(self, kernel: Kernel, tasks: int, /, *positional: Any, **arguments: Any) -> None:
        record = partial(super().launch, kernel, tasks, *positional, **arguments)
        if self._replay and tasks and kernel in self._replay.suspects:
            self._replay.record(self, record)
        else:
            record()


def operations_in(graph: CommandGraph) -> list[Operation]:
    """Return the operations of a graph that a `WatchedBuilder` has built."""
    assert isinstance(graph, _WatchedGraph)
    return graph.operations


def callback(call: Callable[[list[Rows]], None], all_rows: list[Rows]) -> HostStep:
    def run(device: Device, places: Any) -> None:
        call([replace(rows, place=place) for rows, place in zip(all_rows, places.values(), strict=True)])

    return HostStep("check", run, {str(index): rows.place for index, rows in enumerate(all_rows)})


class _WatchedStep(ForwardStep):
    """Records what its base class does, with a callback on either side of each operation."""

    def __init__(self, builder: "WatchedBuilder", facts: DeviceFacts, sizes: GraphSizes, plans: Plans) -> None:
        super().__init__(builder, facts, sizes, plans)
        self.graph = _WatchedGraph(facts, builder.replay)
        self._watched_builder = builder
        self._is_in_operation = False
        self._n_listed_steps = 0

    def _is_the_hosts(self, arguments: dict[str, Any]) -> bool:
        """Say whether the CPU does this operation. The card's part of it is then an operation of its own."""
        if "q" in arguments or "betas" in arguments or "ngrams" in arguments:  # It needs the layer's state.
            return self.mixes_on_host(arguments["layer"])
        if "table" in arguments:
            return self.offloaded_table_number(arguments["table"]) is not None
        if "projection" not in arguments:
            return False
        x = arguments["x"]
        return self.needs_host(arguments["projection"], x.x.count if isinstance(x, LazyRows) else x.count)

    def call(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call a method of the base class. If no other method has called it, it is an operation."""
        if self._is_in_operation or self._is_the_hosts(arguments):
            return method(self, **arguments)
        graph = self.graph
        first_step = len(graph.steps)
        first_probe = len(graph.probes)
        self._is_in_operation = True
        returned = method(self, **arguments)
        self._is_in_operation = False
        if len(graph.steps) == first_step:  # There were no rows.
            return returned

        launched = list(launched_by(graph.steps[self._n_listed_steps :]))
        launched += [variant for probe in graph.probes[first_probe:] for variant in probe.variants]
        has_host_experts = False
        if method.__name__ == "moe":
            experts = self._network.experts[arguments["layer"]]
            arguments = arguments | {"experts": experts}
            has_host_experts = self.needs_host(experts.down, arguments["scores"].count)
        results = results_of(returned, arguments)
        operation = Operation(method.__name__, arguments, results, tuple(dict.fromkeys(launched)), has_host_experts)
        operations_in(graph).append(operation)
        if watcher := self._watched_builder.watcher:
            graph.steps.insert(first_step, callback(partial(watcher.before, operation), operation.inputs))
            graph.steps.append(callback(partial(watcher.after, operation), results))
        self._n_listed_steps = len(graph.steps)
        return returned


def results_of(returned: Rows | list[Rows] | None, arguments: dict[str, Any]) -> list[Rows]:
    """List an operation's results. One that returns nothing works on `x` in place."""
    if isinstance(returned, list):
        return returned
    return [returned or arguments["x"]]


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def record(step: _WatchedStep, *positional: Any, **keywords: Any) -> Any:
        return step.call(method, dict(zip(names, positional, strict=False)) | keywords)

    return record


for _name, _method in inspect.getmembers(ForwardStep, inspect.isfunction):
    if not _name.startswith("_") and _name not in _NOT_OPERATIONS:
        setattr(_WatchedStep, _name, _watched(_method))


class WatchedBuilder(GraphBuilder):
    """Builds the real graphs, and lists their operations. With a `watcher`, they also call that as they run."""

    watcher: Watcher | None = None
    replay: Replay | None = None

    def new_step(self, facts: DeviceFacts, sizes: GraphSizes, plans: Plans) -> ForwardStep:
        return _WatchedStep(self, facts, sizes, plans)
