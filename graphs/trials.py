"""The guard for untried hardware: before its first use, each fast GPU kernel must match a plain one on a small case."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from dequant import Format
from graphs.attention import AttentionSpec, Call, Policy, attend, gpu, onednn_layout, plan
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, PageTable, store
from graphs.matmul import Matrix, matmul
from graphs.matmul.methods import gpu_kernels, variant_name
from graphs.recurrent import DeltaShape, DeltaWeights, Move, StatePool, delta_rule
from graphs.routing import route
from graphs.rows import Rows
from graphs.rowwise import rms_norm
from sycl_backend import Buffer, Device, DeviceFacts, Error, Recording, Replay
from sycl_backend.verdicts import judge

_LIMIT, _F32_LIMIT = 5e-4, 1e-6  # of the normalized mean squared error
_ROWS, _COLUMNS, _EXPERTS = 96, 2304, 3
_KV_HEADS, _KEYS = 2, 300
Outputs = dict[Buffer, float]  # the floats that a case will write, and the limit for each
Trial = Callable[[Device, Recording], Outputs]


def _results(device: Device, recording: Recording, outputs: Outputs) -> list[np.ndarray]:
    Replay(device, recording).run()
    return [device.read(buffer, buffer.nbytes // 4).astype(np.float64) for buffer in outputs]


def _vet(device: Device, variant: str, trial: Trial) -> None:
    facts: DeviceFacts = device.facts
    if (
        os.environ.get("SYCLAMA_TUNE") == "off"
        or facts.family != "gpu"
        or not device.makes_trials
        or variant in device.tried
        or not facts.allows(variant)
    ):
        return
    fast, plain = Recording(replace(facts, only=variant)), Recording(replace(facts, only=""))
    outputs = trial(device, fast)

    def find_fault() -> str | None:
        expected = _results(device, plain, trial(device, plain))
        try:
            found = _results(device, fast, outputs)
        except Error as failure:
            return str(failure)
        for ours, right, limit in zip(found, expected, outputs.values(), strict=True):
            if not (nmse := np.square(ours - right).sum() / np.square(right).sum()) <= limit:
                return f"its results are wrong, with an NMSE of {nmse:.1e}"
        return None

    judge(device, variant, fast.kernels, find_fault)
    device.tried.add(variant)


def _normal_rows(device: Device, seed: int, count: int, width: int, spread: float = 1.0) -> Rows:
    values = spread * np.random.default_rng(seed).standard_normal((count, width), np.float32)
    return Rows(device.upload(values).at(0), count, width, width)


def _random_matrix(device: Device, format: Format, n_rows: int) -> Matrix:
    data = np.random.default_rng(0).integers(0, 256, (n_rows, format.row_bytes(_COLUMNS)), np.uint8)
    # This keeps every exponent moderate. Unless a block's size is odd, each lies in an odd byte.
    if format.block_bytes % 2:
        data[:, :: format.block_bytes] = data[:, :: format.block_bytes] % 4 + 120
    else:
        data[:, 1::2] = data[:, 1::2] & 0x8F | 0x20 if format.quantized else data[:, 1::2] & 0x81 | 0x3E
    matrix = Matrix(device.facts, _COLUMNS, [(format, n_rows)])
    device.allocate(matrix.buffers)
    matrix.upload(device, 0, data, device.buffer(data.nbytes))
    return matrix


def _matmul_trial(
    format: Format, routed: bool, counts: tuple[int, ...], device: Device, recording: Recording
) -> Outputs:
    matrix, outputs = _random_matrix(device, format, _ROWS), {}
    for count in counts:
        routes = route(recording, _normal_rows(device, 4, count, _EXPERTS), 2) if routed else None
        out = _normal_rows(device, 1, *((routes.n_choices, _ROWS // _EXPERTS) if routes else (count, _ROWS)))
        x, weight = _normal_rows(device, 2, count, _COLUMNS), _normal_rows(device, 3, 1, _COLUMNS)
        matmul(recording, rms_norm(x, weight.place, 1e-5), matrix, out, accumulate=True, routes=routes)
        outputs[out.place.buffer] = _LIMIT
    return outputs


def vet_matmul(device: Device, multiplied: Iterable[tuple[Format, bool]]) -> None:
    """`multiplied` has each format, and whether its weights are experts."""
    for format, routed in multiplied:
        for kernel in gpu_kernels(device.facts, format):
            counts = (40,) if kernel == "xmx" else (1, 5)
            _vet(device, variant_name(kernel, format, routed), partial(_matmul_trial, format, routed, counts))


def _delta_trial(shape: DeltaShape, device: Device, recording: Recording) -> Outputs:
    pool, n_tokens = StatePool(shape, 2), 7
    device.allocate([pool.buffer])
    decays = device.upload(np.full(shape.value_heads, -0.1, np.float32))
    weights = DeltaWeights(_normal_rows(device, 0, shape.taps, shape.channels).place, decays, decays)
    widths = shape.channels, shape.value_heads, shape.value_heads, shape.values
    rows = [_normal_rows(device, seed, n_tokens, width) for seed, width in enumerate(widths, 1)]
    for slot in range(2):
        delta_rule(
            recording, pool, device.upload(np.array(Move(0, n_tokens, slot - 1, slot), np.int32)), 1, weights, *rows
        )
    return dict.fromkeys((rows[-1].place.buffer, pool.buffer), _F32_LIMIT)


def vet_delta_rule(device: Device, shape: DeltaShape) -> None:
    _vet(device, shape.variant, partial(_delta_trial, shape))


def _attention_trial(layout: HeadLayout, group: int, path: str, device: Device, recording: Recording) -> Outputs:
    n_queries, n_heads, shape = 1 if path == "split" else 40, _KV_HEADS * group, CacheShape(_KV_HEADS, layout)
    table = PageTable(_KEYS, shape.page_size)
    pool, batch = PagePool(device.facts, shape, table.n_pages), BatchIndex(1, n_queries, table.n_pages)
    device.allocate([*pool.buffers, batch.buffer])
    pool.link(device)
    slots = device.upload(np.array(table.append({0: _KEYS}).slots, np.int32))
    batch.write(device, table, {0: n_queries})
    k, v = (
        _normal_rows(device, seed, _KEYS, _KV_HEADS * size)
        for seed, size in enumerate((layout.head_dim, layout.head_dim_v))
    )
    store(recording, pool, kv=(k, v), slots=slots)
    queries = store(recording, pool, q=_normal_rows(device, 2, n_queries, n_heads * layout.head_dim, spread=3))
    out, lse = _normal_rows(device, 3, n_queries, n_heads * layout.head_dim_v), device.buffer(4 * n_queries * n_heads)
    spec, policy = (
        AttentionSpec(shape, n_heads, n_queries, _KEYS, n_queries),
        Policy(path if recording.facts.only else "tiled"),
    )
    attend(recording, plan(spec, recording.facts, policy), Call(pool, batch, queries, out, lse))
    return {out.place.buffer: _LIMIT, lse: _F32_LIMIT}


def vet_attention(device: Device, spec: AttentionSpec, policy: Policy) -> None:
    """Try the variants that a plan for `spec` might take."""
    if device.facts.family != "gpu":
        return
    layout, narrow = spec.cache.layout, spec.n_queries * spec.group <= gpu.SPLIT_ROWS
    if narrow:
        _vet(device, gpu.split_name(spec, device.facts), partial(_attention_trial, layout, spec.group, "split"))
    for shape in gpu.tiled_shapes(layout, device.facts) if spec.n_queries > 1 or not narrow else ():
        _vet(device, name := gpu.tiled_name(layout, shape.xmx), partial(_attention_trial, layout, 2, "tiled"))
        if device.facts.allows(name):
            break
    # A reference implementation gives itself away by asking for more scratch memory than the plan has.
    if spec.n_queries > 1 and policy.may_use_onednn(spec, device.facts):
        _vet(device, onednn_layout.variant_name(layout), partial(_attention_trial, layout, 2, "fused"))
