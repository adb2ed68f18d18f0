"""The budget's rows for matmul, and for the kernels around it."""

from collections.abc import Iterator
from dataclasses import replace

from bench.budget.rows import Pass, Row, recorded
from dequant import FORMATS, Format
from graphs.matmul import Matrix, matmul
from graphs.recurrent import DeltaShape, DeltaWeights, StatePool, delta_rule
from graphs.routing import route
from graphs.rows import Rows
from sycl_backend import Buffer, DeviceFacts, Recording

_FORMATS = ("q4_0", "q4_k", "q6_k", "q8_0")
_COLUMNS, _ROWS = 4096, 14336
_EXPERTS, _USED, _EXPERT_ROWS = 128, 8, 768


def _record(facts: DeviceFacts, format: Format, n_tokens: int, routed: bool) -> Recording:
    recording = Recording(replace(facts, matmul="own"))
    matrix = Matrix(facts, _COLUMNS, [(format, _EXPERTS * _EXPERT_ROWS if routed else _ROWS)])
    routes = route(recording, Rows.scratch(n_tokens, _EXPERTS), _USED) if routed else None
    matmul(recording, Rows.scratch(n_tokens, _COLUMNS), matrix, routes=routes)
    return recording


def rows(facts: DeviceFacts) -> Iterator[Row]:
    for kind, routed in (("matmul", False), ("experts", True)):
        for name in _FORMATS:
            format = FORMATS[name]
            yield Row(f"{kind} {name} 512 tokens", recorded(_record(facts, format, 512, routed), "matmul"), Pass())
            one_block = Pass(nbytes=facts.lanes * format.block_bytes)
            yield Row(f"{kind} {name} decode", recorded(_record(facts, format, 1, routed), "matmul"), one_block)
    for label, n_tokens in (("512 tokens", 512), ("decode", 1)):
        yield Row(f"rowwise {label}", recorded(_record(facts, FORMATS["q4_0"], n_tokens, False), "rowwise"))
    recording, x, anything = Recording(facts), Rows.scratch(1, 64), Buffer(1 << 20)
    pool = StatePool(DeltaShape(16, 32, 128, 128, 4), 1)
    delta_rule(recording, pool, anything, 1, DeltaWeights(anything, anything, anything), x, x, x)
    yield Row("delta rule", recorded(recording, "delta"))
