"""Puts a graph's scratch buffers into one, in which those that are never in use at once overlap.

An arena's slots are shared only within a kind. That suits a language model, whose graphs of many shapes must fit the
same slots. An image encoder has few graphs and large activations of many widths, and needs half the memory this way.
"""

import copy
from collections.abc import Collection, Hashable
from dataclasses import replace

from sycl_backend.command_graph import Argument, CommandGraph
from sycl_backend.memory import Buffer, Pointer, Scratch, footprint

PACKED = "packed scratch"
"""The kind of the one buffer."""


def _lifetimes(graph: CommandGraph, kept_apart: Collection[Hashable]) -> dict[Scratch, range]:
    """Return the phases from each buffer's first use to its last."""
    lifetimes: dict[Scratch, range] = {}
    for index, phase in enumerate(graph.scratches_by_phase()):
        for scratch in phase:
            if scratch.kind not in kept_apart:
                first = lifetimes[scratch].start if scratch in lifetimes else index
                lifetimes[scratch] = range(first, index + 1)
    return lifetimes


def _offsets(lifetimes: dict[Scratch, range]) -> dict[Buffer, int]:
    """Place the largest buffers first, each in the lowest gap that is free for all of its lifetime."""
    offsets: dict[Buffer, int] = {}
    taken_by_phase: dict[int, list[tuple[int, int]]] = {}
    for scratch in sorted(lifetimes, key=lambda each: -each.nbytes):
        size = footprint([scratch])
        offset = 0
        for start, end in sorted({span for phase in lifetimes[scratch] for span in taken_by_phase.get(phase, ())}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[scratch] = offset
        for phase in lifetimes[scratch]:
            taken_by_phase.setdefault(phase, []).append((offset, offset + size))
    return offsets


def packed(graph: CommandGraph, kept_apart: Collection[Hashable] = ()) -> CommandGraph:
    """Return a copy of the graph in which all scratch, but for the kinds `kept_apart`, lies in one PACKED buffer."""
    offsets = _offsets(_lifetimes(graph, kept_apart))
    whole = Scratch(PACKED, max((offset + scratch.nbytes for scratch, offset in offsets.items()), default=0))

    def moved(argument: Argument) -> Argument:
        if not isinstance(argument, Buffer | Pointer):
            return argument
        buffer, offset = argument.at(0)
        return whole.at(offsets[buffer] + offset) if buffer in offsets else argument

    result = copy.copy(graph)
    result.steps = [
        replace(step, arguments={name: moved(value) for name, value in step.arguments.items()}) for step in graph.steps
    ]
    return result
