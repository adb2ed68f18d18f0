"""The budget's rows for matmul, and for the kernels around it."""

from collections.abc import Iterator
from itertools import product

from bench.budget.rows import Pass, Row, recorded
from dequant import FORMATS, Format
from graphs.matmul import Matrix, matmul
from graphs.matmul.kernels import DECODE_CHUNK, GROUPS, gpu_kernels, variant_name, xmx_shapes
from graphs.moe import Router, route
from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.rows import Rows
from sycl_backend import Buffer, CommandGraph, DeviceFacts

_FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0", "mxfp4", "iq4_xs")
_COLUMNS, _ROWS = 4096, 14336
_EXPERTS, _USED, _EXPERT_ROWS = 128, 8, 768


def _record(facts: DeviceFacts, format: Format, n_tokens: int, routed: bool, candidate: str = "dot") -> CommandGraph:
    graph = CommandGraph(facts.with_overrides(only_variant=variant_name(candidate, format, routed)))
    matrix = Matrix(facts, _COLUMNS, [(format, _EXPERTS * _EXPERT_ROWS if routed else _ROWS)])
    routes = route(graph, Rows.scratch(n_tokens, _EXPERTS), Router(_USED)) if routed else None
    matmul(graph, Rows.scratch(n_tokens, _COLUMNS), matrix, routes=routes)
    return graph


def _format_rows(facts: DeviceFacts, format: Format, routed: bool) -> Iterator[Row]:
    label = f"{'experts' if routed else 'matmul'} {format}"
    for index, candidate in enumerate(xmx_shapes(facts, format, routed)):
        kernel = recorded(_record(facts, format, 512, routed, candidate), "matmul_xmx")
        yield Row(f"{label} {candidate if index else '512 tokens'}", kernel, Pass())
    one_chunk = Pass(nbytes=GROUPS * facts.hardware.lanes * format.row_bytes(DECODE_CHUNK))
    yield Row(f"{label} decode", recorded(_record(facts, format, 1, routed), "matmul_decode"), one_chunk)
    one_block = Pass(nbytes=facts.hardware.lanes * format.block_bytes)
    yield Row(f"{label} few tokens", recorded(_record(facts, format, 32, routed), "matmul_dot"), one_block)


def rows(facts: DeviceFacts) -> Iterator[Row]:
    """A format's row for 512 tokens is its first candidate, and the others follow by name."""
    for routed, name in product((False, True), _FORMATS):
        yield from _format_rows(facts, FORMATS[name], routed)
    format = FORMATS["q4_0"]
    for label, n_tokens, candidate in (("512 tokens", 512, gpu_kernels(facts, format)[0]), ("few tokens", 8, "dot")):
        yield Row(f"rowwise {label}", recorded(_record(facts, format, n_tokens, False, candidate), "rowwise"))
    graph, x, anything = CommandGraph(facts), Rows.scratch(1, 64), Buffer(1 << 20)
    pool = StatePool(DeltaShape(16, 32, 128, 128, 4), 1)
    delta_rule(graph, pool, anything, 1, DeltaWeights(anything, anything, anything), x, x, x)
    yield Row("delta rule", recorded(graph, "delta"))
