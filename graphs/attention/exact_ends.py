"""Attention over a quantized cache's exact ends.

Most of the error of a quantized cache comes from a sequence's first few keys and its latest ones. So the cache keeps
those positions, its "exact ends", in FP16 pages too. The kernels of the `split` or the `sparse` path attend to those,
and leave partial results for the call's last merge. Only tiled_staged.py's kernel, which covers the exact ends itself,
does without.
"""

from dataclasses import replace

from graphs.attention import sparse, split, tiled
from graphs.attention.call import AttentionCall, ExactParts
from graphs.attention.spec import AttentionSpec, Plan
from sycl_backend import CommandGraph, DeviceFacts, Scratch, ceil_div

_FLOAT_BYTES = 4
_MAX_SPLIT_TOKENS = {"cpu": 16, "gpu": 64}
"""A small batch may divide its latest keys into splits, as long as splits times tokens is no more than this."""
_KEYS_PER_GPU_SPLIT = 32
"""The latest keys are so few that only short splits spread them over a GPU."""


def exact_ends_spec(spec: AttentionSpec) -> AttentionSpec:
    """Describe the part of `spec` that reads the FP16 pages.

    The result does not depend on the sequences' lengths, so one recorded launch serves all of them.
    """
    return replace(spec, cache=spec.cache.fp16_shape, n_keys=spec.n_latest_exact_keys, sinks=False)


def scratch(spec: AttentionSpec, facts: DeviceFacts) -> tuple[Scratch, Scratch]:
    """Return room for the outputs and the log-sum-exps of the first keys' split, and of the most others."""
    out_stride = spec.n_heads * spec.cache.layout.head_dim_v
    max_tokens = spec.n_rows + max(spec.n_rows, _MAX_SPLIT_TOKENS[facts.hardware.kind])
    out = Scratch(("exact parts", out_stride), _FLOAT_BYTES * max_tokens * out_stride)
    lse = Scratch(("exact lse", spec.n_heads), _FLOAT_BYTES * max_tokens * spec.n_heads)
    return out, lse


def _count_splits(spec: AttentionSpec, facts: DeviceFacts) -> int:
    """Return the number of splits of the latest keys."""
    kind = facts.hardware.kind
    max_splits = max(_MAX_SPLIT_TOKENS[kind] // spec.n_rows, 1)
    if spec.n_blocks and facts.hardware.family == "cpu":
        return 1  # In a sorted table, the latest keys would all fall to the last split.
    wanted_splits = ceil_div(spec.n_keys, _KEYS_PER_GPU_SPLIT) if kind == "gpu" else split.count_splits(spec, facts)
    return min(wanted_splits, max_splits)


def record(graph: CommandGraph, plan: Plan, call: AttentionCall) -> ExactParts:
    """Add the launches over the FP16 pages to `graph`, and return where their results will be."""
    assert call.pool.fp16_pool and call.batch.fp16_index
    spec = exact_ends_spec(plan.spec)
    # There are no first keys with exact ends turned off, when a kv4, kv3 or kv2 cache still has its latest keys in
    # FP16, because it can quantize only whole pages.
    has_first_keys = plan.spec.cache.exact > 0
    if tiled.uses_int8(plan):
        # In f32, these few keys would take as long as a thousand others. 16-bit integers are about as fine as FP16.
        n_splits = 1
        has_first_split = False
        choice = tiled.choose_kernel(spec, graph.facts, bits=tiled.INT16, adds_first_keys=has_first_keys)
    else:
        n_splits = _count_splits(spec, graph.facts)
        has_first_split = has_first_keys
        path = sparse if spec.n_blocks else split
        choice = path.choose_kernel(spec, graph.facts, n_splits)
    n_parts = n_splits + 1 if has_first_split else n_splits

    out, lse = scratch(spec, graph.facts)
    fp16_call = replace(call, pool=call.pool.fp16_pool, batch=call.batch.fp16_index)
    arguments = fp16_call.arguments(spec)
    arguments |= {
        # This index has two segments for each sequence: one for its latest keys, and one for its first.
        "pages": fp16_call.batch.pages(2 * spec.n_sequences, spec.n_rows),
        "out": out,
        "out_stride": spec.n_heads * spec.cache.layout.head_dim_v,
        "lse": lse,
        "n_tokens": spec.n_rows,
        "n_splits": n_splits,
        "has_first_split": has_first_split,
    }
    for extra_arguments in choice.launches:
        graph.launch(choice.kernel, choice.tasks_per_split * n_parts, 0, False, **arguments, **extra_arguments)
    return ExactParts(out, lse, n_parts)
