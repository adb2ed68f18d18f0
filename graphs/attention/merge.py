"""Merges partial attention results, each over some of the keys, by their log-sum-exp. The kernel is merge.cl."""

from dataclasses import dataclass
from functools import cache

from graphs.attention.call import AttentionCall, ExactParts
from graphs.attention.spec import AttentionSpec
from graphs.cache import HeadLayout
from graphs.cache.store import hadamard_code
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl

_FLOAT_BYTES = 4
_WORK_ITEMS = 64
"""A GPU's work-group has one item for each value in a block of V's Hadamard rotation."""


@dataclass(frozen=True)
class PartialResults:
    """The outputs and log-sum-exps of `count` parts. A row is one part, token and head. The default has no parts."""

    out: Place | None = None
    lse: Place | None = None
    count: int = 0
    row_strides: tuple[int, int, int] = (0, 0, 0)
    """The distances, in rows, between neighbouring parts, tokens and heads."""
    row_pitch: int = 0
    """The number of values from one row of `out` to the next."""
    half: bool = False
    """`out` is FP16, not f32."""
    sees_keys: Place | None = None
    """For oneDNN's results only, an int for each row says whether it saw any key."""
    scale: Place | None = None
    """For oneDNN's results only, this float undoes the scaling that made V fit FP16."""


@cache
def _kernel(head_dim_v: int, rotation: int, half: bool, grouped: bool) -> Kernel:
    sizes = constants(HEAD_V=head_dim_v, ROTATION_V=rotation, HALF_PARTS=half, GROUPED=grouped, WORK_ITEMS=_WORK_ITEMS)
    source = sizes + hadamard_code() + read_cl(__file__, "merge")
    if grouped:
        return Kernel("merge_gpu", source, group_size=_WORK_ITEMS)
    return Kernel("merge", source)


def merge_kernel(layout: HeadLayout, grouped: bool, half: bool = False) -> Kernel:
    """Return the kernel for f32 or `half` parts. If `grouped`, a work-group merges each row, as suits a GPU."""
    return _kernel(layout.head_dim_v, layout.rotation_v, half, grouped)


def merge(
    graph: CommandGraph,
    spec: AttentionSpec,
    call: AttentionCall,
    parts: PartialResults,
    *,
    accumulate: bool,
    grouped: bool,
    is_last: bool = True,
    tokens: range | None = None,
    heads: range | None = None,
) -> None:
    """Merge `parts` into `call.out` and `call.lse`. With `accumulate`, what those already hold is one more part.

    The last merge of a call also counts the sinks and the results over the cache's FP16 pages (`call.exact`), and
    undoes V's rotation. It must cover all rows. An earlier merge may cover only some `tokens` and `heads`.
    """
    layout = spec.cache.layout
    exact = call.exact if is_last else ExactParts()
    tokens = tokens or range(spec.n_rows)
    heads = heads or range(spec.n_heads)
    part_rows, token_rows, head_rows = parts.row_strides
    first_value = tokens.start * call.out.stride + heads.start * layout.head_dim_v
    first_row = tokens.start * spec.n_heads + heads.start
    graph.launch(
        merge_kernel(layout, grouped, parts.half),
        len(tokens) * len(heads),
        grain=ceil_div(16, max(parts.count, 1)),
        parts=parts.out,
        part_lse=parts.lse,
        n_parts=parts.count,
        part_rows=part_rows,
        token_rows=token_rows,
        head_rows=head_rows,
        row_pitch=parts.row_pitch,
        from_onednn=parts.sees_keys is not None,
        sees_keys=parts.sees_keys,
        part_scale=parts.scale,
        n_part_heads=len(heads),
        out=call.out.place.at(_FLOAT_BYTES * first_value),
        out_stride=call.out.stride,
        lse=call.lse.at(_FLOAT_BYTES * first_row),
        n_heads=spec.n_heads,
        accumulate=accumulate,
        is_last=is_last,
        has_sinks=spec.sinks,
        sinks=call.sinks.at(_FLOAT_BYTES * heads.start) if call.sinks else None,
        exact=exact.out,
        exact_lse=exact.lse,
        n_exact_parts=exact.n_parts,
        exact_rows=spec.n_rows * spec.n_heads,
    )
