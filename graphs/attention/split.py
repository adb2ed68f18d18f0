"""The `split` path is flash decoding, for decode and other small batches.

There are too few queries to keep a device busy, so each sequence's keys are divided into splits, which run in parallel
and are then merged. This module counts the splits and sizes the CPU kernel, split_cpu.cl. It leaves GPU kernels to
split_gpu.py. A row is one query and one head.
"""

import math
from functools import cache
from typing import NamedTuple

from graphs.attention import split_gpu, tiled
from graphs.attention.call import AttentionCall, call_code
from graphs.attention.launch import KernelChoice, record_splits, split_workspace_bytes
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from graphs.cache import HeadLayout
from sycl_backend import CommandGraph, DeviceFacts, Kernel, Place, ceil_div, constants, read_cl, round_up

_MIN_KEYS_PER_SPLIT = 128
_MAX_SPLITS = 128
_TASKS_PER_UNIT = 8
_MAX_BLOCK_KEYS = 64


class SplitTiling(NamedTuple):
    """What the recorded launches depend on, beside the batch's size."""

    n_splits: int
    uses_tiled_kernel: bool
    n_launches: int
    """A GPU's watchdog may call for more than one."""


def _cpu_max_rows(layout: HeadLayout, lanes: int) -> int:
    """With more rows for one KV head than this, the tiled kernel, which has a row in each lane, is faster on a CPU."""
    if layout.type_k.quantized and layout.type_v.quantized:
        return 4 * lanes
    return 5 * lanes // 2 - 1


def _uses_tiled_kernel(spec: AttentionSpec, facts: DeviceFacts) -> bool:
    if facts.hardware.family == "cpu":
        return spec.n_queries * spec.gqa_ratio > _cpu_max_rows(spec.cache.layout, facts.hardware.lanes)
    return split_gpu.leaves_to_tiled_kernel(spec, facts)


def cpu_decode_rows(gqa_ratio: int, lanes: int) -> int:
    """Return the rows in a register tile in decode. A KV head's query heads are divided evenly."""
    # Each row has two accumulators, and they may take half of the vector registers. There are 16 of those with AVX2's
    # 8 lanes, and 32 with AVX-512's 16.
    max_rows = lanes // 2
    return ceil_div(gqa_ratio, ceil_div(gqa_ratio, max_rows))


def cpu_tile_rows(decode_rows: int) -> int:
    """A tile of one or two rows would wait for each product, so more rows are taken in larger tiles."""
    return decode_rows if decode_rows > 2 else 4


def cpu_step_code(layout: HeadLayout, decode_rows: int, max_rows: int, block_keys: int, scattered: bool = False) -> str:
    """Return the code of both products and of softmax for `block_keys` keys. It follows `call_code`."""
    sizes = constants(
        DECODE_ROWS=decode_rows,
        TILE_ROWS=cpu_tile_rows(decode_rows),
        MAX_ROWS=max_rows,
        BLOCK_N=block_keys,
        SCATTERED=scattered,
    )
    readers = layout.type_k.gathered_code("k_lanes_") + layout.type_v.gathered_code("v_lanes_")
    steps = [read_cl(__file__, f"split_{name}_cpu") for name in ("prefetch", "keys", "values", "softmax")]
    return sizes + readers + "".join(steps)


@cache
def _cpu_kernel(layout: HeadLayout, decode_rows: int, block_keys: int, lanes: int) -> Kernel:
    max_rows = round_up(_cpu_max_rows(layout, lanes), cpu_tile_rows(decode_rows))
    step_code = cpu_step_code(layout, decode_rows, max_rows, block_keys)
    return Kernel("attention_split", call_code(layout), step_code, read_cl(__file__, "split_cpu"))


def _power_of_two_below(limit: int) -> int:
    """Return the largest power of two that is at most `limit`, and at least 1."""
    return 1 << max(limit.bit_length() - 1, 0)


def count_splits(spec: AttentionSpec, facts: DeviceFacts, budget: float = math.inf) -> int:
    """Return enough splits to keep every compute unit busy to the end, if their results fit `budget` bytes.

    Where the keys limit the number, it is a power of two, so that a few recorded graphs serve all lengths.
    """
    hardware = facts.hardware
    n_splits = _power_of_two_below(min(spec.n_keys // _MIN_KEYS_PER_SPLIT, _MAX_SPLITS))
    if hardware.kind == "gpu":
        n_splits = min(n_splits, split_gpu.splits_to_fill(spec, facts))
    else:
        splits_to_fill = ceil_div(_TASKS_PER_UNIT * hardware.compute_units, spec.cache.n_kv_heads * spec.n_sequences)
        n_splits = min(n_splits, _power_of_two_below(splits_to_fill))
    while n_splits > 1 and split_workspace_bytes(spec, n_splits) > budget:
        n_splits //= 2
    return n_splits


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    """Choose the kernel and its launches. With many rows for each KV head, it is the `tiled` path's."""
    if _uses_tiled_kernel(spec, facts):
        return tiled.choose_kernel(spec, facts, n_splits)
    if facts.hardware.family == "gpu":
        return split_gpu.choose_kernel(spec, facts, n_splits)
    layout = spec.cache.layout
    lanes = facts.hardware.lanes
    block_keys = min(spec.cache.page_size, _MAX_BLOCK_KEYS)  # A block of keys must lie in one page.
    kernel = _cpu_kernel(layout, cpu_decode_rows(spec.gqa_ratio, lanes), block_keys, lanes)
    return KernelChoice(kernel, spec.n_sequences * spec.cache.n_kv_heads, tiled.describe_cpu_operands(layout))


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    """Any budget will do, because a single split needs no workspace."""
    n_splits = count_splits(spec, facts, budget)
    choice = choose_kernel(spec, facts, n_splits)
    tiling = SplitTiling(n_splits, _uses_tiled_kernel(spec, facts), len(choice.launches))
    return Proposal(tiling, split_workspace_bytes(spec, n_splits), f"{choice.detail}, keys in {n_splits} parts")


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    assert isinstance(plan.tiling, SplitTiling)
    choice = choose_kernel(plan.spec, graph.facts, plan.tiling.n_splits)
    record_splits(graph, plan.spec, call, choice, plan.tiling.n_splits, workspace)
