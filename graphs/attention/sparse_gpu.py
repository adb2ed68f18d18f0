"""Chooses the GPU kernel of the `sparse` path, and its launches.

A query and the heads of one KV head are what a decode kernel takes. So these kernels are split_xmx.cl and split_gpu.cl,
compiled to find their keys in a table of blocks. A "slot" is the place of a key in a query's blocks, laid end to end.
"""

from dataclasses import replace
from functools import cache, partial

from dequant import F32
from graphs.attention import gpu, split_gpu
from graphs.attention.call import call_code
from graphs.attention.gpu import KEY_TILE, ScoreFeatures
from graphs.attention.launch import KernelChoice
from graphs.attention.spec import AttentionSpec
from graphs.attention.split_gpu import F32Shape, SplitShape, XmxShape
from graphs.attention.watchdog import PLAIN_SLOWDOWN, VECTOR_SLOWDOWN, TaskCost, cut_into_launches, tasks_to_fill
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, TuningKey, ceil_div, constants, read_cl, round_up

# A shorter split would spend most of its time on Q and on its result, and the merge would wait for more parts.
_MIN_SLOTS_PER_SPLIT = 64
_MAX_SPLITS = 128
_ADDRESS_BYTES = 8
_XMX_FILES = ("sparse", "sparse_slots", "split_tiles", "sparse_tiles", *split_gpu.XMX_STEP_FILES, "sparse_centres")


def slots_per_centre(spec: AttentionSpec) -> int:
    """Return how many neighbouring slots always lie in one page, and so share the centre of a kv4, kv3 or kv2 cache."""
    return 4 if spec.block_size % 4 == 0 or not spec.cache.layout.centred else 1


def _group_bytes(layout: HeadLayout, per_centre: int, shape: XmxShape) -> int:
    """Return the size of a row group's local memory, with the SlotMemory of sparse_tiles.cl."""
    rows = shape.group_rows
    n_centres = shape.keys // per_centre
    slot_bytes = 2 * _ADDRESS_BYTES * shape.keys
    if layout.type_k.centred:
        slot_bytes += 2 * round_up(rows, 8) * layout.padded_k + round_up(4 * rows * (n_centres + 4), 64)
    if layout.type_v.centred:
        slot_bytes += 2 * _ADDRESS_BYTES * n_centres + round_up(2 * rows * (n_centres + 8), 64)
    return split_gpu.group_bytes(layout, shape, slot_bytes)


def _shapes(spec: AttentionSpec, facts: DeviceFacts) -> list[SplitShape]:
    """List the shapes that fit the device, with the likeliest to be fastest first."""
    shapes: list[SplitShape] = []
    layout = spec.cache.layout
    if facts.hardware.xmx and F32 not in (layout.type_k, layout.type_v):
        bytes_of = partial(_group_bytes, layout, slots_per_centre(spec))
        # A model needs only one size, so it gets the nearest. Q times K takes four rows at a time.
        n_rows = min(round_up(spec.gqa_ratio, 4), split_gpu.block_rows(spec.gqa_ratio))
        on_xmx = split_gpu.xmx_shape(layout, n_rows, facts.hardware.lanes, bytes_of)
        if bytes_of(on_xmx) <= split_gpu.MAX_LOCAL_BYTES:
            shapes.append(on_xmx)
    return [*shapes, split_gpu.f32_shape(spec, facts)]


def _shapes_by_name(spec: AttentionSpec, facts: DeviceFacts) -> dict[str, SplitShape]:
    ending = f"over {spec.cache.layout}{ScoreFeatures.of(spec)}"
    if slots_per_centre(spec) == 1:
        ending += " with a centre for each key"
    return {f"sparse attention {shape} {ending}": shape for shape in _shapes(spec, facts)}


def tuning_key(spec: AttentionSpec) -> TuningKey:
    """Return the key under which the tuner stores the fastest candidate."""
    parameters = spec.cache.layout.tuning_parameters | ScoreFeatures.of(spec)._asdict()
    return TuningKey.of("sparse attention", group=spec.gqa_ratio, per_centre=slots_per_centre(spec), **parameters)


def candidates(spec: AttentionSpec, facts: DeviceFacts) -> list[str]:
    return list(_shapes_by_name(spec, facts))


def chosen_shape(spec: AttentionSpec, facts: DeviceFacts) -> SplitShape | None:
    """Return the fastest shape that is allowed on this device, or None if none is."""
    shapes = _shapes_by_name(spec, facts)
    name = facts.pick(tuning_key(spec), shapes)
    return shapes[name] if name else None


def _count_tasks(spec: AttentionSpec, shape: SplitShape) -> int:
    return spec.n_rows * spec.cache.n_kv_heads * ceil_div(spec.gqa_ratio, shape.rows)


