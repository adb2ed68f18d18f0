"""The int8 matmul on a CPU: one launch rotates and rounds the tokens, and the next requantize weights and multiply.

A task takes as many weight rows as fit in its core's L2 once they are bytes. Rows of more than PANEL_COLUMNS would
leave room for too few, so they are cut into panels, and each panel has its own scales.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from dequant import Format
from graphs.cache.store import hadamard_code
from graphs.matmul import own_kernels
from graphs.matmul.int8.rotation import hadamard_size, rotation_code
from graphs.matmul.kernels import cpu_reader
from graphs.matmul.problem import MatmulProblem, Subproblem
from graphs.rows import ROW_STEP, real_count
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

CANDIDATE = "int8"
PANEL_COLUMNS = 4096
_GROUPS = 2  # A strip has this many groups of rows, and a group has a row for each vector lane.
_CHUNK_COLUMNS = 64
_TOKEN_SCALE_BYTES = 8
# A sub-block of rotated weights is 16 vectors. With a gap, those that meet in a butterfly lie in different cache sets.
_SUB_VECTORS = 16
_SUB_STRIDE = _SUB_VECTORS + 1
_MAX_TASK_ROWS = 256

# Requantizing the weights pays from this many tokens on, as measured on Zen 5 against the fastest format, Q4_K. These
# are not timed on the user's machine, so that a prompt gives the same logits in every run.
_MIN_TOKENS = {"avx512-vnni": 192, "avx-vnni": 128}
_MIN_AMX_TOKENS = 256  # This one is estimated from instruction counts.
# AVX2 takes four instructions for a product of whole bytes. That beats only the kernel for weights with 8-bit codes.
_MIN_AVX2_TOKENS = 256


class _Tiling(NamedTuple):
    tokens: int
    """The inner loop keeps the sums of this many tokens and one strip in registers."""
    weight_offset: int
    """It is added to each weight's code, if the byte product needs one side to be unsigned."""
    panel_bytes: int
    """A task's requantized weights take at most this much, which is half of L2 in most cores of the kind."""


