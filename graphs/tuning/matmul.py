"""The tuner's benchmark for a product of activations and weights, in a dense layer or a mixture of experts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphs.matmul import Matrix, matmul
from graphs.matmul.kernels import variant_name
from graphs.matmul.multiply import MatmulCase, prefill_variants
from graphs.moe import Router, route
from graphs.rows import ROW_STEP, Rows
from graphs.rowwise import LazyRows, RowFunction, gated, rms_norm
from graphs.tuning import blocks, reference
from graphs.tuning.benchmark import (
    LOW_PRECISION_NMSE,
    Benchmark,
    Expected,
    Workload,
    random_normal,
    repeat_start,
    upload_rows,
)
from sycl_backend import CommandGraph, Device, DeviceFacts, Hardware, TuningKey, ceil_div

# A trial, which checks a kernel's results, has these sizes. The rows are those of all experts together.
_TRIAL_ROWS = 96
_TRIAL_EXPERTS = 3
_TRIAL_EXPERTS_USED = 2
_TRIAL_PREFILL_TOKENS = (70,)
_TRIAL_DECODE_TOKENS = (1, 5)
_EPSILON = 1e-5

# Prefill is timed with this many tokens, and at most this many bytes of weights, by the kind of device.
_PREFILL_TOKENS = {"gpu": 512, "cpu": 128}
_MAX_PREFILL_BYTES = {"gpu": 192 << 20, "cpu": 8 << 20}
_MIN_TOKENS_PER_EXPERT = 16
# Decode is timed with this many bytes of weights, which must not fit in a cache.
_DECODE_BYTES = 192 << 20


class _WorkloadSize(NamedTuple):
    """In an MoE layer, `n_rows` are those of one expert. For a dense matrix, `n_experts` is 0 and `n_used` is 1."""

    n_tokens: int
    n_rows: int
    n_experts: int
    n_used: int


def _make_input(device: Device, function: RowFunction, x: np.ndarray) -> tuple[LazyRows, np.ndarray]:
    """Apply the norm or activation that is fused into the matmul to `x`, lazily on the device and now with NumPy."""
    rows = upload_rows(device, x)
    if function == RowFunction.IDENTITY:
        return LazyRows(rows), x.astype(np.float64)
    second = random_normal(3, *x.shape)
    if function == RowFunction.RMS_NORM:
        norm_weight = second[0]
        return rms_norm(rows, device.upload(norm_weight), _EPSILON), reference.rms_norm(x, norm_weight, _EPSILON)
    activation = getattr(reference, function.name.lower())
    return gated(function, rows, upload_rows(device, second)), activation(x, second)


def _random_affine(n_rows: int) -> np.ndarray:
    """Make a scale and a bias for each output row, as [2][row]."""
    return random_normal(5, 2, n_rows)


def _select_experts(products: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Keep each token's best experts of `products`, [token][expert * row]. The result is [token * choice][row]."""
    n_tokens, n_experts = scores.shape
    chosen = np.argsort(-scores)[:, :_TRIAL_EXPERTS_USED, None]
    selected = np.take_along_axis(products.reshape(n_tokens, n_experts, -1), chosen, 1)
    return selected.reshape(n_tokens * _TRIAL_EXPERTS_USED, -1)


