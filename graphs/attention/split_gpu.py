"""Chooses the GPU's decode attention kernel: split_xmx.cl on the XMX matrix units, or split_gpu.cl in f32.

A row is one query and one head. Each kernel and shape that fits a device is a named candidate, which the tuner checks
and times. Until it has, the first candidate runs.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from dequant import F32
from graphs.attention import gpu
from graphs.attention.gpu import KEY_TILE, SUB_BLOCK, ScoreFeatures
from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec
from graphs.attention.watchdog import VECTOR_SLOWDOWN, TaskCost, cut_into_launches
from graphs.cache import HeadLayout
from graphs.cache.shape import CENTRED_PAGE_SIZE
from sycl_backend import DeviceFacts, Kernel, TuningKey, ceil_div, constants, read_cl, round_up

_F32_WORK_ITEMS = 128
_F32_MAX_ROWS = 8
_F32_KEYS = 256
# With more queries in a sequence, or more of their rows for one KV head, the tiled kernel is faster.
_XMX_MAX_QUERIES = 16
_XMX_MAX_ROWS = 96
_BLOCK_ROWS = (4, 8, 16, 32, 48)
# A GPU core has vector engines with this many lanes in all. It hands out its local memory in steps of about this size.
_LANES_PER_CORE = 128
_THREADS_PER_ENGINE = 8
_LOCAL_BYTES_PER_CORE = 128 << 10
_LOCAL_BYTES_STEP = 8 << 10
# These limits let a GPU core hold two work-groups. The row groups leave a little local memory for what they share.
_MAX_SUB_GROUPS = 32
MAX_LOCAL_BYTES = _LOCAL_BYTES_PER_CORE // 2 - 64
XMX_STEP_FILES = ("half_pairs", "split_scores", "split_softmax", "split_values")


class F32Shape(NamedTuple):
    """The sizes that split_gpu.cl is compiled for."""

    rows_at_once: int
    """This many rows use each key once it is in registers."""
    rows: int = _F32_MAX_ROWS
    items: int = _F32_WORK_ITEMS
    keys: int = _F32_KEYS

    @property
    def large_registers(self) -> bool:
        return self.rows_at_once > 2

    @property
    def code(self) -> str:
        """The definitions of these sizes in the kernel's source."""
        return constants(WORK_ITEMS=self.items, BLOCK_N=self.keys, ROWS=self.rows_at_once, MAX_ROWS=self.rows)

    def __str__(self) -> str:
        return f"for {self.rows_at_once} rows"


class XmxShape(NamedTuple):
    """The sizes that split_xmx.cl is compiled for. split_tiles.cl explains the row groups."""

    lanes: int
    row_groups: int
    group_rows: int
    group_size: int
    """The number of sub-groups in a row group."""
    keys: int
    """The number of keys in a step of softmax: the kernel's BLOCK_N."""
    v_shares: int
    """This many sub-groups have the same channels of V, and share out the keys."""
    v_tiles_at_once: int
    prefetch: bool = False
    """The kernel uses block prefetches, which come with 2D block loads."""

    @property
    def rows(self) -> int:
        """The number of rows in a work-group."""
        return self.row_groups * self.group_rows

    @property
    def k_sub_blocks_at_once(self) -> int:
        """The number of K's sub-blocks that a lane loads together, for which it must have registers."""
        return 4 if self.lanes == 16 and self.group_rows <= 8 else 2

    @property
    def items(self) -> int:
        """The number of work-items in a work-group."""
        return self.row_groups * self.group_size * self.lanes

    @property
    def code(self) -> str:
        """The definitions of these sizes in the kernel's source."""
        return constants(
            ROW_GROUPS=self.row_groups,
            GROUP_ROWS=self.group_rows,
            GROUP_SIZE=self.group_size,
            BLOCK_N=self.keys,
            SUB_BLOCKS_AT_ONCE=self.k_sub_blocks_at_once,
            V_SHARES=self.v_shares,
            V_TILES_AT_ONCE=self.v_tiles_at_once,
        )

    def __str__(self) -> str:
        name = f"for {self.rows} rows on XMX"
        return f"{name} with prefetch" if self.prefetch else name


SplitShape = F32Shape | XmxShape


