"""Chooses the path that an attention call takes. Planning is a pure function, which needs no device.

- `split` is flash decoding, for a single query or a few.
- `tiled` is our flash attention kernel, for prefill.
- `fused` dequantizes all of K and V, and calls oneDNN's attention once.
- `chunked` calls oneDNN for one chunk of keys at a time, within a fixed workspace.
- `sparse` reads only the blocks of keys that each query has chosen. It is the one path for such a call.

The "gate" is the rule for when oneDNN's paths come first: the batch has at least GATE_QUERIES queries, and the cache is
f16 or has at least GATE_KEYS keys. The mode "onednn" follows the gate alone. The mode "auto" also heeds what the tuner
has measured, and otherwise uses oneDNN only where it has a fused kernel.
"""

import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import NamedTuple, Protocol

from dequant import F16
from graphs.attention import chunked, fused, sparse, split, tiled
from graphs.attention.call import AttentionCall
from graphs.attention.gpu import ScoreFeatures
from graphs.attention.launch import split_workspace_bytes
from graphs.attention.onednn_layout import OnednnTiling, why_not_fused, why_not_trusted
from graphs.attention.spec import AttentionSpec, Plan, Proposal, Unsuitable
from graphs.cache.exact_ends import FIRST_EXACT
from graphs.int8 import Int8Prefill
from sycl_backend import CommandGraph, DeviceFacts, Error, Place, TuningKey

MODES = ("auto", "onednn", "fused", "chunked", "tiled", "split", "sparse")
GATE_QUERIES = 32
GATE_KEYS = 1024
TIMED_QUERIES = (32, 128, 512, 2048)
"""The tuner times the paths at each of these batch sizes, and a batch follows the result for the nearest."""
_ONEDNN_PATHS = ("fused", "chunked")
_KERNEL_PATHS = ("tiled", "split")


class Path(Protocol):
    """What the module of each path provides."""

    def propose(self, spec: AttentionSpec, facts: DeviceFacts, budget: int) -> Proposal:
        """Say how the path would run `spec` in at most `budget` bytes of workspace, or raise `Unsuitable`."""

    def record(self, graph: CommandGraph, plan: Plan, call: AttentionCall, workspace: Place) -> None:
        """Add the path's steps to `graph`."""


PATHS: dict[str, Path] = {"fused": fused, "chunked": chunked, "tiled": tiled, "split": split, "sparse": sparse}


@dataclass(frozen=True)
class Policy:
    """The user's settings that steer the planner."""

    mode: str = "auto"
    """One of MODES. The name of a path forces that path, except that a single query's dense path is `split`."""
    budget: int = 256 << 20
    """The most bytes of workspace that a call may use."""
    onednn_allowed: bool = True
    """If False, the modes "auto" and "onednn" never choose oneDNN."""

    @classmethod
    def parse(cls, mode: str, workspace_mib: float) -> "Policy":
        """Check a user's settings, and read llama.cpp's variable GGML_SYCL_FA_ONEDNN."""
        name = str(mode).strip().lower()
        if name not in MODES:
            raise Error(f"{mode!r} is not an attention path; use one of {', '.join(MODES)}")
        if not isinstance(workspace_mib, Real) or not 0 <= workspace_mib < math.inf:
            raise Error(f"the attention workspace must be 0 MiB or more, not {workspace_mib!r}")
        onednn_allowed = os.environ.get("GGML_SYCL_FA_ONEDNN", "").strip() != "0"
        return cls(name, int(workspace_mib * (1 << 20)), onednn_allowed)


def path_tuning_key(spec: AttentionSpec) -> TuningKey:
    """Return the key under which the tuner stores the fastest path for batches like this one."""
    nearest = next((count for count in TIMED_QUERIES if spec.n_queries < 2 * count), TIMED_QUERIES[-1])
    return TuningKey.of(
        "attention",
        queries=nearest,
        heads=spec.n_heads,
        kv_heads=spec.cache.n_kv_heads,
        **spec.cache.layout.tuning_parameters,
        window=spec.cache.window,
        **ScoreFeatures.of(spec)._asdict(),
    )