def _tiling(hardware: Hardware) -> _Tiling:
    if hardware.amx:
        return _Tiling(tokens=32, weight_offset=0, panel_bytes=1 << 20)
    if hardware.sums_pairs:
        return _Tiling(tokens=hardware.lanes // 2, weight_offset=0, panel_bytes=256 << 10)
    return _Tiling(tokens=12 if hardware.lanes == 16 else 6, weight_offset=128, panel_bytes=512 << 10)


def candidates(facts: DeviceFacts, format: Format) -> list[str]:
    return [CANDIDATE]


def min_tokens(facts: DeviceFacts, format: Format, n_rows: int, columns: int) -> int | None:
    hardware = facts.hardware
    if hardware.amx:
        return _MIN_AMX_TOKENS
    if hardware.isa == "avx2" and format.code_bits == 8:
        return _MIN_AVX2_TOKENS
    return _MIN_TOKENS.get(hardware.isa)


def _shared_code(tiling: _Tiling) -> str:
    shape = constants(PANEL_COLUMNS=PANEL_COLUMNS, TOKENS=tiling.tokens, WEIGHT_OFFSET=tiling.weight_offset)
    return shape + rotation_code() + read_cl(__file__, "layout_cpu") + read_cl(__file__, "hadamard_cpu")


@cache
def _tokens_kernel(tiling: _Tiling) -> Kernel:
    vectors = constants(VECTOR="vfloat", VECTORS_PER_SUB="(32 / LANES)")
    parts = [vectors, _shared_code(tiling), pending_row_code(), hadamard_code()]
    return Kernel("rotate_tokens", *parts, read_cl(__file__, "tokens_cpu"))


@cache
def _matmul_kernel(format: Format, tiling: _Tiling, amx: bool, mapped: bool) -> Kernel:
    return Kernel(
        "matmul_int8",
        constants(VECTOR="vshort", VECTORS_PER_SUB=_SUB_VECTORS),
        _shared_code(tiling),
        constants(GROUPS=_GROUPS, SUB_STRIDE=_SUB_STRIDE, MAX_TASK_ROWS=_MAX_TASK_ROWS),
        cpu_reader(format, mapped),
        read_cl(__file__, "shorts_cpu"),
        read_cl(__file__, "weights_cpu"),
        read_cl(__file__, "products_amx_cpu" if amx else "products_cpu"),
        read_cl(__file__, "matmul_cpu"),
    )


class TaskRange(NamedTuple):
    """`n_tasks` tasks of `task_rows` each, from `first_row` on."""

    first_row: int
    task_rows: int
    n_tasks: int


def cut_tasks(n_rows: int, max_task_rows: int, n_cores: int) -> Iterator[TaskRange]:
    """Cut the rows into long tasks, which read the tokens least often, and then shorter ones, to finish together."""
    first_row = 0
    task_rows = max_task_rows
    while task_rows > ROW_STEP:
        if task_rows * n_cores <= n_rows:
            # Half a task for each core is left over. That is what the others must fill while the last of these runs.
            n_tasks = max(0, n_rows - first_row - n_cores * task_rows // 2) // task_rows
            yield TaskRange(first_row, task_rows, n_tasks)
            first_row += n_tasks * task_rows
        task_rows = round_up(task_rows // 2, ROW_STEP)
    yield TaskRange(first_row, ROW_STEP, (n_rows - first_row) // ROW_STEP)


def record(graph: CommandGraph, problem: MatmulProblem, choices: Mapping[Subproblem, str | None]) -> None:
    hardware = graph.facts.hardware
    tiling = _tiling(hardware)
    matrix = problem.matrix
    token_arguments = _record_tokens(graph, problem, tiling)

    panel_columns = min(round_up(matrix.padded_columns, _CHUNK_COLUMNS), PANEL_COLUMNS)
    max_task_rows = min(tiling.panel_bytes // panel_columns // ROW_STEP * ROW_STEP, _MAX_TASK_ROWS)
    rotated_bytes = panel_columns // 32 * _SUB_STRIDE * 4 * hardware.lanes
    worker_bytes = rotated_bytes + max_task_rows * panel_columns
    workspace = Scratch("requantized weights", hardware.compute_units * worker_bytes)

    n_steps = len(graph.steps)
    for slab in (subproblem.slab for subproblem in choices):
        for first_row, task_rows, n_tasks in cut_tasks(slab.n_rows, max_task_rows, hardware.compute_units):
            row_offset = 4 * (slab.first_row + first_row)
            graph.launch(
                _matmul_kernel(slab.format, tiling, hardware.amx, matrix.is_mapped),
                n_tasks,
                grain=0,
                # The launches write different results, so only the first has to wait for the tokens.
                independent=len(graph.steps) > n_steps,
                weights=slab.buffer.at(first_row * slab.format.row_bytes(matrix.padded_columns)),
                task_rows=task_rows,
                n_tokens=problem.n_input_rows,
                out=problem.out.place.at(row_offset),
                out_stride=problem.out.stride,
                accumulate=problem.accumulate,
                affine=matrix.affine.at(row_offset) if matrix.affine else None,
                affine_stride=matrix.padded_rows if matrix.affine else 0,
                workspace=workspace,
                worker_bytes=worker_bytes,
                words_offset=rotated_bytes,
                damage=matrix.damage,
                **token_arguments,
            )


def _record_tokens(graph: CommandGraph, problem: MatmulProblem, tiling: _Tiling) -> dict[str, Argument]:
    """Record the launch that prepares the tokens, and return the arguments that describe its results."""
    columns = problem.matrix.padded_columns
    padded_tokens = round_up(problem.n_input_rows, tiling.tokens)
    code_bytes = padded_tokens * round_up(columns, _CHUNK_COLUMNS)
    scale_bytes = padded_tokens * ceil_div(columns, PANEL_COLUMNS) * _TOKEN_SCALE_BYTES
    # A context sizes its memory from its largest batch. That must also serve the batches that are too small for int8.
    others = own_kernels.operand_scratch(graph.facts, problem)
    scratch = Scratch(others.kind, max(others.nbytes, code_bytes + scale_bytes))
    arguments: dict[str, Argument] = {
        "columns": columns,
        "hadamard_size": hadamard_size(columns),
        "codes": scratch.at(0),
        "scales": scratch.at(code_bytes),
        "padded_tokens": padded_tokens,
        **real_count(problem.n_input_rows),
    }
    graph.launch(
        _tokens_kernel(tiling),
        problem.n_input_rows,
        grain=1,
        independent=False,
        function=problem.input.function,
        **problem.input.arguments,
        **arguments,
    )
    return arguments
