"""The guard for untried hardware: before its first use, each fast GPU kernel must match a plain one on a small case."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from dequant import Format
from graphs.attention import AttentionSpec, Call, Policy, attend, gpu, onednn_layout, plan
from graphs.cache import BatchIndex, CacheShape, HeadLayout, PagePool, PageTable, store
from graphs.matmul import Matrix, matmul
from graphs.matmul.multiply import gpu_kernels, variant_name
from graphs.rows import Rows
from graphs.rowwise import rms_norm
from sycl_backend import Buffer, Device, DeviceFacts, Error, Recording, Replay
from sycl_backend.verdicts import judge

_LIMIT, _LSE_LIMIT = 5e-4, 1e-6  # of the normalized mean squared error
_ROWS, _COLUMNS = 96, 2304
_KV_HEADS, _KEYS = 2, 300
Outputs = dict[Buffer, float]  # the floats that a case will write, and the limit for each
Trial = Callable[[Device, Recording], Outputs]


def _results(device: Device, recording: Recording, outputs: Outputs) -> list[np.ndarray]:
    Replay(device, recording).run()
    return [device.read(buffer, buffer.nbytes // 4).astype(np.float64) for buffer in outputs]


def _vet(device: Device, variant: str, trial: Trial) -> None:
    facts: DeviceFacts = device.facts
    if facts.family != "gpu" or not device.makes_trials or variant in device.tried or not facts.allows(variant):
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


def _matmul_trial(format: Format, counts: tuple[int, ...], device: Device, recording: Recording) -> Outputs:
    data = np.random.default_rng(0).integers(0, 256, (_ROWS, format.row_bytes(_COLUMNS)), np.uint8)
    # Every exponent lies in an odd byte. This keeps them all moderate, whatever the format.
    data[:, 1::2] = data[:, 1::2] & 0x8F | 0x20 if format.quantized else data[:, 1::2] & 0x81 | 0x3E
    matrix = Matrix(device.facts, _COLUMNS, [(format, _ROWS)])
    device.allocate(matrix.buffers)
    matrix.upload(device, 0, data, device.buffer(data.nbytes))
    outputs = [_normal_rows(device, 1, count, _ROWS) for count in counts]
    for out in outputs:
        x, weight = _normal_rows(device, 2, out.count, _COLUMNS), _normal_rows(device, 3, 1, _COLUMNS)
        matmul(recording, rms_norm(x, weight.place, 1e-5), matrix, out, accumulate=True)
    return {out.place.buffer: _LIMIT for out in outputs}


def vet_matmul(device: Device, formats: Iterable[Format]) -> None:
    for format in formats:
        for kernel in gpu_kernels(device.facts, format):
            _vet(
                device,
                variant_name(kernel, format),
                partial(_matmul_trial, format, (40,) if kernel == "xmx" else (1, 5)),
            )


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
    return {out.place.buffer: _LIMIT, lse: _LSE_LIMIT}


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
