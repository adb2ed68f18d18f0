"""The `split` path, for decode: keys are shared out among compute units, and the partial results merged."""

from functools import cache
from typing import NamedTuple

from graphs.attention import tiled
from graphs.attention.call import Call, call_code
from graphs.attention.direct import Variant, parts_bytes, plain_variant, record_splits
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, Kernel, Place, Recording, ceil_div, constants, read_cl

_FEWEST_KEYS = 128  # in a split
_TASKS_A_UNIT = 8
_MOST_SPLITS = 128


class Tiling(NamedTuple):
    n_splits: int
    wide: bool


class CpuShape(NamedTuple):
    rows: int  # that share each block once it is in registers
    keys: int  # between two steps of softmax


def _wide_rows(lanes: int) -> int:
    """From this many rows of one KV head on, filling the lanes with rows, as `tiled` does, is faster on a CPU."""
    return 5 * lanes // 2


def cpu_shape(group: int, page_size: int, lanes: int) -> CpuShape:
    """Each row has two accumulators, and they may take half the registers. A tile of keys lies in one page."""
    return CpuShape(ceil_div(group, ceil_div(group, lanes // 2)), min(page_size, 64))


@cache
def _cpu_kernel(layout: HeadLayout, shape: CpuShape, lanes: int) -> Kernel:
    """The variant for a head size, a group size and a page size."""
    tile = constants(ROWS=shape.rows, KEYS=shape.keys, MAX_PASSES=ceil_div(_wide_rows(lanes), shape.rows))
    across = layout.type_k.gathered_code("k_lanes_"), layout.type_v.gathered_code("v_lanes_")
    files = (read_cl(__file__, name) for name in ("split_keys_cpu", "split_values_cpu", "split_cpu"))
    return Kernel("attention_split", tile, call_code(layout), *across, *files)


def _count_splits(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> int:
    """Enough tasks to keep every unit busy to the end. A power of two, so that few recordings serve all lengths."""
    tasks = spec.cache.n_kv_heads * spec.n_sequences
    wanted = min(ceil_div(_TASKS_A_UNIT * facts.compute_units, tasks), spec.n_keys // _FEWEST_KEYS, _MOST_SPLITS)
    n_splits = 1 << max(wanted.bit_length() - 1, 0)
    while n_splits > 1 and parts_bytes(spec, n_splits) > budget:
        n_splits //= 2
    return n_splits


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    tiling = Tiling(_count_splits(spec, facts, budget), spec.n_queries * spec.group >= _wide_rows(facts.lanes))
    operands = tiled.arithmetic(spec, facts)
    return Proposal(tiling, parts_bytes(spec, tiling.n_splits), f"{operands} operands, keys in {tiling.n_splits} parts")


def record(recording: Recording, plan: Plan, call: Call, workspace: Place) -> None:
    spec, facts = plan.spec, recording.facts
    assert isinstance(plan.tiling, Tiling)
    if facts.family == "gpu":
        variant = plain_variant(spec)
    elif plan.tiling.wide:
        variant = tiled.tiled_variant(spec, facts, plan.tiling.n_splits)
    else:
        kernel = _cpu_kernel(spec.cache.layout, cpu_shape(spec.group, spec.cache.page_size, facts.lanes), facts.lanes)
        variant = Variant(kernel, spec.n_sequences * spec.cache.n_kv_heads, {})
    record_splits(recording, spec, call, variant, plan.tiling.n_splits, workspace)