def _measured_fastest(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> str | None:
    """Return which of "tiled", "split" and "onednn" the tuner found fastest, or None if no measurement applies."""
    if policy.mode != "auto" or spec.n_queries < GATE_QUERIES or not facts.tuning.fastest:
        return None
    key = path_tuning_key(spec)
    for path in ("tiled", "split", "onednn"):
        if (key, path) in facts.tuning.fastest:
            return path
    return None


def _why_not_onednn(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> str | None:
    """Say why the mode "auto" or "onednn" passes over oneDNN's paths, or return None if it tries them first."""
    fastest = _measured_fastest(spec, facts, policy)
    if not policy.onednn_allowed:
        return "GGML_SYCL_FA_ONEDNN=0 turns oneDNN off"
    if spec.n_queries < GATE_QUERIES:
        return f"oneDNN's gate needs {GATE_QUERIES} queries, and this batch has {spec.n_queries}"
    if reason := why_not_trusted(spec, facts):
        return reason
    if policy.mode == "auto":
        if facts.overrides.only_variant == "":
            return "only plain kernels were asked for"
        if fastest != "onednn" and (reason := why_not_fused(spec, facts)):
            return reason
    if fastest in _KERNEL_PATHS:
        return f"{fastest} measured faster on this device"
    layout = spec.cache.layout
    is_f16 = layout.type_k == F16 and layout.type_v == F16
    if spec.n_keys < GATE_KEYS and not is_f16:
        return f"oneDNN's gate needs {GATE_KEYS} keys unless K and V are f16, and there are {spec.n_keys}"
    return None


def may_use_onednn(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> bool:
    """Say whether the planner would try one of oneDNN's paths."""
    if spec.n_blocks:
        return False
    if policy.mode in PATHS:
        return policy.mode in _ONEDNN_PATHS and spec.n_queries > 1
    return _why_not_onednn(spec, facts, policy) is None


class _Shortlist(NamedTuple):
    """The paths that the planner will try, before it knows whether they fit."""

    reasons_for: dict[str, str]
    """The paths to try, in order, each with the reason to give if it is chosen."""
    reasons_against: dict[str, str]
    """The reason to give for each path if it is not chosen."""


def _check_sparse_mode(spec: AttentionSpec, policy: Policy) -> None:
    """Refuse a dense path for chosen blocks, and the sparse path without them."""
    if spec.n_blocks and policy.mode in PATHS and policy.mode != "sparse":
        raise Error(
            f"attention path {policy.mode} cannot run: it reads all keys, and each query sees only {spec.n_blocks} "
            f"blocks of {spec.block_size}; use auto or sparse"
        )
    if policy.mode == "sparse" and not spec.n_blocks:
        raise Error("attention path sparse cannot run: it needs an indexer, or blocks= in Python; use auto")


def _shortlist(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> _Shortlist:
    _check_sparse_mode(spec, policy)
    if spec.n_blocks:
        reason = f"each query has chosen up to {spec.n_blocks} blocks of {spec.block_size} keys"
        return _Shortlist({"sparse": reason}, dict.fromkeys(PATHS, "it reads all keys"))
    reasons_for, reasons_against = _dense_shortlist(spec, facts, policy)
    reasons_against.pop("sparse", None)
    if spec.block_size:
        reasons_against["sparse"] = "each query would choose all of its keys"
    return _Shortlist(reasons_for, reasons_against)


def _dense_shortlist(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> _Shortlist:
    if spec.n_queries == 1:
        return _Shortlist({"split": "a single query is decode"}, dict.fromkeys(PATHS, "it is for batches of queries"))
    if policy.mode in PATHS and spec.n_queries > 1:
        return _Shortlist({policy.mode: "it was asked for"}, dict.fromkeys(PATHS, f"{policy.mode} was asked for"))

    against = {
        "tiled": "oneDNN's gate is open",
        "split": f"it is for fewer than {GATE_QUERIES} queries",
        "chunked": "all keys fit the budget at once",
    }
    fastest = _measured_fastest(spec, facts, policy)
    if spec.n_queries < GATE_QUERIES:
        our_kernel = {"split": f"the batch has fewer than {GATE_QUERIES} queries"}
        against["tiled"] = f"{spec.n_queries} queries are too few to share out"
    elif fastest in _KERNEL_PATHS:
        our_kernel = {fastest: "it measured fastest on this device"}
        against |= dict.fromkeys(_KERNEL_PATHS, f"{fastest} measured faster on this device")
    else:
        our_kernel = {"tiled": "oneDNN was passed over"}

    if reason := _why_not_onednn(spec, facts, policy):
        return _Shortlist(our_kernel, against | dict.fromkeys(_ONEDNN_PATHS, reason))
    passes = f"{spec.n_queries} queries and {spec.n_keys} keys pass oneDNN's gate"
    if fastest:
        passes += ", where it measured fastest on this device"
    return _Shortlist({"fused": passes, "chunked": f"{passes}, and fused does not fit", **our_kernel}, against)


def _describe_fp16_keys(spec: AttentionSpec) -> str:
    """Return the end of a plan's detail, if a quantized cache keeps some of its keys in FP16 too."""
    if not spec.cache.has_fp16_pages:
        return ""
    if spec.cache.exact:
        keys = f"the first {FIRST_EXACT} and last {spec.cache.exact} or more keys"
    else:
        keys = "the keys of pages that are not full"
    return f"; {keys} are exact, and go through our own f16 kernel"


def _why_not_int8(spec: AttentionSpec, facts: DeviceFacts, path: str) -> str | None:
    """Say why a batch that may use 8-bit integers does not. Return None if it does, if it may not, and for decode."""
    if spec.int8 == Int8Prefill.OFF or spec.n_queries == 1:
        return None
    if path == "sparse":
        return "only the tiled path has them"
    if reason := tiled.why_not_int8(spec, facts):
        return reason
    if path == "tiled":
        return None
    if spec.n_queries < GATE_QUERIES:
        return f"they are for prefill, and the batch has only {spec.n_queries} queries"
    return "only the tiled path has them"


@lru_cache(maxsize=256)
def plan(spec: AttentionSpec, facts: DeviceFacts, policy: Policy) -> Plan:
    """Choose the first path on the shortlist that fits. Only a path that the user has forced can fail to."""
    reasons_for, reasons_against = _shortlist(spec, facts, policy)
    budget = min(policy.budget, facts.hardware.max_allocation_bytes)
    for path, reason in reasons_for.items():
        if path in _ONEDNN_PATHS and (failure := why_not_trusted(spec, facts)):
            raise Error(f"attention path {path} cannot run: {failure}; use tiled")
        try:
            proposal = PATHS[path].propose(spec, facts, budget)
        except Unsuitable as obstacle:
            reasons_against[path] = str(obstacle)
            budget_helps = obstacle.budget_helps
            continue
        reasons = [f"{path}: {reason}"]
        passed_over = [other for other in PATHS if other != path and other in reasons_against]
        reasons += [f"{other}: {reasons_against[other]}" for other in passed_over]
        if why_not := _why_not_int8(spec, facts, path):
            reasons.append(f"8-bit integers: {why_not}")
        tiling = proposal.tiling
        if isinstance(tiling, OnednnTiling) and policy.mode != path:
            tiling = tiling._replace(optional=True)
        detail = proposal.detail + _describe_fp16_keys(spec)
        return Plan(path, proposal.workspace_bytes, tuple(reasons), detail, spec, tiling)

    if path == "sparse":
        raise Error(f"attention path sparse cannot run: {reasons_against[path]}")
    remedy = "use chunked" if path == "fused" else "use tiled"
    if budget_helps:
        remedy = f"raise --attn-workspace (workspace_mib in Python), or {remedy}"
    raise Error(f"attention path {path} cannot run: {reasons_against[path]}; {remedy}")


@lru_cache(maxsize=256)
def max_workspace_bytes(largest: AttentionSpec, facts: DeviceFacts, policy: Policy) -> int:
    """Return the workspace to set aside for `largest` and for every call with fewer queries or keys.

    With the result as its budget, each such call still takes the path that `policy` gives it. A path makes the largest
    oneDNN calls that fit, so the smaller budget can only shrink those. A sparse `largest` stands only for sparse calls.
    """
    if facts.hardware.kind == "gpu":
        # A GPU's memory is planned before anything is measured on it.
        facts = facts.with_tuning(fastest=frozenset())
    budget = min(policy.budget, facts.hardware.max_allocation_bytes)
    _check_sparse_mode(largest, policy)
    if largest.n_blocks:
        return sparse.max_workspace_bytes(largest, facts, budget)
    if _always_splits(largest, policy):
        return _smaller_batches_bytes(largest, facts, policy, budget)
    try:
        largest_plan = plan(largest, facts, policy)
    except Error:
        # A forced `fused` path may still serve the shorter contexts.
        if policy.mode != "fused" or why_not_trusted(largest, facts):
            raise
        return budget
    # With fewer keys than `largest`, `fused` runs for as long as it fits, and so may take all of the budget.
    follows_gate = policy.mode in ("auto", "onednn")
    if follows_gate and largest_plan.path != "fused" and not _why_not_onednn(largest, facts, policy):
        return budget
    return max(largest_plan.workspace_bytes, _smaller_batches_bytes(largest, facts, policy, budget))


def _always_splits(spec: AttentionSpec, policy: Policy) -> bool:
    return spec.n_queries == 1 or (spec.n_queries < GATE_QUERIES and policy.mode not in PATHS)


def _smaller_batches_bytes(largest: AttentionSpec, facts: DeviceFacts, policy: Policy, budget: int) -> int:
    """A smaller batch may take the `split` path, and need room for the results of its splits."""
    workspace_bytes = 0
    for n_queries in (*range(1, GATE_QUERIES), *TIMED_QUERIES):
        if n_queries <= largest.n_queries:
            n_rows = min(n_queries * largest.n_sequences, largest.n_rows)
            smaller = replace(largest, n_queries=n_queries, n_rows=n_rows)
            workspace_bytes = max(workspace_bytes, _workspace_bytes(smaller, facts, policy, budget))
    return workspace_bytes


def _workspace_bytes(spec: AttentionSpec, facts: DeviceFacts, policy: Policy, budget: int) -> int:
    """Return the workspace of a call's plan. That of a small batch is known without choosing its kernel."""
    if _always_splits(spec, policy):
        return split_workspace_bytes(spec, split.count_splits(spec, facts, budget))
    return plan(spec, facts, policy).workspace_bytes
