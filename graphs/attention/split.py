"""The `split` path, for decode: keys are shared out among compute units, and the partial results merged."""

import math
from functools import cache
from typing import NamedTuple

from graphs.attention import split_gpu, tiled
from graphs.attention.call import AttentionCall, call_code
from graphs.attention.direct import Variant, parts_bytes, record_splits
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from sycl_backend import CommandGraph, DeviceFacts, Kernel, Place, ceil_div, constants, read_cl

_FEWEST_KEYS = 128  # in a split
_TASKS_A_UNIT = 8
_MOST_SPLITS = 128


class Tiling(NamedTuple):
    n_splits: int
    wide: bool
    n_launches: int = 1  # for the watchdog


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


def count_splits(spec: AttentionSpec, facts: DeviceFacts, budget: float = math.inf) -> int:
    """Enough tasks to keep every unit busy to the end. A power of two, so that few recordings serve all lengths."""
    tasks, enough = spec.cache.n_kv_heads * spec.n_sequences, _TASKS_A_UNIT * facts.hardware.compute_units
    if (
        facts.hardware.kind == "gpu"
    ):  # there a task is a work-group, and each of its sub-groups takes one of a unit's threads
        enough = ceil_div(enough * facts.hardware.lanes, split_gpu.SPLIT_ITEMS)
    wanted = min(ceil_div(enough, tasks), spec.n_keys // _FEWEST_KEYS, _MOST_SPLITS)
    n_splits = 1 << max(wanted.bit_length() - 1, 0)
    while n_splits > 1 and parts_bytes(spec, n_splits) > budget:
        n_splits //= 2
    return n_splits


def is_wide(spec: AttentionSpec, facts: DeviceFacts) -> bool:
    return spec.n_queries * spec.gqa_ratio >= (
        _wide_rows(facts.hardware.lanes) if facts.hardware.family == "cpu" else split_gpu.SPLIT_ROWS + 1
    )


def variant(spec: AttentionSpec, facts: DeviceFacts, tiling: Tiling) -> Variant:
    if tiling.wide:
        return tiled.tiled_variant(spec, facts, tiling.n_splits)
    if facts.hardware.family == "gpu":
        return split_gpu.split_variant(spec, facts, tiling.n_splits)
    layout = spec.cache.layout
    kernel = _cpu_kernel(
        layout, cpu_shape(spec.gqa_ratio, spec.cache.page_size, facts.hardware.lanes), facts.hardware.lanes
    )
    return Variant(kernel, spec.n_sequences * spec.cache.n_kv_heads, tiled.cpu_operands(layout))


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    tiling = Tiling(count_splits(spec, facts, budget), is_wide(spec, facts))
    chosen = variant(spec, facts, tiling)
    about = f"{chosen.about}, keys in {tiling.n_splits} parts"
    return Proposal(tiling._replace(n_launches=len(chosen.launches)), parts_bytes(spec, tiling.n_splits), about)


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    assert isinstance(plan.tiling, Tiling)
    chosen = variant(plan.spec, graph.facts, plan.tiling)
    record_splits(graph, plan.spec, call, chosen, plan.tiling.n_splits, workspace)
