"""Lists the matmul kernels for `syclama-test-ops budget`, with their input's kernel and Gated DeltaNet's.

That command compiles each listed kernel for an Intel GPU that need not be here, and counts the instructions and
register spills in its assembly. Each `Row` here is one line of its report. A row's `Pass` stands for one trip of the
kernel's main loop: with `nbytes` the count is set against the time to read that many bytes, and without against the
time of its matrix (XMX) instructions. For a row with no `Pass`, only registers and spills are reported.

Each kernel is obtained by recording its operation at a real model's sizes. Nothing is allocated or run.
"""

from collections.abc import Iterator
from itertools import product

from bench.budget.rows import Pass, Row, last_kernel
from dequant import F32, FORMATS, Format
from graphs.experts import ExpertMatrices, fused_experts
from graphs.int8 import Int8Prefill
from graphs.matmul import Matrix, int8, matmul, split_k
from graphs.matmul.kernels import GROUPS, decode_chunk, gpu_kernels, variant_name, xmx_turn_columns
from graphs.moe import Router, route
from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from sycl_backend import Buffer, CommandGraph, DeviceFacts

_FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0", "mxfp4", "iq4_xs", "q2_0", "f8_e4m3")
_N_COLUMNS = 4096
_N_ROWS = 14336
_N_EXPERTS = 128
_N_EXPERTS_USED = 8
_ROWS_PER_EXPERT = 768


def _record(facts: DeviceFacts, format: Format, n_tokens: int, routed: bool, candidate: str = "dot") -> CommandGraph:
    """Record a matmul that uses the named kernel for prefill. `routed` makes it a MoE matmul."""
    graph = CommandGraph(facts.with_overrides(only_variant=variant_name(candidate, format, routed)))
    n_rows = _N_EXPERTS * _ROWS_PER_EXPERT if routed else _N_ROWS
    matrix = Matrix(facts, _N_COLUMNS, [(format, n_rows)])
    routes = route(graph, Rows.scratch(n_tokens, _N_EXPERTS), Router(_N_EXPERTS_USED)) if routed else None
    matmul(graph, Rows.scratch(n_tokens, _N_COLUMNS), matrix, routes=routes)
    return graph


def _decode_row(facts: DeviceFacts, format: Format, routed: bool) -> Row:
    kernel = last_kernel(_record(facts, format, 1, routed), "matmul_decode")
    # In one trip, a sub-group reads a chunk of columns from GROUPS weight rows for each of its lanes.
    one_chunk = Pass(nbytes=GROUPS * facts.hardware.lanes * format.row_bytes(decode_chunk(format)))
    return Row(f"{'experts' if routed else 'matmul'} {format} decode", kernel, one_chunk)


def _split_k_rows(facts: DeviceFacts, format: Format) -> Iterator[Row]:
    for n_tokens in (8, 16, 32):
        groups, _ = split_k.shape_for(n_tokens)
        one_turn = Pass(nbytes=groups * facts.hardware.lanes * format.row_bytes(xmx_turn_columns(format)))
        graph = _record(facts, format, n_tokens, routed=False, candidate=split_k.CANDIDATE)
        yield Row(f"matmul {format} {n_tokens} tokens", last_kernel(graph, "matmul_split_k"), one_turn)


def _format_rows(facts: DeviceFacts, format: Format, routed: bool) -> Iterator[Row]:
    label = f"{'experts' if routed else 'matmul'} {format}"
    # The first candidate is the default, and its row is called "512 tokens". The others have their own names.
    for index, candidate in enumerate(gpu_kernels(facts, format, routed)[:-1]):
        prefill = _record(facts, format, 512, routed, candidate)
        yield Row(f"{label} {candidate if index else '512 tokens'}", last_kernel(prefill, "matmul"), Pass())

    yield _decode_row(facts, format, routed)

    small_batch = _record(facts, format, 32, routed)
    # Floating-point weights take two nested loops, and a pass stands for a single one.
    one_block = Pass(nbytes=facts.hardware.lanes * format.block_bytes) if format.quantized else None
    yield Row(f"{label} few tokens", last_kernel(small_batch, "matmul_dot"), one_block)


