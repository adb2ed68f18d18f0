"""The gpu family's attention kernels: their shapes, and which of them a device may use."""

from functools import cache
from typing import NamedTuple

from dequant import F16
from graphs.attention.call import call_code
from graphs.attention.direct import Variant
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import PLAIN_COST, VECTOR_COST, Load, in_rounds
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, ceil_div, constants, read_cl, xmx_code

SPLIT_ROWS = 8  # of one KV head, at the most; the tiled kernel is faster for more
SPLIT_ITEMS, _SPLIT_KEYS = 128, 256
_TILED_ITEMS = (256, 512)  # a core holds two work-groups of the one, or one of the other
_ENOUGH_ROWS = 128  # in a block, for opening its keys to cost less than multiplying them
_MOST_TILED_KEYS = 128
_STRIP, _RUN = 16, 32  # keys and values: see cache/strips.cl


class Features(NamedTuple):
    """The rules that a kernel has code for. The layers of one model agree on them."""

    softcap: bool
    offsets: bool

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Features":
        return cls(spec.softcap != 0, spec.bias or spec.alibi)

    def __str__(self) -> str:
        return " with softcap" * self.softcap + " with biases" * self.offsets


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


class SplitShape(NamedTuple):
    xmx: bool
    rows: int  # that use each key once it is in registers
    items: int
    keys: int  # between two steps of softmax
    block_2d: bool = False

    def __str__(self) -> str:
        return ("on XMX" if self.xmx else f"for {self.rows} rows") + " with prefetch" * self.block_2d


def _rules_code(layout: HeadLayout, features: Features) -> str:
    return constants(SOFTCAP_USED=features.softcap, OFFSETS_USED=features.offsets) + call_code(layout)


def _matrix_code(layout: HeadLayout, xmx: bool, block_2d: bool) -> str:
    halves = constants(K_IS_HALF=layout.type_k == F16, V_IS_HALF=layout.type_v == F16)
    return halves + layout.strip_code(block_2d) + xmx_code(xmx) + read_cl(__file__, "xmx_gpu")


def _holds_blocks_or_halves(layout: HeadLayout) -> bool:
    return all(format.quantized or format == F16 for format in (layout.type_k, layout.type_v))


def _is_cramped(layout: HeadLayout, facts: DeviceFacts) -> bool:
    """Where Debian 12's compiler spills, unless a kernel has more registers to spare than elsewhere."""
    return layout.centred and facts.architecture == "ponte-vecchio"


def _on_xmx(facts: DeviceFacts) -> str:
    return "on XMX" if facts.kind == "gpu" else "on XMX's plain twin"


@cache
def _plain_kernel(layout: HeadLayout) -> Kernel:
    return Kernel("attention_plain", call_code(layout), read_cl(__file__, "plain"))


def _plain_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    variant = Variant(_plain_kernel(spec.cache.layout), spec.n_rows * spec.n_heads, "f32 operands in the plain kernel")
    return in_rounds(variant, spec, facts, n_splits, Load(1, PLAIN_COST, 1))


def _tiled_local_bytes(layout: HeadLayout, shape: TiledShape) -> int:
    runs = ceil_div(layout.padded_k, _RUN) + ceil_div(layout.padded_v, _RUN)
    return shape.keys * (runs * (2 * _RUN + 4) + 12) + 4 * _STRIP * (shape.items + shape.rows) * (shape.slices > 1)


