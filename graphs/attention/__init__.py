"""Attention over the paged cache: a spec describes a call, the planner picks a path, and `attend` records it."""

from dataclasses import replace

from graphs.attention import exact_ends
from graphs.attention.call import AttentionCall
from graphs.attention.planner import MODES, PATHS, Policy, max_workspace_bytes, plan
from graphs.attention.spec import AttentionSpec, Plan
from sycl_backend import CommandGraph, Scratch

WORKSPACE = "attention workspace"  # its kind of scratch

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
    if call.pool.fp16_pool:
        call = replace(call, exact=exact_ends.record(graph, plan.spec, call))
    PATHS[plan.path].record(graph, plan, call, Scratch(WORKSPACE, plan.workspace_bytes))
