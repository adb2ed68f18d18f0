"""Sizing oneDNN's calls: which shapes it fuses, and where each staged tensor lies in the workspace."""

from collections.abc import Iterator
from typing import NamedTuple

from graphs.attention.spec import AttentionSpec, Proposal
from graphs.cache import HeadLayout
from sycl_backend import DeviceFacts, round_up
from sycl_backend.memory import ALIGNMENT
from sycl_backend.onednn import SdpaShape

_MOST_QUERIES = 1024  # in a call
_FUSED_SCRATCH = 64 << 10


class OnednnTiling(NamedTuple):
    """The most that one call takes."""

    kv_heads: int
    queries: int
    keys: int
    optional: bool = False  # oneDNN was our choice and not the caller's, so `tiled` steps in if it fails


def bucket(count: int) -> int:
    """A length to pad `count` to, by an eighth at most once it is long, since each shape costs oneDNN a compilation."""
    return round_up(count, max(32, 1 << max(count.bit_length() - 4, 0)))


def variant_name(layout: HeadLayout) -> str:
    return f"oneDNN's attention over {layout}"


def why_not_trusted(spec: AttentionSpec, facts: DeviceFacts) -> str | None:
    name = variant_name(spec.cache.layout)
    return f"{name} failed its trial or a call on this device" if name in facts.tuning.rejected else None


def why_not_fused(spec: AttentionSpec, facts: DeviceFacts) -> str | None:
    """Why oneDNN would run its reference implementation, which holds all scores in memory; None if it would not."""
    layout = spec.cache.layout
    obstacles = {
        "oneDNN's SDPA is a reference implementation on a CPU": facts.hardware.kind == "cpu",
        "oneDNN's fused kernel needs XMX, which this GPU lacks": not facts.hardware.xmx
        and not facts.hardware.fused_head_size,
        f"oneDNN's fused kernel needs driver 24.22 or later, and this is {facts.hardware.driver}": not facts.hardware.fused_head_size,
        "oneDNN's fused kernel has no softcap": spec.softcap != 0,
        "oneDNN's fused kernel needs equal K and V head sizes": layout.head_dim != layout.head_dim_v,
        f"oneDNN's fused kernel takes head sizes up to {facts.hardware.fused_head_size}": layout.head_dim
        > facts.hardware.fused_head_size,
        f"oneDNN's fused kernel is not trusted with heads of {layout.head_dim} on {facts.hardware.architecture}": (
            layout.head_dim in facts.hardware.unfused_head_sizes
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def sdpa_shape(spec: AttentionSpec, graph_type: str, tiling: OnednnTiling) -> SdpaShape:
    layout = spec.cache.layout
    sizes = tiling.kv_heads, spec.gqa_ratio, tiling.queries, tiling.keys, layout.padded_k, layout.padded_v
    return SdpaShape(graph_type, *sizes, head_masks=spec.bias or spec.alibi, softcap=spec.softcap != 0)


def _scratch_bytes(spec: AttentionSpec, facts: DeviceFacts, shape: SdpaShape) -> int:
    if why_not_fused(spec, facts) is None:
        return _FUSED_SCRATCH
    tensors = shape.tensors
    # The scores, before and after softmax, and on a CPU a panel of 64 columns that each thread packs for each matmul.
    scores = 2 * tensors["masked"].nbytes + 4 * tensors["lse"].nbytes
    if facts.hardware.kind == "gpu":
        return scores + tensors["weights"].nbytes + _FUSED_SCRATCH
    panel = 4 * 64 * (shape.head_dim + min(shape.n_keys, 1024) + 64)
    return scores + max(facts.hardware.compute_units, facts.hardware.runtime_threads) * panel


def workspace_regions(spec: AttentionSpec, facts: DeviceFacts, tiling: OnednnTiling) -> dict[str, int]:
    """The bytes of each part of the workspace, in order. K and V are staged for all heads at once."""
    sizes = dict.fromkeys(("peaks", "scale", "cap", "out_scale"), 16)
    for prefix, kind in {"": facts.staging_type, "wide_": facts.hardware.onednn_type}.items():
        if not prefix or kind != facts.staging_type:
            call = sdpa_shape(spec, kind, tiling).tensors
            all_heads = sdpa_shape(spec, kind, tiling._replace(kv_heads=spec.cache.n_kv_heads)).tensors
            sizes |= {prefix + name: call[name].nbytes for name in ("q", "mask", "out")}
            sizes |= {prefix + name: all_heads[name].nbytes for name in ("k", "v")}
    sizes["lse"] = sizes["seen"] = call["lse"].nbytes
    sizes["scratch"] = _scratch_bytes(spec, facts, sdpa_shape(spec, facts.hardware.onednn_type, tiling))
    return {name: round_up(size, ALIGNMENT) for name, size in sizes.items()}


def tilings(spec: AttentionSpec, keys: int) -> Iterator[OnednnTiling]:
    """The ways to take `keys` keys a call, from the fewest calls to the least memory."""
    n_kv_heads, queries = spec.cache.n_kv_heads, min(bucket(spec.n_queries), _MOST_QUERIES)
    yield from (OnednnTiling(heads, queries, keys) for heads in range(n_kv_heads, 0, -1) if n_kv_heads % heads == 0)
    yield from (OnednnTiling(1, fewer, keys) for fewer in (512, 256, 128, 64, 32, 16, 8) if fewer < queries)


def proposal(spec: AttentionSpec, facts: DeviceFacts, tiling: OnednnTiling) -> Proposal:
    staging = f"{facts.staging_type} staging"
    if facts.staging_type == "f32":
        staging += ", as oneDNN has no f16 graph on this device"
    elif facts.hardware.onednn_type == "f32":
        staging += ", widened to f32 for the graph"
    calls = f"{tiling.kv_heads} KV heads, {tiling.queries} queries and {tiling.keys} keys a call"
    return Proposal(tiling, sum(workspace_regions(spec, facts, tiling).values()), f"{staging}; {calls}")
