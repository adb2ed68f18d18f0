"""The GPU kernels of the `split` path, and their shapes."""

from functools import cache
from typing import NamedTuple

from graphs.attention.direct import Variant
from graphs.attention.gpu import (
    RUN,
    STRIP,
    Features,
    holds_blocks_or_halves,
    is_cramped,
    matrix_code,
    on_xmx,
    plain_variant,
    rules_code,
)
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import VECTOR_COST, Load, in_rounds
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, TuningKey, ceil_div, constants, read_cl

SPLIT_ROWS = 8  # of one KV head, at the most; the tiled kernel is faster for more
SPLIT_ITEMS, _SPLIT_KEYS = 128, 256


class SplitShape(NamedTuple):
    xmx: bool
    rows: int  # that use each key once it is in registers
    items: int
    keys: int  # between two steps of softmax
    block_2d: bool = False

    def __str__(self) -> str:
        return ("on XMX" if self.xmx else f"for {self.rows} rows") + " with prefetch" * self.block_2d


def _split_shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[SplitShape]:
    layout, shapes = spec.cache.layout, list[SplitShape]()
    if facts.hardware.xmx and holds_blocks_or_halves(layout):
        # A sub-group for each run of V. Large heads take fewer keys, to leave local memory for more work-groups.
        items = max(SPLIT_ITEMS, facts.hardware.lanes << (ceil_div(layout.padded_v, RUN) - 1).bit_length())
        keys = max(items, _SPLIT_KEYS if max(layout.padded_k, layout.padded_v) <= 128 else _SPLIT_KEYS // 2)
        loads = (True, False) if facts.hardware.block_2d else (False,)
        shapes += [SplitShape(True, SPLIT_ROWS, items, keys, block_2d) for block_2d in loads]
    # In f32 a row takes 16 registers. Four need the large register file that comes with XMX.
    rows = ceil_div(spec.gqa_ratio, ceil_div(spec.gqa_ratio, 4 if facts.hardware.xmx else 2))
    return [*shapes, SplitShape(False, rows, SPLIT_ITEMS, _SPLIT_KEYS)]


def _named_split_shapes(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, SplitShape]:
    layout, features = spec.cache.layout, Features.of(spec)
    return {f"split attention {shape} over {layout}{features}": shape for shape in _split_shapes(spec, facts)}


def tuning_key(spec: AttentionSpec) -> TuningKey:
    layout = spec.cache.layout
    return TuningKey.of(
        "split attention", group=spec.gqa_ratio, **layout.tuning_parameters, **Features.of(spec)._asdict()
    )


def candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """There are none if the batch has so many rows that the `split` path takes the tiled kernel."""
    return list(_named_split_shapes(spec, facts)) if spec.n_queries * spec.gqa_ratio <= SPLIT_ROWS else []


def chosen_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape | None:
    name = facts.pick(tuning_key(spec), shapes := _named_split_shapes(spec, facts))
    return shapes[name] if name else None


@cache
def _split_kernel(layout: HeadLayout, features: Features, shape: SplitShape, large_registers: bool) -> Kernel:
    shared = constants(ITEMS=shape.items, KEYS=shape.keys), rules_code(layout, features)
    if shape.xmx:
        parts = *shared, matrix_code(layout, True, shape.block_2d), read_cl(__file__, "split_xmx")
        return Kernel("attention_split_xmx", *parts, group_size=shape.items, large_registers=large_registers)
    parts = *shared, constants(ROWS=shape.rows, MOST_ROWS=SPLIT_ROWS), read_cl(__file__, "split_gpu")
    return Kernel("attention_split_gpu", *parts, group_size=shape.items, large_registers=shape.rows > 2)


def split_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    if not (shape := chosen_shape(spec, facts)):
        return plain_variant(spec, facts, n_splits)
    layout = spec.cache.layout
    queries = "int16 queries" if layout.type_k.quantized else "queries in two halves"
    about = f"{queries} and f16 values {on_xmx(facts)}" if shape.xmx else "f32 operands"
    # A trellis takes more than 128 registers to open. So do two keys' values with their centres, in sub-groups of 8.
    has_trellis = "kv2" in (layout.type_k.name, layout.type_v.name)
    large_registers = is_cramped(layout, facts) or has_trellis or (layout.centred and facts.hardware.lanes == 8)
    kernel = _split_kernel(layout, Features.of(spec), shape, large_registers)
    variant = Variant(kernel, spec.n_sequences * spec.cache.n_kv_heads, about)
    # So few rows leave it waiting for memory, on XMX too.
    return in_rounds(variant, spec, facts, n_splits, Load(SPLIT_ROWS, VECTOR_COST, STRIP))