def group_bytes(layout: HeadLayout, shape: XmxShape, slot_bytes: int = 0) -> int:
    """Return a close bound on the size of a row group's local memory. The kernel checks it.

    Only the sparse kernel has `slot_bytes`. It keeps its centres there, and not in lines.
    """
    rows = shape.group_rows
    # A channel of Q has two parts, and a sub-block has an f32 sum.
    q_bytes = rows * ceil_div(layout.padded_k, SUB_BLOCK) * (SUB_BLOCK * (2 if layout.type_k.quantized else 4) + 4)
    # For each key, there is an f32 in each line and a weight in each row.
    n_lines = rows
    if layout.centred:
        n_lines += 3 + (1 if slot_bytes else ceil_div(layout.padded_k, CENTRED_PAGE_SIZE))
    weight_bytes = 4 if layout.type_v.name == "bf16" else 2
    key_bytes = shape.keys * (4 * n_lines + weight_bytes * rows)
    # A row also has its weights' padding and a few factors, and the lines are padded for each sub-group's keys.
    other_row_bytes = 8 * weight_bytes + (104 if layout.centred and not slot_bytes else 24)
    other_bytes = rows * other_row_bytes + 16 * shape.keys // shape.lanes + 64
    sums_bytes = shape.v_shares * rows * 4 * (round_up(layout.padded_v, SUB_BLOCK) + 4)
    return round_up(max(q_bytes + key_bytes + other_bytes + slot_bytes, sums_bytes), 64)


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def xmx_shape(layout: HeadLayout, n_rows: int, lanes: int, bytes_of: Callable[[XmxShape], int]) -> XmxShape:
    """Return the shape for `n_rows` that fits local memory, of which a row group takes `bytes_of` its shape."""
    # Each sub-block of V needs a sub-group, and their number is a power of two.
    v_slots = _power_of_two_from(ceil_div(layout.padded_v, SUB_BLOCK))
    # The tiles of V that are loaded together must fit the registers, which are half as large with 8 lanes.
    max_tiles_at_once = lanes // 4 if layout.type_v.centred else lanes // 8

    def one_group(group_rows: int) -> XmxShape:
        group_size = max(v_slots, min(group_rows, 8))
        v_shares = group_size // v_slots
        # In softmax, each tile of each row needs a lane, and a row must lie in one sub-group.
        n_tiles = min(lanes, group_size * lanes // _power_of_two_from(group_rows))
        tiles_at_once = min(max_tiles_at_once, n_tiles // v_shares)
        return XmxShape(lanes, 1, group_rows, group_size, KEY_TILE * n_tiles, v_shares, tiles_at_once)

    group = one_group(min(n_rows, 8))
    widest = one_group(min(n_rows, lanes))
    if bytes_of(widest) <= MAX_LOCAL_BYTES:
        group = widest
    max_groups = max(min(_MAX_SUB_GROUPS // group.group_size, MAX_LOCAL_BYTES // bytes_of(group)), 1)
    # If the rows need several work-groups, those share them evenly.
    n_groups = ceil_div(n_rows, group.rows)
    n_blocks = ceil_div(n_groups, max_groups)
    return group._replace(row_groups=ceil_div(n_groups, n_blocks))


def f32_shape(spec: AttentionSpec, facts: DeviceFacts) -> F32Shape:
    # In f32 a row takes 16 registers. Four rows need the large register file that comes with XMX.
    max_rows = 4 if facts.hardware.xmx else 2
    n_heads = min(spec.gqa_ratio, _F32_MAX_ROWS)
    n_passes = ceil_div(n_heads, max_rows)
    return F32Shape(ceil_div(n_heads, n_passes))


def _rows_of_sequence(spec: AttentionSpec) -> int:
    return spec.n_queries * spec.gqa_ratio


def block_rows(n_rows: int) -> int:
    """Return the rows that a work-group should take. There are few sizes, since each needs a kernel of its own."""
    rows_in_block = ceil_div(n_rows, ceil_div(n_rows, _BLOCK_ROWS[-1]))
    return next(size for size in _BLOCK_ROWS if size >= rows_in_block)


def _shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[SplitShape]:
    """List the shapes that fit the device, with the likeliest to be fastest first."""
    shapes: list[SplitShape] = []
    n_rows = _rows_of_sequence(spec)
    layout = spec.cache.layout
    has_few_rows = spec.n_queries <= _XMX_MAX_QUERIES and n_rows <= _XMX_MAX_ROWS
    if facts.hardware.xmx and F32 not in (layout.type_k, layout.type_v) and has_few_rows:
        on_xmx = xmx_shape(layout, block_rows(n_rows), facts.hardware.lanes, partial(group_bytes, layout))
        if facts.hardware.block_2d:
            shapes.append(on_xmx._replace(prefetch=True))
        shapes.append(on_xmx)
    if n_rows <= _F32_MAX_ROWS:
        shapes.append(f32_shape(spec, facts))
    return shapes


def _shapes_by_name(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, SplitShape]:
    features = ScoreFeatures.of(spec)
    return {f"split attention {shape} over {spec.cache.layout}{features}": shape for shape in _shapes(spec, facts)}


def tuning_key(spec: AttentionSpec) -> TuningKey:
    """Return the key under which the tuner stores the fastest candidate."""
    parameters = spec.cache.layout.tuning_parameters | ScoreFeatures.of(spec)._asdict()
    n_rows = block_rows(_rows_of_sequence(spec))
    return TuningKey.of("split attention", group=spec.gqa_ratio, rows=n_rows, **parameters)


def candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    """Name the shapes that fit. There are none if the batch has so many rows that the tiled kernel takes it."""
    return list(_shapes_by_name(spec, facts))


def chosen_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape | None:
    """Return the fastest shape that is allowed on this device, or None if none is."""
    shapes = _shapes_by_name(spec, facts)
    name = facts.pick(tuning_key(spec), shapes)
    return shapes[name] if name else None


def leaves_to_tiled_kernel(spec: AttentionSpec, facts: DeviceFacts) -> bool:
    """Say whether the batch has more rows than any kernel here that is allowed can take."""
    return _rows_of_sequence(spec) > _F32_MAX_ROWS and chosen_shape(spec, facts) is None


def groups_at_once(facts: DeviceFacts, n_items: int, large_registers: bool = False, local_bytes: int = 1) -> int:
    """Return how many work-groups of `n_items` the card runs at once, by their registers and their local memory."""
    hardware = facts.hardware
    engines_per_core = _LANES_PER_CORE // hardware.lanes
    threads_per_core = _THREADS_PER_ENGINE * engines_per_core
    if large_registers:
        threads_per_core //= 2
    by_memory = _LOCAL_BYTES_PER_CORE // round_up(local_bytes, _LOCAL_BYTES_STEP)
    groups_per_core = min(threads_per_core * hardware.lanes // n_items, by_memory)
    return groups_per_core * hardware.compute_units // engines_per_core


def splits_to_fill(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """Return the most splits whose work-groups all run at once. Any more would run after them, on a card left idle.

    Memory is planned from this, so it follows the first candidate, whichever the tuner picks.
    """
    tasks_per_split = spec.n_sequences * spec.cache.n_kv_heads
    shape = next(iter(_shapes(spec, facts)), None)
    if isinstance(shape, XmxShape):
        local_bytes = shape.row_groups * group_bytes(spec.cache.layout, shape)
        n_groups = groups_at_once(facts, shape.items, needs_large_registers(spec, shape, facts), local_bytes)
        tasks_per_split *= _count_blocks(spec, shape)
    else:
        n_groups = groups_at_once(facts, _F32_WORK_ITEMS)
    return max(n_groups // tasks_per_split, 1)


def _count_blocks(spec: AttentionSpec, shape: SplitShape) -> int:
    return ceil_div(_rows_of_sequence(spec), shape.rows)


def needs_large_registers(spec: AttentionSpec, shape: XmxShape, facts: DeviceFacts) -> bool:
    """Say whether the usual 128 registers would spill. Debian 12's compiler for Ponte Vecchio needs the most."""
    if ScoreFeatures.of(spec).biases or gpu.spills_easily(spec.cache.layout, facts):
        return True
    # IQ4_NL's levels take more registers to compute than other codes. On Alchemist, a small head's 8 rows then spill.
    if shape.lanes == 8 and shape.v_shares > 2 and spec.cache.layout.type_v.name == "iq4_nl":
        return True
    return shape.group_rows > 8 and facts.hardware.architecture == "ponte-vecchio"


@cache
def _xmx_kernel(layout: HeadLayout, features: ScoreFeatures, shape: XmxShape, large_registers: bool) -> Kernel:
    return Kernel(
        "attention_split_xmx",
        constants(SPARSE=False, GROUP_BYTES=group_bytes(layout, shape)),
        shape.code,
        gpu.common_code(layout, features),
        gpu.matrix_code(layout, xmx=True, block_2d=shape.prefetch),
        *(read_cl(__file__, name) for name in ("split_tiles", *XMX_STEP_FILES, "split_xmx")),
        group_size=shape.items,
        large_registers=large_registers,
    )


@cache
def _f32_kernel(layout: HeadLayout, features: ScoreFeatures, shape: F32Shape) -> Kernel:
    return Kernel(
        "attention_split_gpu",
        constants(SPARSE=False),
        shape.code,
        gpu.common_code(layout, features),
        read_cl(__file__, "split_gpu"),
        group_size=shape.items,
        large_registers=shape.large_registers,
    )


def describe_xmx_operands(layout: HeadLayout, facts: DeviceFacts) -> str:
    queries = "int16 queries" if layout.type_k.quantized else "queries in two halves"
    values = "bf16 values" if layout.type_v.name == "bf16" else "f16 values"
    return f"{queries} and {values} {gpu.describe_xmx(facts)}"


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    """Choose the kernel and its launches. A work-group takes a block of the rows of one sequence and KV head."""
    shape = chosen_shape(spec, facts)
    if shape is None:
        return gpu.choose_plain_kernel(spec, facts, n_splits)
    layout = spec.cache.layout
    features = ScoreFeatures.of(spec)
    n_blocks = _count_blocks(spec, shape)
    n_tasks = spec.n_sequences * spec.cache.n_kv_heads * n_blocks
    if isinstance(shape, XmxShape):
        kernel = _xmx_kernel(layout, features, shape, needs_large_registers(spec, shape, facts))
        choice = KernelChoice(kernel, n_tasks, describe_xmx_operands(layout, facts), ({"n_row_blocks": n_blocks},))
    else:
        choice = KernelChoice(_f32_kernel(layout, features, shape), n_tasks, "f32 operands")
    # With so few rows the kernel waits for memory, so XMX makes it no faster than the vector units would be.
    cost = TaskCost(shape.rows, VECTOR_SLOWDOWN, min_keys=KEY_TILE)
    return cut_into_launches(choice, spec, facts, n_splits, cost)
