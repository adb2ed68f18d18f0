"""Choosing a path. Planning is a pure function of the spec, the device's facts and the policy."""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Protocol

from dequant import F16
from graphs.attention import chunked, fused, split, tiled
from graphs.attention.call import AttentionCall
from graphs.attention.onednn_layout import OnednnTiling, why_not_fused, why_not_trusted
from graphs.attention.spec import AttentionSpec, Plan, Proposal, Unsuitable
from graphs.cache.exact_ends import FIRST_EXACT
from sycl_backend import CommandGraph, DeviceFacts, Error, Place, TuningKey

MODES = ("auto", "onednn", "fused", "chunked", "tiled", "split")
GATE_QUERIES, GATE_KEYS = 32, 1024
_ONEDNN_PATHS = ("fused", "chunked")
TIMED_QUERIES = (32, 128, 512)  # the tuner races the paths at each, and a batch follows the nearest


class Path(Protocol):
    def propose(self, spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal: ...
    def record(self, graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None: ...


PATHS: dict[str, Path] = {"fused": fused, "chunked": chunked, "tiled": tiled, "split": split}


@dataclass(frozen=True)
class Policy:
    mode: str = "auto"
    budget: int = 256 << 20  # bytes of workspace
    onednn_allowed: bool = True

    @classmethod
    def parse(cls, mode: str, workspace_mib: float) -> "Policy":
        """The policy for a user's settings and environment."""
        name = str(mode).strip().lower()
        if name not in MODES:
            raise Error(f"{mode!r} is not an attention path; use one of {', '.join(MODES)}")
        if not isinstance(workspace_mib, Real) or not 0 <= workspace_mib < math.inf:
            raise Error(f"the attention workspace must be 0 MiB or more, not {workspace_mib!r}")
        return cls(name, int(workspace_mib * (1 << 20)), os.environ.get("GGML_SYCL_FA_ONEDNN", "").strip() != "0")


def path_tuning_key(spec: AttentionSpec) -> TuningKey:
    n_queries = next((count for count in TIMED_QUERIES if spec.n_queries < 2 * count), TIMED_QUERIES[-1])
    return TuningKey.of(
        "attention",
        queries=n_queries,
        heads=spec.n_heads,
        kv_heads=spec.cache.n_kv_heads,
        **spec.cache.layout.tuning_parameters,
        window=spec.cache.window,
    )


def _measured_winner(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> str | None:
    """Which of tiled, split and onednn was fastest here."""
    if policy.mode != "auto" or spec.n_queries < GATE_QUERIES or not facts.tuning.fastest:
        return None
    key = path_tuning_key(spec)
    return next((path for path in ("tiled", "split", "onednn") if (key, path) in facts.tuning.fastest), None)


def _why_gate_is_shut(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> str | None:
    layout, winner = spec.cache.layout, _measured_winner(spec, facts, policy)
    if not policy.onednn_allowed:
        return "GGML_SYCL_FA_ONEDNN=0 turns oneDNN off"
    if spec.n_queries < GATE_QUERIES:
        return f"oneDNN's gate needs {GATE_QUERIES} queries, and this batch has {spec.n_queries}"
    if distrust := why_not_trusted(spec, facts):
        return distrust
    if policy.mode == "auto" and facts.overrides.only_variant == "":
        return "only plain kernels were asked for"
    if policy.mode == "auto" and winner != "onednn" and (obstacle := why_not_fused(spec, facts)):
        return obstacle
    if winner not in (None, "onednn"):
        return f"{winner} measured faster on this device"
    if spec.n_keys < GATE_KEYS and not layout.type_k == layout.type_v == F16:
        return f"oneDNN's gate needs {GATE_KEYS} keys unless K and V are f16, and there are {spec.n_keys}"
    return None


def may_use_onednn(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> bool:
    if policy.mode in PATHS:
        return policy.mode in _ONEDNN_PATHS and spec.n_queries > 1
    return not _why_gate_is_shut(spec, facts, policy)


def _shortlist(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> tuple[dict[str, str], dict[str, str]]:
    """The paths to try in order, each with what speaks for it, and the reasons against the others."""
    if policy.mode in PATHS and spec.n_queries > 1:
        return {policy.mode: "it was asked for"}, dict.fromkeys(PATHS, f"{policy.mode} was asked for")
    if spec.n_queries == 1:
        return {"split": "a single query is decode"}, dict.fromkeys(PATHS, "it is for batches of queries")
    few = spec.n_queries < GATE_QUERIES
    against = {
        "tiled": f"{spec.n_queries} queries are too few to share out" if few else "oneDNN's gate is open",
        "split": f"it is for fewer than {GATE_QUERIES} queries",
        "chunked": "all keys fit the budget at once",
    }
    own = {"split": f"the batch has fewer than {GATE_QUERIES} queries"} if few else {"tiled": "oneDNN was passed over"}
    if (winner := _measured_winner(spec, facts, policy)) in ("tiled", "split"):
        own = {winner: "it measured fastest on this device"}
        against |= dict.fromkeys(("tiled", "split"), f"{winner} measured faster on this device")
    if shut := _why_gate_is_shut(spec, facts, policy):
        return own, against | dict.fromkeys(_ONEDNN_PATHS, shut)
    gate = f"{spec.n_queries} queries and {spec.n_keys} keys pass oneDNN's gate"
    gate += ", where it measured fastest on this device" if winner else ""
    return {"fused": gate, "chunked": f"{gate}, and fused does not fit", **own}, against


def _about_ends(spec: AttentionSpec) -> str:
    if not spec.cache.has_fp16_pages:
        return ""
    which = f"the first {FIRST_EXACT} and last {spec.cache.exact} or more keys" if spec.cache.exact else "open groups"
    return f"; {which} are exact, and go through our own f16 kernel"


@lru_cache(maxsize=256)
def plan(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> Plan:
    candidates, against = _shortlist(spec, facts, policy)
    budget = min(policy.budget, facts.hardware.max_allocation_bytes)
    for path, reason in candidates.items():
        if path in _ONEDNN_PATHS and (distrust := why_not_trusted(spec, facts)):
            raise Error(f"attention path {path} cannot run: {distrust}; use tiled")
        try:
            offer = PATHS[path].propose(spec, facts, budget)
        except Unsuitable as obstacle:
            against[path] = str(obstacle)
            remedy = "raise --attn-workspace (workspace_mib in Python), or " * obstacle.budget_helps
            continue
        reasons = (f"{path}: {reason}", *(f"{other}: {against[other]}" for other in PATHS if other != path))
        tiling = offer.tiling
        if isinstance(tiling, OnednnTiling) and policy.mode != path:
            tiling = tiling._replace(optional=True)
        return Plan(path, offer.workspace_bytes, reasons, offer.detail + _about_ends(spec), spec, tiling)
    remedy += "use chunked" if path == "fused" else "use tiled"
    raise Error(f"attention path {path} cannot run: {against[path]}; {remedy}")


def max_workspace_bytes(largest: AttentionSpec, facts: DeviceFacts, policy: Policy) -> int:
    """A workspace in which `largest`, and every call with fewer queries or keys, gets the path that `policy` gives it.

    A path takes the largest calls that fit, so planning again with this as the budget only ever shrinks them.
    """
    if facts.hardware.kind == "gpu":  # a card's memory is planned before anything is measured on it
        facts = facts.with_tuning(fastest=frozenset())
    budget = min(policy.budget, facts.hardware.max_allocation_bytes)
    try:
        top = plan(largest, facts, policy)
    except Error:
        if policy.mode != "fused" or why_not_trusted(largest, facts):
            raise
        return budget
    # Short of `largest`, fused runs for as long as it fits, in up to all of the budget.
    if policy.mode in ("auto", "onednn") and top.path != "fused" and not _why_gate_is_shut(largest, facts, policy):
        return budget
    counts = [count for count in (*range(1, GATE_QUERIES), *TIMED_QUERIES) if count <= largest.n_queries]
    small = (
        replace(largest, n_queries=count, n_rows=min(count * largest.n_sequences, largest.n_rows)) for count in counts
    )
    return max(top.workspace_bytes, *(plan(spec, facts, policy).workspace_bytes for spec in small))