def _fused_experts_rows(facts: DeviceFacts, format: Format) -> Iterator[Row]:
    graph = CommandGraph(facts)
    gate_up = Matrix(facts, _N_COLUMNS, [(format, 2 * _N_EXPERTS * _ROWS_PER_EXPERT)])
    down = Matrix(facts, _ROWS_PER_EXPERT, [(format, _N_EXPERTS * _N_COLUMNS)])
    routes = route(graph, Rows.scratch(512, _N_EXPERTS), Router(_N_EXPERTS_USED))
    x = Rows.scratch(512, _N_COLUMNS)
    matrices = ExpertMatrices(gate_up, RowFunction.SWIGLU, down)
    fused_experts(graph, LazyRows(x), matrices, routes, x, accumulate=True)
    kernels = [kernel for kernel in graph.kernels if kernel.name == "matmul_grouped"]
    for stage, kernel in zip(("gate and up", "down"), kernels, strict=True):
        yield Row(f"experts {format} fused {stage}", kernel, Pass())


def _int8_rows(facts: DeviceFacts) -> Iterator[Row]:
    def record(format: Format, candidate: str, x: LazyRows) -> CommandGraph:
        graph = CommandGraph(facts.with_overrides(only_variant=variant_name(candidate, format, routed=False)))
        matmul(graph, x, Matrix(facts, x.x.width, [(format, _N_ROWS)]), int8=Int8Prefill.ALWAYS)
        return graph

    q4_0 = FORMATS["q4_0"]
    candidates = int8.candidates(facts, q4_0, routed=False)
    x = LazyRows(Rows.scratch(2048, _N_COLUMNS))
    for candidate in candidates:
        yield Row(f"matmul {candidate}", last_kernel(record(q4_0, candidate, x), "matmul"), Pass())
    for format in FORMATS.values():
        if format != F32:
            yield Row(f"int8 weights {format}", last_kernel(record(format, candidates[0], x), "requantize"))
    # The last two widths are no multiples of 1,024, and have smaller Hadamard matrices.
    for function, width in product((RowFunction.RMS_NORM, RowFunction.SWIGLU), (5120, 17408, 11008, 2880)):
        graph = record(q4_0, candidates[0], LazyRows(Rows.scratch(2048, width), function))
        yield Row(f"int8 inputs {function.name.lower()} {width}", last_kernel(graph, "rotate_inputs"))


def _delta_rule_row(facts: DeviceFacts) -> Row:
    # The buffers are never read. The shape is Qwen 3.5's: 16 key heads and 32 value heads, each of 128 values.
    graph = CommandGraph(facts)
    x = Rows.scratch(1, 64)
    unused = Buffer(1 << 20)
    pool = StatePool(DeltaShape(16, 32, 128, 128, 4), 1)
    delta_rule(graph, pool, unused, 1, DeltaWeights(unused, unused, unused), x, x, x)
    return Row("delta rule", last_kernel(graph, "delta"))


def rows(facts: DeviceFacts) -> Iterator[Row]:
    for routed, name in product((False, True), _FORMATS):
        yield from _format_rows(facts, FORMATS[name], routed)
    for name in _FORMATS:
        yield from _fused_experts_rows(facts, FORMATS[name])
        yield from _split_k_rows(facts, FORMATS[name])
    for name, format in FORMATS.items():
        if name not in _FORMATS and format.bits >= 4:
            yield _decode_row(facts, format, routed=False)
    q4_0 = FORMATS["q4_0"]
    for label, n_tokens, candidate in (("512 tokens", 512, gpu_kernels(facts, q4_0)[0]), ("few tokens", 8, "dot")):
        graph = _record(facts, q4_0, n_tokens, routed=False, candidate=candidate)
        yield Row(f"rowwise {label}", last_kernel(graph, "rowwise"))
    router = _record(facts, FORMATS["f32"], 512, routed=False, candidate="float")
    yield Row("matmul f32 512 tokens", last_kernel(router, "matmul_float"))
    yield from _int8_rows(facts)
    yield _delta_rule_row(facts)