def count_splits(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """Return the most splits of each query's blocks whose work-groups all run at once.

    Memory is planned from this, so it follows the first candidate, whichever the tuner picks.
    """
    shape = _shapes(spec, facts)[0]
    if isinstance(shape, XmxShape):
        local_bytes = shape.row_groups * _group_bytes(spec.cache.layout, slots_per_centre(spec), shape)
        large_registers = split_gpu.needs_large_registers(spec, shape, facts)
        n_groups = split_gpu.groups_at_once(facts, shape.items, large_registers, local_bytes)
    else:
        n_groups = split_gpu.groups_at_once(facts, shape.items, shape.large_registers)
    by_slots = ceil_div(spec.n_blocks * spec.block_size, _MIN_SLOTS_PER_SPLIT)
    return max(min(n_groups // _count_tasks(spec, shape), by_slots, _MAX_SPLITS), 1)


@cache
def _xmx_kernel(
    layout: HeadLayout, features: ScoreFeatures, shape: XmxShape, per_centre: int, large_registers: bool
) -> Kernel:
    return Kernel(
        "attention_sparse_xmx",
        constants(SPARSE=True, SLOTS_PER_CENTRE=per_centre, GROUP_BYTES=_group_bytes(layout, per_centre, shape)),
        shape.code,
        gpu.common_code(layout, features),
        gpu.matrix_code(layout, xmx=True, block_2d=False),
        *(read_cl(__file__, name) for name in (*_XMX_FILES, "split_xmx")),
        group_size=shape.items,
        large_registers=large_registers,
    )


@cache
def _f32_kernel(layout: HeadLayout, features: ScoreFeatures, shape: F32Shape) -> Kernel:
    return Kernel(
        "attention_sparse_gpu",
        constants(SPARSE=True),
        shape.code,
        gpu.common_code(layout, features),
        *(read_cl(__file__, name) for name in ("sparse", "sparse_slots", "split_gpu")),
        group_size=shape.items,
        large_registers=shape.large_registers,
    )


@cache
def _plain_kernel(layout: HeadLayout) -> Kernel:
    files = (read_cl(__file__, name) for name in ("sparse", "plain"))
    return Kernel("attention_sparse_plain", constants(SPARSE=True), call_code(layout), *files)


def _cut_for_watchdog(
    choice: KernelChoice, spec: AttentionSpec, facts: DeviceFacts, n_splits: int, cost: TaskCost
) -> KernelChoice:
    """Divide the work-groups among launches, which costs nothing. Divide their slots too if a full card is too much."""
    layout = spec.cache.layout
    n_slots = spec.n_blocks * spec.block_size
    flops_per_task = 2 * cost.slowdown * cost.rows * n_slots * (layout.head_dim + layout.head_dim_v)
    min_tasks = ceil_div(tasks_to_fill(facts, choice.kernel.group_size or 1), n_splits)
    max_tasks = max(facts.hardware.max_flops_per_launch // flops_per_task, min_tasks)
    n_shares = ceil_div(choice.tasks_per_split, max_tasks)
    one_share = replace(choice, tasks_per_split=ceil_div(choice.tasks_per_split, n_shares))
    one_share = cut_into_launches(one_share, replace(spec, n_keys=n_slots), facts, n_splits, cost)
    launches = tuple(each | {"task_share": share} for share in range(n_shares) for each in one_share.launches)
    detail = choice.detail
    if len(launches) > 1:
        detail += f", in {len(launches)} launches for the watchdog"
    return replace(one_share, detail=detail, launches=launches)


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    """Choose the kernel and its launches. A work-group takes one query, with some or all heads of one KV head."""
    shape = chosen_shape(spec, facts)
    layout = spec.cache.layout
    if shape is None:
        choice = KernelChoice(_plain_kernel(layout), spec.n_rows * spec.n_heads, "f32 operands in the plain kernel")
        over_slots = replace(spec, n_keys=spec.n_blocks * spec.block_size)
        cost = TaskCost(rows=1, slowdown=PLAIN_SLOWDOWN, min_keys=1)
        return cut_into_launches(choice, over_slots, facts, n_splits, cost)
    features = ScoreFeatures.of(spec)
    if isinstance(shape, XmxShape):
        large_registers = split_gpu.needs_large_registers(spec, shape, facts)
        kernel = _xmx_kernel(layout, features, shape, slots_per_centre(spec), large_registers)
        detail = split_gpu.describe_xmx_operands(layout, facts)
    else:
        kernel = _f32_kernel(layout, features, shape)
        detail = "f32 operands"
    arguments = {"n_row_blocks": ceil_div(spec.gqa_ratio, shape.rows)}
    choice = KernelChoice(kernel, _count_tasks(spec, shape), detail, ({**arguments},))
    return _cut_for_watchdog(choice, spec, facts, n_splits, TaskCost(shape.rows, VECTOR_SLOWDOWN, min_keys=KEY_TILE))
