"""Prefill matmul of F16 or BF16 weights in 16-bit integers, on a CPU. Those multiply twice as fast as f32.

Each 256 columns of a token and of a weight row get a scale, and then round about as finely as FP16 does. Weights are
rounded anew for each batch, so they are still held once.
"""

from functools import cache
from typing import NamedTuple

from dequant import F32, Format
from graphs.matmul.problem import MatmulProblem
from graphs.rowwise import pending_row_code
from sycl_backend import (
    Argument,
    CommandGraph,
    DeviceFacts,
    Hardware,
    Kernel,
    Scratch,
    ceil_div,
    constants,
    read_cl,
    round_up,
)

_PANEL_COLUMNS = 256  # A strip's panel then stays in L1.
_MAX_TASK_TOKENS = 1024
_MIN_TASK_TOKENS = 256  # With fewer, rounding the weights takes a noticeable share of a task.
_TASKS_PER_CORE = 4
_TOKEN_SCALE_BYTES = 8


class _Tiling(NamedTuple):
    """The inner loop keeps the sums of this many vectors of weight rows, and this many tokens, in registers."""

    row_vectors: int
    tokens: int


def _tiling(hardware: Hardware) -> _Tiling:
    if hardware.winograd:
        return _Tiling(3, 4)
    return _Tiling(3, 8) if hardware.lanes == 16 else _Tiling(2, 4)


def suits(facts: DeviceFacts, problem: MatmulProblem) -> bool:
    """Say whether these kernels can do a matmul, and faster than the usual ones. F32 weights stay exact."""
    matrix = problem.matrix
    has_products = facts.hardware.family == "cpu" and facts.hardware.isa != "plain" and not facts.overrides.matmul
    is_16_bits = all(not format.quantized and format != F32 for format, _ in matrix.tensors)
    return has_products and is_16_bits and problem.is_prefill and not problem.routes and not matrix.is_mapped


def _layout_code(tiling: _Tiling) -> str:
    shape = constants(PANEL_COLUMNS=_PANEL_COLUMNS, ROW_VECTORS=tiling.row_vectors, COLUMNS=tiling.tokens)
    return shape + read_cl(__file__, "layout_cpu")


@cache
def _tokens_kernel(tiling: _Tiling) -> Kernel:
    return Kernel("round_tokens", _layout_code(tiling), pending_row_code(), read_cl(__file__, "tokens_cpu"))


@cache
def _matmul_kernel(format: Format, tiling: _Tiling) -> Kernel:
    return Kernel(
        "matmul_int16",
        _layout_code(tiling),
        constants(MAX_TASK_TOKENS=round_up(_MAX_TASK_TOKENS, tiling.tokens)),
        format.interleaved_code(vectors=True),
        read_cl(__file__, "../../attention/tiled_simd"),
        read_cl(__file__, "matmul_cpu"),
    )


def record(graph: CommandGraph, problem: MatmulProblem) -> None:
    """Record a dense matmul that `suits` these kernels."""
    hardware = graph.facts.hardware
    tiling = _tiling(hardware)
    matrix = problem.matrix
    n_tokens = problem.n_input_rows
    token_arguments = _record_tokens(graph, problem, tiling)
    for index, slab in enumerate(matrix.slabs):
        n_strips = ceil_div(slab.n_rows, tiling.row_vectors * hardware.lanes)
        parts_to_fill_cores = ceil_div(_TASKS_PER_CORE * hardware.compute_units, n_strips)
        n_parts = max(ceil_div(n_tokens, _MAX_TASK_TOKENS), min(parts_to_fill_cores, n_tokens // _MIN_TASK_TOKENS))
        task_tokens = round_up(ceil_div(n_tokens, n_parts), tiling.tokens)
        graph.launch(
            _matmul_kernel(slab.format, tiling),
            n_strips * ceil_div(n_tokens, task_tokens),
            grain=0,
            independent=index > 0,  # The launches write different results, so only the first waits for the tokens.
            weights=slab.buffer,
            n_rows=slab.n_rows,
            n_tokens=n_tokens,
            task_tokens=task_tokens,
            out=problem.out.place.at(4 * slab.first_row),
            out_stride=problem.out.stride,
            accumulate=problem.accumulate,
            affine=matrix.affine.at(4 * slab.first_row) if matrix.affine else None,
            affine_stride=matrix.padded_rows if matrix.affine else 0,
            **token_arguments,
        )


def _record_tokens(graph: CommandGraph, problem: MatmulProblem, tiling: _Tiling) -> dict[str, Argument]:
    """Record the launch that rounds the tokens, and return the arguments that describe its results."""
    columns = problem.matrix.padded_columns
    padded_tokens = round_up(problem.n_input_rows, tiling.tokens)
    n_token_panels = padded_tokens * ceil_div(columns, _PANEL_COLUMNS)
    code_bytes = 2 * _PANEL_COLUMNS * n_token_panels
    scratch = Scratch(("operands", columns), code_bytes + _TOKEN_SCALE_BYTES * n_token_panels)
    arguments: dict[str, Argument] = {
        "columns": columns,
        "codes": scratch.at(0),
        "scales": scratch.at(code_bytes),
        "padded_tokens": padded_tokens,
    }
    graph.launch(
        _tokens_kernel(tiling),
        problem.n_input_rows,
        grain=tiling.tokens,
        independent=False,
        function=problem.input.function,
        **problem.input.arguments,
        **arguments,
    )
    return arguments
