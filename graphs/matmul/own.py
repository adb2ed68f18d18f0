"""Matmul by our own kernels."""

from collections.abc import Hashable, Mapping
from itertools import accumulate as running_sums

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.matmul.methods import XMX_TOKENS, choose_method, count_tasks, gpu_kernels, kernel_for
from graphs.matmul.product import Piece, Product
from graphs.routing import CPU_TILE, Routes
from graphs.rowwise import to_operand
from sycl_backend import DeviceFacts, Recording, Scratch, ceil_div, round_up

_STREAMED_BYTES = 8192  # the least that is worth giving to a core when one token streams the weights


def candidates(facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
    return gpu_kernels(facts, format) if facts.family == "gpu" else ["cpu"]


def _operand_offsets(
    facts: DeviceFacts, matrix: Matrix, n_tokens: int, routes: Routes | None
) -> tuple[dict[Hashable, int], Scratch]:
    """Room for each form that the input takes at any batch size, so that the largest batch's memory serves all."""
    forms = dict.fromkeys(
        choose_method(facts, slab.format, size, matrix.padded_rows, bool(routes))[:2]
        for slab in matrix.slabs
        for size in (1, 1 << 30)
    )
    rows = routes.most_places if routes else round_up(n_tokens, CPU_TILE if facts.family == "cpu" else XMX_TOKENS)
    *offsets, end = running_sums((rows * form.row_bytes(matrix.columns) for _, form in forms), initial=0)
    kind = "experts' operands" if routes else ("operands", matrix.padded_columns)
    return dict(zip(forms, offsets, strict=True)), Scratch(kind, end)


def record(recording: Recording, product: Product, pieces: Mapping[Piece, str | None]) -> None:
    facts, pending, matrix, routes = recording.facts, product.x, product.matrix, product.routes
    out, accumulate, n_tokens = product.out, product.accumulate, routes.n_places if routes else pending.x.count
    size, n_spans = (routes.tile, routes.n_spans) if routes else (n_tokens, 1)
    methods = {
        piece: choose_method(facts, piece.slab.format, size, matrix.padded_rows, bool(routes)) for piece in pieces
    }
    offsets, operands = _operand_offsets(facts, matrix, n_tokens, routes)
    for method in dict.fromkeys(methods.values()):
        place, grouped = operands.at(offsets[method[:2]]), method.kernel in ("xmx", "dot")
        to_operand(recording, pending, method.operand, method.tile, place, grouped, routes)
    for index, (piece, method) in enumerate(methods.items()):
        slab, tasks = piece.slab, count_tasks(method, piece.n_rows, n_tokens, n_spans, facts.lanes)
        recording.launch(
            kernel_for(slab.format, method, facts.lanes),
            tasks,
            ceil_div(_STREAMED_BYTES * tasks, n_spans * piece.n_rows * slab.format.row_bytes(matrix.padded_columns)),
            index > 0,
            weights=slab.buffer,
            n_rows=slab.n_rows,
            columns=matrix.padded_columns,
            operand=operands.at(offsets[method[:2]]),
            n_tokens=n_tokens,
            out=out.place.at(4 * piece.first_column),
            out_stride=out.stride,
            accumulate=accumulate,
            affine=matrix.affine and matrix.affine.at(4 * slab.first_row),
            affine_stride=matrix.padded_rows if matrix.affine else 0,
            expert_rows=piece.n_rows,
            first_row=piece.first_row,
            chosen=routes.chosen if routes else None,
            owners=routes.owners if routes else None,
            spans=routes.spans if routes else None,
            **({"tile": method.tile} if method.kernel == "cpu" else {}),
        )