def _tiled_shape(spec: AttentionSpec, facts: DeviceFacts, xmx: bool, items: int) -> TiledShape | None:
    """Q and the sums of a slice of 128 take 192 of the 256 registers that come with XMX. That leaves too few to open
    f32 or bf16 rows, or narrow ones for biases. If local memory allows, a sub-group opens one run of K and one of V."""
    layout = spec.cache.layout
    size = max(layout.padded_k, layout.padded_v)
    lean = _holds_blocks_or_halves(layout) and (facts.lanes == 16 or not Features.of(spec).offsets)
    lean = lean and not _is_cramped(layout, facts)
    slices = ceil_div(size, 32 if not xmx else 128 if lean else 64)
    items = (items // slices // 16 * 16 or 16) * slices
    local_bytes = (128 if facts.lanes == 16 and items > _TILED_ITEMS[0] else 64) << 10  # all of a core's, or half
    keys = _MOST_TILED_KEYS
    while keys >= _STRIP:
        shape = TiledShape(xmx, slices, items, keys, xmx and facts.block_2d)
        if (keys == _STRIP or keys * (size // _RUN) <= items) and _tiled_local_bytes(layout, shape) <= local_bytes:
            return shape
        keys //= 2
    return None


def _tiled_shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[TiledShape]:
    """Those that fit the device, likeliest to be fastest first."""
    shapes = [shape for items in _TILED_ITEMS if facts.xmx and (shape := _tiled_shape(spec, facts, True, items))]
    if shapes and shapes[0].rows < _ENOUGH_ROWS:
        shapes.reverse()
    shapes += [shape._replace(block_2d=False) for shape in shapes[:1] if shape.block_2d]
    return shapes + [shape for shape in [_tiled_shape(spec, facts, False, _TILED_ITEMS[0])] if shape]


def _named_tiled_shapes(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, TiledShape]:
    layout, features = spec.cache.layout, Features.of(spec)
    return {f"tiled attention {shape} over {layout}{features}": shape for shape in _tiled_shapes(spec, facts)}


def tiled_job(spec: AttentionSpec) -> str:
    return f"tiled attention over {spec.cache.layout}{Features.of(spec)}"


def tiled_candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """The variants that fit the device, likeliest to be fastest first."""
    return list(_named_tiled_shapes(spec, facts))


def chosen_tiled_shape(spec: AttentionSpec, facts: DeviceFacts) -> TiledShape | None:
    name = facts.pick(tiled_job(spec), shapes := _named_tiled_shapes(spec, facts))
    return shapes[name] if name else None


@cache
def _tiled_kernel(layout: HeadLayout, features: Features, shape: TiledShape, large_registers: bool) -> Kernel:
    sizes = constants(SLICES=shape.slices, ITEMS=shape.items, KEYS=shape.keys)
    shared = _rules_code(layout, features), _matrix_code(layout, shape.xmx, shape.block_2d)
    parts = sizes, *shared, read_cl(__file__, "tiled_gpu")
    return Kernel("attention_tiled_gpu", *parts, group_size=shape.items, large_registers=large_registers)


def tiled_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    if not (shape := chosen_tiled_shape(spec, facts)):
        return _plain_variant(spec, facts, n_splits)
    kernel = _tiled_kernel(spec.cache.layout, Features.of(spec), shape, facts.xmx)
    n_blocks = ceil_div(spec.n_rows * spec.group, shape.rows) + spec.n_sequences - 1
    about = f"f16 operands {_on_xmx(facts) if shape.xmx else 'without XMX'}"
    variant = Variant(kernel, n_blocks * spec.cache.n_kv_heads, about, ({"n_blocks": n_blocks},))
    cost = VECTOR_COST if facts.xmx and not shape.xmx else 1
    return in_rounds(variant, spec, facts, n_splits, Load(shape.rows, cost, _STRIP))


def _split_shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[SplitShape]:
    layout, shapes = spec.cache.layout, list[SplitShape]()
    if facts.xmx and _holds_blocks_or_halves(layout):
        # A sub-group for each run of V. Large heads take fewer keys, to leave local memory for more work-groups.
        items = max(SPLIT_ITEMS, facts.lanes << (ceil_div(layout.padded_v, _RUN) - 1).bit_length())
        keys = max(items, _SPLIT_KEYS if max(layout.padded_k, layout.padded_v) <= 128 else _SPLIT_KEYS // 2)
        loads = (True, False) if facts.block_2d else (False,)
        shapes += [SplitShape(True, SPLIT_ROWS, items, keys, block_2d) for block_2d in loads]
    # In f32 a row takes 16 registers. Four need the large register file that comes with XMX.
    rows = ceil_div(spec.group, ceil_div(spec.group, 4 if facts.xmx else 2))
    return [*shapes, SplitShape(False, rows, SPLIT_ITEMS, _SPLIT_KEYS)]


def _named_split_shapes(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, SplitShape]:
    layout, features = spec.cache.layout, Features.of(spec)
    return {f"split attention {shape} over {layout}{features}": shape for shape in _split_shapes(spec, facts)}


def split_job(spec: AttentionSpec) -> str:
    return f"split attention in groups of {spec.group} over {spec.cache.layout}{Features.of(spec)}"


def split_candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """There are none if the batch has so many rows that the `split` path takes the tiled kernel."""
    return list(_named_split_shapes(spec, facts)) if spec.n_queries * spec.group <= SPLIT_ROWS else []


def chosen_split_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape | None:
    name = facts.pick(split_job(spec), shapes := _named_split_shapes(spec, facts))
    return shapes[name] if name else None


@cache
def _split_kernel(layout: HeadLayout, features: Features, shape: SplitShape, large_registers: bool) -> Kernel:
    shared = constants(ITEMS=shape.items, KEYS=shape.keys), _rules_code(layout, features)
    if shape.xmx:
        parts = *shared, _matrix_code(layout, True, shape.block_2d), read_cl(__file__, "split_xmx")
        return Kernel("attention_split_xmx", *parts, group_size=shape.items, large_registers=large_registers)
    parts = *shared, constants(ROWS=shape.rows, MOST_ROWS=SPLIT_ROWS), read_cl(__file__, "split_gpu")
    return Kernel("attention_split_gpu", *parts, group_size=shape.items, large_registers=shape.rows > 2)


def split_variant(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> Variant:
    if not (shape := chosen_split_shape(spec, facts)):
        return _plain_variant(spec, facts, n_splits)
    layout = spec.cache.layout
    queries = "int16 queries" if layout.type_k.quantized else "queries in two halves"
    about = f"{queries} and f16 values {_on_xmx(facts)}" if shape.xmx else "f32 operands"
    # A trellis takes more than 128 registers to open. So do two keys' values with their centres, in sub-groups of 8.
    has_trellis = "kv2" in (layout.type_k.name, layout.type_v.name)
    large_registers = _is_cramped(layout, facts) or has_trellis or (layout.centred and facts.lanes == 8)
    kernel = _split_kernel(layout, Features.of(spec), shape, large_registers)
    variant = Variant(kernel, spec.n_sequences * spec.cache.n_kv_heads, about)
    # So few rows leave it waiting for memory, on XMX too.
    return in_rounds(variant, spec, facts, n_splits, Load(SPLIT_ROWS, VECTOR_COST, _STRIP))
