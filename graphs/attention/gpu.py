"""The gpu family's attention kernels: their shapes, and which of them a device may use."""

from functools import cache
from typing import NamedTuple

from dequant import F16
from graphs.attention.call import call_code
from graphs.attention.direct import Variant, plain_variant
from graphs.attention.spec import AttentionSpec
from graphs.cache import HeadLayout
from sycl_backend import Argument, DeviceFacts, Kernel, ceil_div, constants, read_cl, xmx_code

SPLIT_ROWS = 8  # of one KV head, at the most; the tiled kernel is faster for more
SPLIT_ITEMS, _SPLIT_KEYS = 128, 256
_TILED_ITEMS = 256
_LOCAL_BYTES = 64 << 10  # what every generation gives a work-group
_FEWEST_KEYS_A_ROUND = 1024


class TiledShape(NamedTuple):
    xmx: bool
    slices: int  # sub-groups that share each row
    items: int
    keys: int  # in local memory at a time


def _tiled_shape(layout: HeadLayout, lanes: int, xmx: bool) -> TiledShape | None:
    """A head of 128 takes 192 of the 256 registers that come with XMX, and leaves none to exchange scores with,
    or to find the peak of an f32 or bf16 row."""
    lean = all(format.quantized or format == F16 for format in (layout.type_k, layout.type_v))
    size = max(layout.padded_k, layout.padded_v)
    slices = 1 if xmx and lean and size <= 128 else ceil_div(size, 64 if xmx else 32)
    rows = _TILED_ITEMS // slices // 16 * 16 or 16
    shape = TiledShape(xmx, slices, rows * slices, 64 if slices == 1 else 16)
    exchanged = 4 * 16 * (shape.items if slices > 1 else lanes)
    return shape if shape.keys * (2 * (layout.padded_k + layout.padded_v) + 12) + exchanged <= _LOCAL_BYTES else None


def tiled_name(layout: HeadLayout, xmx: bool) -> str:
    return f"tiled attention {'on' if xmx else 'without'} XMX over {layout}"


def tiled_shapes(layout: HeadLayout, facts: DeviceFacts) -> list[TiledShape]:
    """Those that fit the device, best first."""
    shapes = (_tiled_shape(layout, facts.lanes, xmx) for xmx in ((True, False) if facts.xmx else (False,)))
    return [shape for shape in shapes if shape]


def tiled_job(spec: AttentionSpec) -> str:
    return f"tiled attention over {spec.cache.layout}"


def _named_shapes(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, TiledShape]:
    return {tiled_name(spec.cache.layout, shape.xmx): shape for shape in tiled_shapes(spec.cache.layout, facts)}


def tiled_candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """The variants that fit the device, likeliest to be fastest first."""
    return list(_named_shapes(spec, facts))


@cache
def _tiled_kernel(layout: HeadLayout, shape: TiledShape, large_registers: bool) -> Kernel:
    sizes = constants(SLICES=shape.slices, ITEMS=shape.items, KEYS=shape.keys)
    halves = constants(K_IS_HALF=layout.type_k == F16, V_IS_HALF=layout.type_v == F16)
    parts = sizes, halves, xmx_code(shape.xmx), call_code(layout), read_cl(__file__, "tiled_gpu")
    return Kernel("attention_tiled_gpu", *parts, group_size=shape.items, large_registers=large_registers)


def count_rounds(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """The launches that keep each one under the watchdog. A power of two, so that few recordings serve all lengths."""
    rounds = ceil_div(spec.n_keys, max(spec.keys_within(facts.flops_a_call), _FEWEST_KEYS_A_ROUND))
    return 1 << (rounds - 1).bit_length()


def tiled_variant(spec: AttentionSpec, facts: DeviceFacts, n_rounds: int = 1) -> Variant:
    layout = spec.cache.layout
    name = facts.pick(tiled_job(spec), shapes := _named_shapes(spec, facts))
    if name is None:
        return plain_variant(spec)
    shape = shapes[name]
    n_blocks = ceil_div(spec.n_rows * spec.group, shape.items // shape.slices) + spec.n_sequences - 1
    common: dict[str, Argument] = {"n_blocks": n_blocks, "n_rounds": n_rounds}
    unit = "without XMX" if not shape.xmx else "on XMX" if facts.kind == "gpu" else "on XMX's plain twin"
    about = f"f16 operands {unit}" + f", in {n_rounds} launches for the watchdog" * (n_rounds > 1)
    launches = tuple(common | {"round": number} for number in range(n_rounds))
    return Variant(_tiled_kernel(layout, shape, facts.xmx), n_blocks * spec.cache.n_kv_heads, about, launches)


def _split_rows(group: int, facts: DeviceFacts) -> int:
    """A row takes 16 registers. Four need the large register file that comes with XMX."""
    return ceil_div(group, ceil_div(group, 4 if facts.xmx else 2))


def split_name(spec: AttentionSpec, facts: DeviceFacts) -> str:
    return f"split attention for {_split_rows(spec.group, facts)} rows over {spec.cache.layout}"


def split_job(spec: AttentionSpec) -> str:
    return f"split attention in groups of {spec.group} over {spec.cache.layout}"


def split_candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """None if the batch has so many rows that the `split` path takes the tiled kernel."""
    return [split_name(spec, facts)] if spec.n_queries * spec.group <= SPLIT_ROWS else []


@cache
def _split_kernel(layout: HeadLayout, rows: int) -> Kernel:
    sizes = constants(ROWS=rows, MOST_ROWS=SPLIT_ROWS, ITEMS=SPLIT_ITEMS, KEYS=_SPLIT_KEYS)
    parts = sizes, call_code(layout), read_cl(__file__, "split_gpu")
    return Kernel("attention_split_gpu", *parts, group_size=SPLIT_ITEMS, large_registers=rows > 2)


def split_variant(spec: AttentionSpec, facts: DeviceFacts) -> Variant:
    if facts.pick(split_job(spec), split_candidates(spec, facts)) is None:
        return plain_variant(spec)
    kernel = _split_kernel(spec.cache.layout, _split_rows(spec.group, facts))
    return Variant(kernel, spec.n_sequences * spec.cache.n_kv_heads, "f32 operands")