@dataclass(frozen=True)
class MatmulBenchmark(Benchmark):
    """Chooses among the kernels, ours and oneDNN's, for one of a model's matmuls in prefill or in decode."""

    case: MatmulCase

    @property
    def key(self) -> TuningKey:
        return self.case.tuning_key

    def variants(self, facts: DeviceFacts) -> list[str]:
        format = self.case.format
        routed = self.case.n_experts > 0
        if self.case.is_prefill:
            return list(prefill_variants(facts, format, routed))
        # Decode has no choice to make. On a GPU, the name "dot" covers the kernels for one token and for a few.
        return [variant_name("dot" if facts.hardware.family == "gpu" else "cpu", format, routed)]

    def _random_matrix(self, device: Device, n_rows: int, n_distinct: int) -> tuple[Matrix, np.ndarray]:
        """Upload weights whose first `n_distinct` rows are random and then repeat. Also return those rows' bytes."""
        format = self.case.format
        columns = self.case.columns
        matrix = Matrix(device.facts, columns, [(format, n_rows)], self.case.affine)
        device.allocate(matrix.buffers, "tuning")
        data = blocks.random_blocks(np.random.default_rng(0), format.name, n_distinct, columns, columns**-0.5)
        matrix.upload(device, 0, data, device.buffer(data.nbytes))
        repeat_start(device, matrix.slabs[0].buffer, n_distinct * format.row_bytes(matrix.padded_columns))
        if matrix.affine:
            matrix.write_affine(device, 0, *_random_affine(n_rows))
        return matrix, data

    def trial(self, device: Device, graph: CommandGraph) -> list[Expected]:
        case = self.case
        matrix, data = self._random_matrix(device, _TRIAL_ROWS, _TRIAL_ROWS)
        weights = blocks.dequantize(data, case.format.name)
        outputs = []
        for n_tokens in _TRIAL_PREFILL_TOKENS if case.is_prefill else _TRIAL_DECODE_TOKENS:
            device_x, host_x = _make_input(device, case.function, random_normal(2, n_tokens, case.columns))
            expected = host_x @ weights.T
            if case.affine:
                scales, biases = _random_affine(_TRIAL_ROWS)
                expected = expected * scales + biases
            routes = None
            if case.n_experts:
                scores = random_normal(4, n_tokens, _TRIAL_EXPERTS)
                routes = route(graph, upload_rows(device, scores), Router(_TRIAL_EXPERTS_USED))
                expected = _select_experts(expected, scores)
            initial_out = random_normal(1, *expected.shape)
            if case.accumulate:
                expected = expected + initial_out
            out = upload_rows(device, initial_out)
            matmul(graph, device_x, matrix, out, case.accumulate, routes)
            outputs.append(Expected(out, expected, LOW_PRECISION_NMSE))
        return outputs

    def _rows_within(self, nbytes: int, hardware: Hardware) -> int:
        """Count the weight rows, a multiple of ROW_STEP, that fit both in `nbytes` and in half of an allocation."""
        limit = min(nbytes, hardware.max_allocation_bytes // 2)
        row_bytes = self.case.format.row_bytes(self.case.columns)
        return max(1, limit // (row_bytes * ROW_STEP)) * ROW_STEP

    def _workload_size(self, hardware: Hardware) -> _WorkloadSize:
        case = self.case
        if not case.is_prefill:
            return _WorkloadSize(n_tokens=1, n_rows=self._rows_within(_DECODE_BYTES, hardware), n_experts=0, n_used=1)
        max_rows = self._rows_within(_MAX_PREFILL_BYTES[hardware.kind], hardware)
        n_rows = min(case.n_rows, max_rows)
        n_tokens = _PREFILL_TOKENS[hardware.kind]
        if not case.n_experts:
            return _WorkloadSize(n_tokens, n_rows, n_experts=0, n_used=1)
        # Take fewer experts than the model has, but give each as many tokens as it would get in the model.
        n_experts = min(case.n_experts, max_rows // n_rows)
        n_used = min(case.n_used, n_experts)
        tokens_per_expert = max(n_tokens * case.n_used // case.n_experts, _MIN_TOKENS_PER_EXPERT)
        return _WorkloadSize(ceil_div(tokens_per_expert * n_experts, n_used), n_rows, n_experts, n_used)

    def workload(self, device: Device) -> Workload | None:
        case = self.case
        if case.n_experts and not case.is_prefill:
            return None
        n_tokens, n_rows, n_experts, n_used = self._workload_size(device.hardware)
        matrix, _ = self._random_matrix(device, n_rows * max(n_experts, 1), ROW_STEP)
        x, _ = _make_input(device, case.function, random_normal(2, n_tokens, case.columns))
        scores = upload_rows(device, random_normal(4, n_tokens, n_experts)) if n_experts else None
        n_outputs = n_tokens * n_used
        out = Rows(device.buffer(4 * n_outputs * n_rows).at(0), n_outputs, n_rows, n_rows)
        device.write(out.place, np.zeros(n_rows, np.float32))
        repeat_start(device, out.place.buffer, 4 * n_rows)

        def record(graph: CommandGraph, variant: str) -> None:
            routes = route(graph, scores, Router(n_used)) if scores else None
            matmul(graph, x, matrix, out, case.accumulate, routes)

        flops = 2 * n_outputs * n_rows * case.columns
        return Workload(record, flops, matrix.padded_rows * case.format.row_bytes(case.columns))
