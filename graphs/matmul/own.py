"""Matmul by our own kernels."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate as running_sums

from dequant import Format
from graphs.matmul.kernels import AMX_TILE, MOST_TOKENS, Method, choose_method, count_tasks, gpu_kernels, kernel_for
from graphs.matmul.product import Piece, Product
from graphs.moe import CPU_TILE
from graphs.rows import real_count
from graphs.rowwise import LazyRows, Operand, evaluate, to_operand
from sycl_backend import Argument, CommandGraph, DeviceFacts, Pointer, Scratch, ceil_div, round_up

_STREAMED_BYTES = 8192  # the least that is worth giving to a core when one token streams the weights
_Form = tuple[str, Operand]  # a kind of kernel, and what it reads


def candidates(facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
    return gpu_kernels(facts, format, routed) if facts.hardware.family == "gpu" else ["cpu"]


def _operand_places(facts: DeviceFacts, product: Product, forms: Collection[_Form]) -> dict[_Form, Pointer]:
    """The scratch has room for whatever forms the pieces could take, so that the largest batch's memory serves all."""
    matrix, routes = product.matrix, product.routes
    step = AMX_TILE if facts.hardware.amx else CPU_TILE if facts.hardware.family == "cpu" else MOST_TOKENS
    rows = routes.max_sorted_rows if routes else round_up(product.x.x.count, step)
    untried = facts.with_tuning(rejected=frozenset()).with_overrides(only_variant=None)
    possible = {
        choose_method(untried, slab.format, size, bool(routes), candidate)[:2]
        for size in ((CPU_TILE,) if routes else (CPU_TILE, AMX_TILE))
        for slab in matrix.slabs
        for candidate in candidates(facts, slab.format, bool(routes))
    } | ({("plain", Operand.FLOATS)} if facts.hardware.family == "gpu" else set())
    # Pieces of one format and size take the same form. Decode has so few rows that its copy fits any form's room.
    n_kinds = len({(piece.slab.format, piece.n_rows) for piece in product.pieces()})
    largest = sorted((operand.row_bytes(matrix.columns) for _, operand in possible), reverse=True)[:n_kinds]
    operands = Scratch("experts' operands" if routes else ("operands", matrix.padded_columns), rows * sum(largest))
    sizes = (rows * operand.row_bytes(matrix.columns) for _, operand in forms)
    return {form: operands.at(offset) for form, offset in zip(forms, running_sums(sizes, initial=0), strict=False)}


def _may_overwrite_input(product: Product) -> bool:
    """Whether the result is in the input's memory, or may get its slot in an arena that larger batches have sized."""
    pending, out = product.x, product.out.place.buffer
    inputs = [place.at(0).buffer for place in (pending.x.place, pending.other) if place]
    kinds = [buffer.kind for buffer in inputs if isinstance(buffer, Scratch)]
    return out in inputs or (not product.accumulate and isinstance(out, Scratch) and out.kind in kinds)


def _prepare_input(graph: CommandGraph, product: Product, method: Method, place: Pointer) -> dict[str, Argument]:
    """Record what must precede the kernel, and return the arguments that tell it of its input."""
    pending, routes = product.x, product.routes
    if method.kernel != "decode":
        to_operand(graph, pending, method.operand, method.tile, place, method.kernel in ("xmx", "dot"), routes)
        counted = real_count(pending.x.count) if graph.facts.hardware.family == "cpu" else {}
        return {"operand": place} | counted | ({"tile": method.tile} if method.kernel == "cpu" else {})
    if _may_overwrite_input(product):
        copy = replace(pending.x, place=place, stride=product.matrix.padded_columns)
        evaluate(graph, pending, copy)
        pending = LazyRows(copy)
    return {
        "operand": pending.x.place,
        "x_stride": pending.x.stride,
        "width": pending.x.width,
        "function": pending.function,
        "other": pending.other,
        "other_stride": pending.other_stride,
        "epsilon": pending.epsilon,
        "repeats": routes.n_choices // pending.x.count if routes else 1,
    }


def record(graph: CommandGraph, product: Product, pieces: Mapping[Piece, str | None]) -> None:
    facts, matrix, routes, out = graph.facts, product.matrix, product.routes, product.out
    n_tokens = routes.n_sorted_rows if routes else product.x.x.count
    size, n_spans = (routes.tile, routes.n_ranges) if routes else (n_tokens, 1)
    methods = {
        piece: choose_method(facts, piece.slab.format, size, bool(routes), candidate)
        for piece, candidate in pieces.items()
    }
    forms = {method[:2]: method for method in methods.values()}
    places = _operand_places(facts, product, forms)
    inputs = {form: _prepare_input(graph, product, method, places[form]) for form, method in forms.items()}
    for index, (piece, method) in enumerate(methods.items()):
        slab, tasks = piece.slab, count_tasks(method, piece.n_rows, n_tokens, n_spans, facts.hardware.lanes)
        graph.launch(
            kernel_for(slab.format, method, facts),
            tasks,
            ceil_div(_STREAMED_BYTES * tasks, n_spans * piece.n_rows * slab.format.row_bytes(matrix.padded_columns)),
            index > 0,
            weights=slab.buffer,
            n_rows=slab.n_rows,
            columns=matrix.padded_columns,
            n_tokens=n_tokens,
            out=out.place.at(4 * piece.first_column),
            out_stride=out.stride,
            accumulate=product.accumulate,
            affine=matrix.affine and matrix.affine.at(4 * slab.first_row),
            affine_stride=matrix.padded_rows if matrix.affine else 0,
            expert_rows=piece.n_rows,
            first_row=piece.first_row,
            chosen=routes.expert_ids if routes else None,
            owners=routes.sorted_choices if routes else None,
            spans=routes.expert_ranges if routes else None,
            **inputs[method[:2]],
        )
