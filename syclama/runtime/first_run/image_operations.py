"""Runs one operation of each kind from an image encoder's pass, each on random inputs, and keeps its results.

The inputs depend only on a seed and on the operation's place in the pass. So two devices get the same ones, and no
error carries over from one operation to the next.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np

from graphs.rows import Rows
from sycl_backend import CommandGraph, Device, ExecutableGraph
from sycl_backend.packing import packed
from syclama.runtime.encoder import EncoderPlan
from syclama.runtime.encoder.forward import TileStep
from syclama.runtime.first_run.operations import Operation, callback, launched_by, results_of
from syclama.runtime.first_run.reference import read_rows
from syclama.vision import Tile
from syclama.vision.step import EncoderStep

_N_DISTINCT_ROWS = 509  # It is a prime, so that no tile's size is a multiple of it.
_MAX_KEPT_ROWS = 1024
_SCORE_DEVIATION = 1.5  # With this, several keys matter to each query, and a wrong position or mask shows.
_RESIDUAL_DEVIATION = 0.1  # Beside a larger residual stream, an error in what is added to it would look small.


class WatchedTileStep(TileStep):
    """Records a pass as its base class does, and lists its operations, each with its steps."""

    def __init__(self, plan: EncoderPlan, n_tokens: int) -> None:
        super().__init__(plan.encoder, plan.buffers, plan.facts, n_tokens, plan.attention_plan(n_tokens))
        self.operations: dict[Operation, slice] = {}
        self._is_in_operation = False
        self.record()

    def call(self, method: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call a method of the base class. If no other method has called it, it is an operation."""
        if self._is_in_operation:
            return method(self, **arguments)
        graph = self.graph
        first_step = len(graph.steps)
        first_probe = len(graph.probes)
        self._is_in_operation = True
        returned = method(self, **arguments)
        self._is_in_operation = False
        launched = list(launched_by(graph.steps[first_step:]))
        launched += [variant for probe in graph.probes[first_probe:] for variant in probe.variants]
        operation = Operation(method.__name__, arguments, results_of(returned, arguments), tuple(launched))
        self.operations[operation] = slice(first_step, len(graph.steps))
        return returned

    def one_of_each_kind(self) -> list[Operation]:
        firsts: dict[Hashable, Operation] = {}
        for operation in self.operations:
            if operation.launched:
                firsts.setdefault(operation.kind, operation)
        return list(firsts.values())


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(method).parameters)[1:]

    @wraps(method)
    def record(step: WatchedTileStep, *positional: Any, **keywords: Any) -> Any:
        return step.call(method, dict(zip(names, positional, strict=False)) | keywords)

    return record


# Every public method of a step is an operation, so a new one cannot be left out.
for _name, _ in inspect.getmembers(EncoderStep, inspect.isfunction):
    if not _name.startswith("_"):
        setattr(WatchedTileStep, _name, _watched(getattr(TileStep, _name)))


def _random_tile(plan: EncoderPlan, n_tokens: int, seed: int) -> Tile:
    """Return a tile that is about square, and has at most `n_tokens`. The rest of its graph's rows are padding."""
    n_rows = int(n_tokens**0.5)
    n_columns = n_tokens // n_rows
    size = plan.encoder.token_size
    pixels = np.random.default_rng(seed).integers(0, 256, (n_rows * size, n_columns * size, 3), np.uint8)
    return Tile(pixels, (n_rows, n_columns), key=b"")


def _deviation(plan: EncoderPlan, operation: Operation, rows: Rows) -> float:
    attention = plan.encoder.attention
    if attention and rows is operation.arguments.get("q"):
        return _SCORE_DEVIATION / (attention.scale * attention.head_dim**0.5 if attention.scale else 1.0)
    return _RESIDUAL_DEVIATION if rows is operation.arguments.get("onto") else 1.0


def _write_inputs(device: Device, plan: EncoderPlan, operation: Operation, seed: list[int], bound: list[Rows]) -> None:
    """Several inputs may be columns of one buffer, so they are put together on the host, and then written at once."""
    random = np.random.default_rng(seed)
    by_first_row: dict[Rows, np.ndarray] = {}
    for declared, rows in zip(operation.inputs, bound, strict=True):
        first_column = declared.place.offset // 4 % rows.stride
        whole_rows = replace(rows, place=rows.place.at(-4 * first_column), width=rows.stride)
        values = by_first_row.setdefault(whole_rows, np.zeros((_N_DISTINCT_ROWS, rows.stride), np.float32))
        columns = random.standard_normal((_N_DISTINCT_ROWS, rows.width), np.float32)
        values[:, first_column : first_column + rows.width] = _deviation(plan, operation, declared) * columns
        for first in range(0, rows.count, _N_DISTINCT_ROWS):
            device.write(whole_rows.part(first, 1).place, values[: rows.count - first])


def run_operations(
    device: Device, plan: EncoderPlan, n_tokens: int, seed: int
) -> list[tuple[Operation, list[np.ndarray]]]:
    """Return each kind of operation with its results. The plan's weights and its `buffers` must be on `device`."""
    step = WatchedTileStep(plan, n_tokens)
    tile = _random_tile(plan, n_tokens, seed)
    plan.buffers.write_shape(device, tile, n_tokens)
    device.write(plan.buffers.pixels, tile.pixels)
    outcomes: list[tuple[Operation, list[np.ndarray]]] = []

    def keep(operation: Operation, results: list[Rows]) -> None:
        # An odd spacing meets every place within a kernel's tile.
        kept = [read_rows(device, rows)[:: -(rows.count // _MAX_KEPT_ROWS | 1)].copy() for rows in results]
        outcomes.append((operation, kept))

    graph = CommandGraph(plan.facts)
    for index, operation in enumerate(step.one_of_each_kind()):
        graph.steps.append(callback(partial(_write_inputs, device, plan, operation, [seed, index]), operation.inputs))
        graph.steps += step.graph.steps[step.operations[operation]]
        graph.steps.append(callback(partial(keep, operation), operation.results))
    ExecutableGraph(device, packed(graph)).run()
    device.wait()
    return outcomes
