"""Matmul, for the tuner."""

from dataclasses import dataclass

import numpy as np

from graphs.matmul import Matrix, matmul
from graphs.matmul.kernels import variant_name
from graphs.matmul.multiply import MatmulCase, prefill_variants
from graphs.moe import Router, route
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows, RowFunction, gated, rms_norm
from graphs.tuning import blocks, reference
from graphs.tuning.benchmark import NARROW_NMSE, Benchmark, Expected, Workload, normal, repeat_start, upload_rows
from sycl_backend import CommandGraph, Device, DeviceFacts, TuningKey, ceil_div

_ROWS, _EXPERTS, _USED = 96, 3, 2  # of a trial
_TIMED_TOKENS = {"gpu": 512, "cpu": 128}
_TIMED_BYTES = {"gpu": 192 << 20, "cpu": 8 << 20}  # of a prompt's weights, at the most
_STREAMED_BYTES = 192 << 20  # of decode's, which must not fit in a cache
_CHOICES = 16  # for each expert, at the least


def _pending(device: Device, function: RowFunction, x: np.ndarray) -> tuple[LazyRows, np.ndarray]:
    """`function` of `x`, for the device and from the host."""
    rows, other = upload_rows(device, x), normal(3, *x.shape)
    if function == RowFunction.IDENTITY:
        return LazyRows(rows), x.astype(np.float64)
    if function == RowFunction.RMS_NORM:
        return rms_norm(rows, device.upload(other[0]), 1e-5), reference.rms_norm(x, other[0], 1e-5)
    return gated(function, rows, upload_rows(device, other)), getattr(reference, function.name.lower())(x, other)


@dataclass(frozen=True)
class MatmulBenchmark(Benchmark):
    case: MatmulCase

    @property
    def key(self) -> TuningKey:
        return self.case.tuning_key

    def variants(self, facts: DeviceFacts) -> list[str]:
        format, routed = self.case.format, bool(self.case.n_experts)
        if self.case.is_prefill:
            return list(prefill_variants(facts, format, routed))
        return [variant_name("dot" if facts.hardware.family == "gpu" else "cpu", format, routed)]

    def _matrix(self, device: Device, n_rows: int, n_distinct: int) -> tuple[Matrix, np.ndarray]:
        """Random weights, of which the first `n_distinct` rows repeat, and those rows' blocks."""
        format, columns = self.case.format, self.case.columns
        matrix = Matrix(device.facts, columns, [(format, n_rows)], self.case.affine)
        device.allocate(matrix.buffers, "tuning")
        data = blocks.random_blocks(np.random.default_rng(0), format.name, n_distinct, columns, columns**-0.5)
        matrix.upload(device, 0, data, device.buffer(data.nbytes))
        repeat_start(device, matrix.slabs[0].buffer, n_distinct * format.row_bytes(matrix.padded_columns))
        if matrix.affine:
            matrix.write_affine(device, 0, *normal(5, 2, n_rows))
        return matrix, data

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        case, expected = self.case, []
        matrix, data = self._matrix(device, _ROWS, _ROWS)
        weights = blocks.dequantize(data, case.format.name)
        factors, offsets = normal(5, 2, _ROWS) if case.affine else (1, 0)
        for n_tokens in (70,) if case.is_prefill else (1, 5):
            x, exact = _pending(device, case.function, normal(2, n_tokens, case.columns))
            product, routes = exact @ weights.T * factors + offsets, None
            if case.n_experts:
                routes = route(graph, upload_rows(device, scores := normal(4, n_tokens, _EXPERTS)), Router(_USED))
                chosen = np.argsort(-scores)[:, :_USED, None]
                product = np.take_along_axis(product.reshape(n_tokens, _EXPERTS, -1), chosen, 1)
                product = product.reshape(n_tokens * _USED, -1)
            out = upload_rows(device, start := normal(1, *product.shape))
            matmul(graph, x, matrix, out, case.accumulate, routes)
            expected.append(Expected(out, product + case.accumulate * start, NARROW_NMSE))
        return expected

    def workload(self, device: Device) -> Workload | None:
        case, facts = self.case, device.facts
        row_bytes, n_tokens, n_experts = (
            case.format.row_bytes(case.columns),
            _TIMED_TOKENS[facts.hardware.kind],
            case.n_experts,
        )
        most_bytes = min(
            _TIMED_BYTES[facts.hardware.kind] if case.is_prefill else _STREAMED_BYTES,
            facts.hardware.max_allocation_bytes // 2,
        )
        most_rows = max(1, most_bytes // (row_bytes * ROW_STEP)) * ROW_STEP
        n_rows, n_used = min(case.n_rows, most_rows), 1
        if not case.is_prefill:
            if n_experts:
                return None
            n_rows, n_tokens = most_rows, 1
        elif n_experts:  # fewer of them, each with as many tokens
            n_experts = min(n_experts, most_rows // n_rows)
            n_used = min(case.n_used, n_experts)
            n_tokens = ceil_div(max(n_tokens * case.n_used // case.n_experts, _CHOICES) * n_experts, n_used)
        matrix, _ = self._matrix(device, n_rows * max(n_experts, 1), ROW_STEP)
        x, _ = _pending(device, case.function, normal(2, n_tokens, case.columns))
        scores = upload_rows(device, normal(4, n_tokens, n_experts)) if n_experts else None
        out = Rows(device.buffer(4 * n_tokens * n_used * n_rows).at(0), n_tokens * n_used, n_rows, n_rows)
        device.write(out.place, np.zeros(n_rows, np.float32))
        repeat_start(device, out.place.buffer, 4 * n_rows)

        def record(graph: CommandGraph, variant: str) -> None:
            matmul(graph, x, matrix, out, case.accumulate, route(graph, scores, Router(n_used)) if scores else None)

        return Workload(record, 2 * out.count * n_rows * case.columns, matrix.padded_rows * row_bytes)
