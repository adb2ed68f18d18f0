"""Attention over the paged cache: a spec describes a call, the planner picks a path, and `attend` records it."""

from dataclasses import replace

from graphs.attention import ends
from graphs.attention.call import Call
from graphs.attention.planner import MODES, PATHS, Policy, plan, reserve
from graphs.attention.spec import AttentionSpec, Plan
from sycl_backend import Recording, Scratch

WORKSPACE = "attention workspace"  # its kind of scratch

__all__ = ["MODES", "WORKSPACE", "AttentionSpec", "Call", "Plan", "Policy", "attend", "plan", "reserve"]


def attend(recording: Recording, plan: Plan, call: Call) -> None:
    if call.pool.twins:
        call = replace(call, exact=ends.record(recording, plan.spec, call))
    PATHS[plan.path].record(recording, plan, call, Scratch(WORKSPACE, plan.workspace_bytes))
