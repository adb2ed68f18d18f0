"""The GPU kernels of the `tiled` path, and their shapes."""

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

_TILED_ITEMS = (256, 512)  # a core holds two work-groups of the one, or one of the other
_ENOUGH_ROWS = 128  # in a block, for opening its keys to cost less than multiplying them
_MOST_TILED_KEYS = 128


class TiledShape(NamedTuple):
    xmx: bool
    slices: int  # sub-groups that share each row
    items: int
    keys: int  # in local memory at a time
    block_2d: bool = False  # prefetch, and 2D loads of rows that suit them

    @property
    def rows(self) -> int:
        return self.items // self.slices

    def __str__(self) -> str:
        unit = "on XMX" if self.xmx else "without XMX"
        return f"{unit} for {self.rows} rows and {self.keys} keys" + " with prefetch" * self.block_2d


def _tiled_local_bytes(layout: HeadLayout, shape: TiledShape) -> int:
    runs = ceil_div(layout.padded_k, RUN) + ceil_div(layout.padded_v, RUN)
    return shape.keys * (runs * (2 * RUN + 4) + 12) + 4 * STRIP * (shape.items + shape.rows) * (shape.slices > 1)


def _tiled_shape(spec: AttentionSpec, facts: DeviceFacts, xmx: bool, items: int) -> TiledShape | None:
    """Q and the sums of a slice of 128 take 192 of the 256 registers that come with XMX. That leaves too few to open
    f32 or bf16 rows, or narrow ones for biases. If local memory allows, a sub-group opens one run of K and one of V."""
    layout = spec.cache.layout
    size = max(layout.padded_k, layout.padded_v)
    lean = holds_blocks_or_halves(layout) and (facts.hardware.lanes == 16 or not Features.of(spec).offsets)
    lean = lean and not is_cramped(layout, facts)
    slices = ceil_div(size, 32 if not xmx else 128 if lean else 64)
    items = (items // slices // 16 * 16 or 16) * slices
    local_bytes = (
        128 if facts.hardware.lanes == 16 and items > _TILED_ITEMS[0] else 64
    ) << 10  # all of a core's, or half
    keys = _MOST_TILED_KEYS
    while keys >= STRIP:
        shape = TiledShape(xmx, slices, items, keys, xmx and facts.hardware.block_2d)
        if (keys == STRIP or keys * (size // RUN) <= items) and _tiled_local_bytes(layout, shape) <= local_bytes:
            return shape
        keys //= 2
    return None


def _tiled_shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[TiledShape]:
    """Those that fit the device, likeliest to be fastest first."""
    shapes = [
        shape for items in _TILED_ITEMS if facts.hardware.xmx and (shape := _tiled_shape(spec, facts, True, items))
    ]
    if shapes and shapes[0].rows < _ENOUGH_ROWS:
        shapes.reverse()
    shapes += [shape._replace(block_2d=False) for shape in shapes[:1] if shape.block_2d]
    return shapes + [shape for shape in [_tiled_shape(spec, facts, False, _TILED_ITEMS[0])] if shape]


def _named_tiled_shapes(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, TiledShape]:
    layout, features = spec.cache.layout, Features.of(spec)
    return {f"tiled attention {shape} over {layout}{features}": shape for shape in _tiled_shapes(spec, facts)}


def tuning_key(spec: AttentionSpec) -> TuningKey:
    return TuningKey.of("tiled attention", **spec.cache.layout.tuning_parameters, **Features.of(spec)._asdict())


def candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """The variants that fit the device, likeliest to be fastest first."""
    return list(_named_tiled_shapes(spec, facts))


def chosen_shape(spec: AttentionSpec, facts: DeviceFacts) -> TiledShape | None:
    name = facts.pick(tuning_key(spec), shapes := _named_tiled_shapes(spec, facts))
    return shapes[name] if name else None


@cache
def _tiled_kernel(layout: HeadLayout, features: Features, shape: TiledShape, large_registers: bool) -> Kernel:
    sizes = constants(SLICES=shape.slices, ITEMS=shape.items, KEYS=shape.keys)
    shared = rules_code(layout, features), matrix_code(layout, shape.xmx, shape.block_2d)
    parts = sizes, *shared, read_cl(__file__, "tiled_gpu")
    return Kernel("attention_tiled_gpu", *parts, group_size=shape.items, large_registers=large_registers)


def tiled_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    if not (shape := chosen_shape(spec, facts)):
        return plain_variant(spec, facts, n_splits)
    kernel = _tiled_kernel(spec.cache.layout, Features.of(spec), shape, facts.hardware.xmx)
    n_blocks = ceil_div(spec.n_rows * spec.gqa_ratio, shape.rows) + spec.n_sequences - 1
    about = f"f16 operands {on_xmx(facts) if shape.xmx else 'without XMX'}"
    variant = Variant(kernel, n_blocks * spec.cache.n_kv_heads, about, ({"n_blocks": n_blocks},))
    cost = VECTOR_COST if facts.hardware.xmx and not shape.xmx else 1
    return in_rounds(variant, spec, facts, n_splits, Load(shape.rows, cost, STRIP))
