"""The `sparse` path attends to the blocks of keys that each query has chosen, in prefill and in decode.

Queries share no keys, so a task is one query with all heads of one KV head. Where that makes too few tasks, each
query's blocks are divided into splits, which are then merged. This module counts the splits, and leaves the kernels to
sparse_cpu.py and sparse_gpu.py. A cache's exact ends take a second launch of the same kernel, over the FP16 pages.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from graphs.attention import sparse_cpu, sparse_gpu
from graphs.attention.call import AttentionCall
from graphs.attention.launch import KernelChoice, record_splits, split_workspace_bytes
from graphs.attention.spec import AttentionSpec, Plan, Proposal
from sycl_backend import CommandGraph, DeviceFacts, Place


class SparseTiling(NamedTuple):
    """What the recorded launches depend on, beside the batch's size."""

    n_blocks: int
    block_size: int
    n_splits: int
    n_launches: int
    """A GPU's watchdog may call for more than one."""


def count_splits(spec: AttentionSpec, facts: DeviceFacts, budget: float = math.inf) -> int:
    """Return enough splits to keep the device busy, if their results fit `budget` bytes."""
    kernels = sparse_cpu if facts.hardware.family == "cpu" else sparse_gpu
    n_splits = kernels.count_splits(spec, facts)
    while n_splits > 1 and split_workspace_bytes(spec, n_splits) > budget:
        n_splits //= 2
    return n_splits


def choose_kernel(spec: AttentionSpec, facts: DeviceFacts, n_splits: int) -> KernelChoice:
    kernels = sparse_cpu if facts.hardware.family == "cpu" else sparse_gpu
    return kernels.choose_kernel(spec, facts, n_splits)


def max_workspace_bytes(largest: AttentionSpec, facts: DeviceFacts, budget: int) -> int:
    """Return the most workspace that `largest` or a smaller batch takes. Fewer queries never have fewer splits."""
    workspace_bytes = 0
    for n_rows in range(1, largest.n_rows + 1):
        smaller = replace(largest, n_queries=min(n_rows, largest.n_queries), n_rows=n_rows)
        n_splits = count_splits(smaller, facts, budget)
        if n_splits == 1:
            break
        workspace_bytes = max(workspace_bytes, split_workspace_bytes(smaller, n_splits))
    return workspace_bytes


def propose(spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
    """Any budget will do, because a single split needs no workspace."""
    n_splits = count_splits(spec, facts, budget)
    choice = choose_kernel(spec, facts, n_splits)
    tiling = SparseTiling(spec.n_blocks, spec.block_size, n_splits, len(choice.launches))
    return Proposal(tiling, split_workspace_bytes(spec, n_splits), f"{choice.detail}, blocks in {n_splits} parts")


def record(graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
    assert isinstance(plan.tiling, SparseTiling)
    choice = choose_kernel(plan.spec, graph.facts, plan.tiling.n_splits)
    record_splits(graph, plan.spec, call, choice, plan.tiling.n_splits, workspace)
