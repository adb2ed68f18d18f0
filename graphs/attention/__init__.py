"""Attention over the paged KV cache, in two steps: plan, then run.

An `AttentionSpec` describes a call's sizes and features. `plan` chooses a path for it, and needs no device. `attend`
then adds that path's kernel launches to a command graph, for the buffers in an `AttentionCall`.

The paths are `tiled` (flash attention, for prefill), `split` (flash decoding), `fused` and `chunked` (oneDNN), and
`sparse`, for queries that see only their chosen blocks of keys.
"""

from dataclasses import replace

from graphs.attention import exact_ends
from graphs.attention.call import AttentionCall
from graphs.attention.planner import MODES, PATHS, Policy, max_workspace_bytes, plan
from graphs.attention.spec import AttentionSpec, Plan
from graphs.attention.tiled_staged import StagedTiling
from sycl_backend import CommandGraph, Scratch

WORKSPACE = "attention workspace"
"""The kind of scratch memory that all layers share as their workspace."""

__all__ = [
    "MODES",
    "WORKSPACE",
    "AttentionCall",
    "AttentionSpec",
    "Plan",
    "Policy",
    "attend",
    "max_workspace_bytes",
    "plan",
]


def attend(graph: CommandGraph, plan: Plan, call: AttentionCall) -> None:
    """Add one attention call to `graph`.

    A quantized cache may keep a sequence's first and latest positions in FP16 pages too: its exact ends. Those keys are
    attended to first, and the planned path merges their results with its own, unless its kernel covers them too.
    """
    if call.pool.fp16_pool and isinstance(plan.tiling, StagedTiling):
        # Another batch may take another kernel, so memory is still planned for the results over the exact ends.
        graph.reserve(*exact_ends.scratch(plan.spec, graph.facts))
    elif call.pool.fp16_pool:
        call = replace(call, exact=exact_ends.record(graph, plan, call))
    workspace = Scratch(WORKSPACE, plan.workspace_bytes)
    PATHS[plan.path].record(graph, plan, call, workspace)
