"""Records a matmul with our own kernels, as opposed to oneDNN's.

Most kernels need a launch before them that applies the pending norm or activation, and converts the activations to the
kernel's operand: quantized to bytes, for example, and in tiles of tokens. One matmul launch follows for each allocation
of the weights. kernels.py chooses and builds the kernels.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from dequant import Format
from graphs.matmul import grouped
from graphs.matmul.kernels import (
    AMX_TILE,
    MAX_XMX_TOKENS,
    KernelConfig,
    choose_config,
    count_tasks,
    decode_splits,
    gpu_kernels,
    kernel_for,
)
from graphs.matmul.problem import MatmulProblem, Subproblem
from graphs.matmul.read_ahead import read_ahead
from graphs.moe import CPU_TILE
from graphs.rows import real_count
from graphs.rowwise import LazyRows, Operand, evaluate, to_operand
from sycl_backend import Argument, CommandGraph, DeviceFacts, Pointer, Scratch, ceil_div, round_up
from sycl_backend.hardware import Hardware

# When one token streams the weights, fewer bytes than this are not worth handing to another core.
_MIN_BYTES_PER_CORE = 8192


class _InputForm(NamedTuple):
    """Launches that agree in both of these share one copy of the activations."""

    kernel_kind: str
    operand: Operand


def _input_form(config: KernelConfig) -> _InputForm:
    return _InputForm("xmx" if config.kind == "split-k" else config.kind, config.operand)


def candidates(facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
    """Return the kernels that can do prefill. `routed` means that the weights are the experts of an MoE layer."""
    return gpu_kernels(facts, format, routed) if facts.hardware.family == "gpu" else ["cpu"]


def record(graph: CommandGraph, problem: MatmulProblem, choices: Mapping[Subproblem, str | None]) -> None:
    """Record the launches of the subproblems in `choices`, each with its candidate. None takes the default kernel."""
    routed = problem.routes is not None
    batch_size = problem.routes.tile if problem.routes else problem.n_input_rows
    configs = {
        subproblem: choose_config(graph.facts, subproblem.slab.format, batch_size, routed, candidate)
        for subproblem, candidate in choices.items()
    }
    forms = {_input_form(config): config for config in configs.values()}
    places = _place_operands(graph.facts, problem, forms)
    inputs = {form: _prepare_input(graph, problem, config, places[form]) for form, config in forms.items()}
    read_ahead(graph, problem)
    for index, (subproblem, config) in enumerate(configs.items()):
        form = _input_form(config)
        if config.kind == "grouped":
            grouped.record_products(graph, problem, subproblem, places[form])
        else:
            # The launches write different results, so only the first has to wait for the step before it.
            _launch(graph, problem, subproblem, config, inputs[form], independent=index > 0)


@lru_cache(maxsize=1024)
def _possible_forms(hardware: Hardware, formats: tuple[Format, ...], routed: bool) -> frozenset[_InputForm]:
    """Return every form that a batch of several tokens could need, whatever its size and the tuner's choices."""
    untuned = DeviceFacts(hardware)
    # Only the AMX kernel needs a batch of AMX_TILE. It never takes experts, whose tiles on a CPU are smaller.
    batch_sizes = [CPU_TILE] if routed else [CPU_TILE, AMX_TILE]
    forms = {
        _input_form(choose_config(untuned, format, batch_size, routed, candidate))
        for batch_size in batch_sizes
        for format in formats
        for candidate in candidates(untuned, format, routed)
    }
    if hardware.family == "gpu":
        # The plain kernel steps in if the tuner rejects the others.
        forms.add(_InputForm("plain", Operand.FLOATS))
    return frozenset(forms)


def _operand_rows(facts: DeviceFacts, problem: MatmulProblem) -> int:
    """Return the rows of an operand, padded to the largest tile that a kernel of this device reads."""
    if problem.routes:
        return problem.routes.max_sorted_rows
    if facts.hardware.amx:
        return round_up(problem.n_input_rows, AMX_TILE)
    if facts.hardware.family == "cpu":
        return round_up(problem.n_input_rows, CPU_TILE)
    return round_up(problem.n_input_rows, MAX_XMX_TOKENS)


def operand_scratch(facts: DeviceFacts, problem: MatmulProblem) -> Scratch:
    """Return the scratch buffer for the converted activations.

    A context sizes its memory once, from its largest batch. So the buffer has room for whichever forms a smaller batch
    could take. Decode has so few rows that its copy of the input fits in any form's room.
    """
    columns = problem.matrix.columns
    n_rows = _operand_rows(facts, problem)
    # Subproblems of one format and size take the same form, which limits how many forms are needed at once.
    max_forms = len({(subproblem.slab.format, subproblem.n_rows) for subproblem in problem.subproblems()})
    formats = tuple(slab.format for slab in problem.matrix.slabs)
    forms = _possible_forms(facts.hardware, formats, problem.routes is not None)
    row_sizes = sorted((form.operand.row_bytes(columns) for form in forms), reverse=True)
    kind = "experts' operands" if problem.routes else ("operands", problem.matrix.padded_columns)
    return Scratch(kind, n_rows * sum(row_sizes[:max_forms]))


