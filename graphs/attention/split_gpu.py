"""Chooses the GPU's decode attention kernel: split_xmx.cl on the XMX matrix units, or split_gpu.cl in f32.

A row is one query and one head. Each kernel and shape that fits a device is a named candidate, which the tuner checks
and times. Until it has, the first candidate runs.
"""

from functools import cache
from typing import NamedTuple

from graphs.attention import gpu
from graphs.attention.gpu import KEY_TILE, SUB_BLOCK, ScoreFeatures
from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import VECTOR_SLOWDOWN, TaskCost, cut_into_launches
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, TuningKey, ceil_div, constants, read_cl

MAX_ROWS = 8
"""These kernels take at most this many rows of one sequence and KV head. The tiled kernel is faster for more."""
WORK_ITEMS = 128
"""The usual size of a work-group."""
_KEYS = 256


class SplitShape(NamedTuple):
    """The sizes that a kernel is compiled for."""

    xmx: bool
    rows: int
    """This many rows use each key once it is in registers."""
    items: int
    """The number of work-items in a work-group."""
    keys: int
    """The number of keys in a step of softmax: the kernel's BLOCK_N."""
    block_2d: bool = False
    """The kernel prefetches, and uses 2D block loads where the cache's rows suit them."""

    def __str__(self) -> str:
        name = "on XMX" if self.xmx else f"for {self.rows} rows"
        return f"{name} with prefetch" if self.block_2d else name


def _xmx_shape(layout: HeadLayout, lanes: int) -> SplitShape:
    # Each sub-block of V needs a sub-group, and their number is a power of two.
    n_sub_groups = 1 << (ceil_div(layout.padded_v, SUB_BLOCK) - 1).bit_length()
    items = max(WORK_ITEMS, lanes * n_sub_groups)
    # Large heads take fewer keys, to leave local memory for more work-groups.
    keys = _KEYS if max(layout.padded_k, layout.padded_v) <= 128 else _KEYS // 2
    return SplitShape(xmx=True, rows=MAX_ROWS, items=items, keys=max(items, keys))


def _f32_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape:
    # In f32 a row takes 16 registers. Four rows need the large register file that comes with XMX.
    max_rows = 4 if facts.hardware.xmx else 2
    n_passes = ceil_div(spec.gqa_ratio, max_rows)
    return SplitShape(xmx=False, rows=ceil_div(spec.gqa_ratio, n_passes), items=WORK_ITEMS, keys=_KEYS)


def _shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[SplitShape]:
    """List the shapes that fit the device, with the likeliest to be fastest first."""
    shapes = []
    if facts.hardware.xmx and gpu.is_quantized_or_f16(spec.cache.layout):
        on_xmx = _xmx_shape(spec.cache.layout, facts.hardware.lanes)
        if facts.hardware.block_2d:
            shapes.append(on_xmx._replace(block_2d=True))
        shapes.append(on_xmx)
    shapes.append(_f32_shape(spec, facts))
    return shapes


def _shapes_by_name(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, SplitShape]:
    features = ScoreFeatures.of(spec)
    return {f"split attention {shape} over {spec.cache.layout}{features}": shape for shape in _shapes(spec, facts)}


def tuning_key(spec: AttentionSpec) -> TuningKey:
    """Return the key under which the tuner stores the fastest candidate."""
    features = ScoreFeatures.of(spec)._asdict()
    return TuningKey.of("split attention", group=spec.gqa_ratio, **spec.cache.layout.tuning_parameters, **features)


def candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """Name the shapes that fit. There are none if the batch has so many rows that the tiled kernel takes it."""
    if spec.n_queries * spec.gqa_ratio > MAX_ROWS:
        return []
    return list(_shapes_by_name(spec, facts))


def chosen_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape | None:
    """Return the fastest shape that is allowed on this device, or None if none is."""
    shapes = _shapes_by_name(spec, facts)
    name = facts.pick(tuning_key(spec), shapes)
    return shapes[name] if name else None


def _xmx_needs_large_registers(layout: HeadLayout, facts: DeviceFacts) -> bool:
    """Say whether dequantizing takes more than the usual 128 registers.

    It does for kv2's trellis code. With 8 lanes it does for all centred types (kv4, kv3 and kv2), since a lane then
    holds two keys' values and their page's mean.
    """
    if "kv2" in (layout.type_k.name, layout.type_v.name):
        return True
    return gpu.spills_easily(layout, facts) or (layout.centred and facts.hardware.lanes == 8)


@cache
def _xmx_kernel(layout: HeadLayout, features: ScoreFeatures, shape: SplitShape, large_registers: bool) -> Kernel:
    return Kernel(
        "attention_split_xmx",
        constants(WORK_ITEMS=shape.items, BLOCK_N=shape.keys),
        gpu.common_code(layout, features),
        gpu.matrix_code(layout, xmx=True, block_2d=shape.block_2d),
        read_cl(__file__, "split_xmx"),
        group_size=shape.items,
        large_registers=large_registers,
    )


@cache
def _f32_kernel(layout: HeadLayout, features: ScoreFeatures, shape: SplitShape) -> Kernel:
    return Kernel(
        "attention_split_gpu",
        constants(WORK_ITEMS=shape.items, BLOCK_N=shape.keys, ROWS=shape.rows, MAX_ROWS=MAX_ROWS),
        gpu.common_code(layout, features),
        read_cl(__file__, "split_gpu"),
        group_size=shape.items,
        large_registers=shape.rows > 2,
    )


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    """Choose the kernel and its launches. A work-group takes all rows of one sequence and KV head."""
    shape = chosen_shape(spec, facts)
    if shape is None:
        return gpu.choose_plain_kernel(spec, facts, n_splits)
    layout = spec.cache.layout
    features = ScoreFeatures.of(spec)
    if shape.xmx:
        kernel = _xmx_kernel(layout, features, shape, _xmx_needs_large_registers(layout, facts))
        queries = "int16 queries" if layout.type_k.quantized else "queries in two halves"
        detail = f"{queries} and f16 values {gpu.describe_xmx(facts)}"
    else:
        kernel = _f32_kernel(layout, features, shape)
        detail = "f32 operands"
    choice = KernelChoice(kernel, spec.n_sequences * spec.cache.n_kv_heads, detail)
    # With so few rows the kernel waits for memory, so XMX makes it no faster than the vector units would be.
    cost = TaskCost(MAX_ROWS, VECTOR_SLOWDOWN, min_keys=KEY_TILE)
    return cut_into_launches(choice, spec, facts, n_splits, cost)
