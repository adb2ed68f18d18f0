"""The exact ends' share of a call, whatever path the quantized keys take. `tiled` or `split` reads their twins."""

from dataclasses import replace

from graphs.attention import split
from graphs.attention.call import AttentionCall, ExactParts
from graphs.attention.spec import AttentionSpec
from graphs.cache.exact_ends import ExactEnds
from sycl_backend import CommandGraph, Scratch

_SPARE_ROWS = 16  # a batch with fewer rows may divide its last keys into splits


def exact_ends_spec(spec: AttentionSpec) -> AttentionSpec:
    """It does not depend on the length, and so nor does the recording."""
    ends = ExactEnds.of(spec.cache)
    n_keys = min(ends.n_last + ends.step, spec.cache.window or 1 << 31) + spec.n_queries
    return replace(spec, cache=spec.cache.fp16_shape, n_keys=n_keys, sinks=False)


def record(graph: CommandGraph, whole: AttentionSpec, call: AttentionCall) -> ExactParts:
    assert call.pool.fp16_pool and call.batch.fp16_index
    spec, facts, with_first = exact_ends_spec(whole), graph.facts, whole.cache.exact > 0
    n_splits = min(split.count_splits(spec, facts), max(_SPARE_ROWS // spec.n_rows, 1))
    variant = split.variant(spec, facts, split.Tiling(n_splits, split.is_wide(spec, facts)))
    width, most_rows = spec.n_heads * spec.cache.layout.head_dim_v, spec.n_rows + max(spec.n_rows, _SPARE_ROWS)
    out = Scratch(("exact parts", width), 4 * most_rows * width)
    lse = Scratch(("exact lse", spec.n_heads), 4 * most_rows * spec.n_heads)
    arguments = replace(call, pool=call.pool.fp16_pool, batch=call.batch.fp16_index).arguments(spec)
    arguments |= {"pages": call.batch.fp16_index.pages(2 * spec.n_sequences, spec.n_rows), "out": out, "lse": lse}
    arguments |= {"out_stride": width, "n_tokens": spec.n_rows, "n_splits": n_splits, "with_first": with_first}
    for own in variant.launches:
        graph.launch(variant.kernel, variant.tasks * (n_splits + with_first), 0, False, **arguments, **own)
    return ExactParts(out, lse, n_splits + with_first)