def _place_operands(
    facts: DeviceFacts, problem: MatmulProblem, forms: Collection[_InputForm]
) -> dict[_InputForm, Pointer]:
    """Give each of `forms` its place in one scratch buffer."""
    scratch = operand_scratch(facts, problem)
    n_rows = _operand_rows(facts, problem)
    places = {}
    offset = 0
    for form in forms:
        places[form] = scratch.at(offset)
        offset += n_rows * form.operand.row_bytes(problem.matrix.columns)
    return places


def _prepare_input(
    graph: CommandGraph, problem: MatmulProblem, config: KernelConfig, place: Pointer
) -> dict[str, Argument]:
    """Record what must precede the kernel, and return the kernel's arguments that describe its input."""
    if config.kind == "decode":
        return _prepare_decode_input(graph, problem, place)
    in_work_groups = config.kind in ("xmx", "split-k", "grouped", "float", "dot")
    # The grouped kernel gathers each expert's rows itself.
    sorted_by = None if config.kind == "grouped" else problem.routes
    to_operand(graph, problem.input, config.operand, config.tile, place, in_work_groups, sorted_by)
    arguments: dict[str, Argument] = {"operand": place}
    if graph.facts.hardware.family == "cpu":
        arguments |= real_count(problem.n_input_rows)
        arguments["damage"] = problem.matrix.damage
    if config.kind == "cpu":
        arguments["tile"] = config.tile
    return arguments


def _prepare_decode_input(graph: CommandGraph, problem: MatmulProblem, place: Pointer) -> dict[str, Argument]:
    """The decode kernel reads the input where it is, unless its results could overwrite it. Then it reads a copy."""
    source = problem.input
    if _may_overwrite_input(problem):
        copy = replace(source.x, place=place, stride=problem.matrix.padded_columns)
        evaluate(graph, source, copy)
        source = LazyRows(copy)
    return {
        "operand": source.x.place,
        "x_stride": source.x.stride,
        "width": source.x.width,
        "function": source.function,
        "other": source.other,
        "other_stride": source.other_stride,
        "epsilon": source.epsilon,
        "repeats": problem.routes.n_choices // source.x.count if problem.routes else 1,
    }


def _may_overwrite_input(problem: MatmulProblem) -> bool:
    """Tell whether the output is in the input's memory, or may be given that memory.

    Scratch buffers of one kind take turns in the same memory. In a larger batch the input is no longer needed when the
    output is first written, so the memory that was sized for it may have no separate room for the output.
    """
    out = problem.out.place.buffer
    inputs = [place.at(0).buffer for place in (problem.input.x.place, problem.input.other) if place]
    if out in inputs:
        return True
    input_kinds = [buffer.kind for buffer in inputs if isinstance(buffer, Scratch)]
    return not problem.accumulate and isinstance(out, Scratch) and out.kind in input_kinds


def _launch(
    graph: CommandGraph,
    problem: MatmulProblem,
    subproblem: Subproblem,
    config: KernelConfig,
    input_arguments: Mapping[str, Argument],
    independent: bool,
) -> None:
    """Record one matmul kernel. common.cl describes its arguments."""
    matrix = problem.matrix
    routes = problem.routes
    slab = subproblem.slab
    n_tokens = routes.n_sorted_rows if routes else problem.n_input_rows
    n_expert_ranges = routes.n_ranges if routes else 1
    if config.kind == "decode":
        splits = decode_splits(graph.facts, slab.format, subproblem.n_rows, matrix.columns, config.routed)
        config = config._replace(k_splits=splits)
    n_tasks = count_tasks(config, subproblem.n_rows, n_tokens, n_expert_ranges, graph.facts.hardware.lanes)
    weight_bytes = n_expert_ranges * subproblem.n_rows * slab.format.row_bytes(matrix.padded_columns)
    graph.launch(
        kernel_for(slab.format, config._replace(mapped=matrix.is_mapped), graph.facts),
        n_tasks,
        grain=ceil_div(_MIN_BYTES_PER_CORE * n_tasks, weight_bytes),
        independent=independent,
        weights=slab.buffer,
        n_rows=slab.n_rows,
        columns=matrix.padded_columns,
        n_tokens=n_tokens,
        out=problem.out.place.at(4 * subproblem.first_column),
        out_stride=problem.out.stride,
        accumulate=problem.accumulate,
        affine=matrix.affine.at(4 * slab.first_row) if matrix.affine else None,
        affine_stride=matrix.padded_rows if matrix.affine else 0,
        expert_rows=subproblem.n_rows,
        first_row=subproblem.first_row,
        expert_ids=routes.expert_ids if routes else None,
        sorted_choices=routes.sorted_choices if routes else None,
        expert_ranges=routes.expert_ranges if routes else None,
        **input_arguments,
    )
