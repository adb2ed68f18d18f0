"""Joining partial attention results by their log-sum-exp."""

from dataclasses import dataclass
from functools import cache

from graphs.attention.call import AttentionCall, ExactParts
from graphs.attention.spec import AttentionSpec
from graphs.cache import HeadLayout
from graphs.cache.store import hadamard_code
from sycl_backend import CommandGraph, Kernel, Place, ceil_div, constants, read_cl

_ITEMS = 64  # in a GPU's work-group: one for each value of a rotated block of V


@dataclass(frozen=True)
class PartialResults:
    """Partial results, with the steps in rows between parts, tokens and heads."""

    out: Place | None = None
    lse: Place | None = None
    count: int = 0
    steps: tuple[int, int, int] = (0, 0, 0)
    row_pitch: int = 0  # in values
    half: bool = False
    seen: Place | None = None  # for oneDNN's results: whether each row saw any key,
    scale: Place | None = None  # and the factor that staging took out of V


@cache
def _kernel(head_dim_v: int, rotation: int, half: bool, grouped: bool) -> Kernel:
    sizes = constants(HEAD_V=head_dim_v, ROTATION_V=rotation, HALF_PARTS=half, GROUPED=grouped, ITEMS=_ITEMS)
    name, group_size = ("merge_gpu", _ITEMS) if grouped else ("merge", None)
    return Kernel(name, sizes, hadamard_code(), read_cl(__file__, "merge"), group_size=group_size)


def merge_kernel(layout: HeadLayout, grouped: bool, half: bool = False) -> Kernel:
    return _kernel(layout.head_dim_v, layout.rotation_v, half, grouped)


def merge(
    graph: CommandGraph,
    spec: AttentionSpec,
    call: AttentionCall,
    parts: PartialResults,
    *,
    carry: bool,
    grouped: bool,
    finish: bool = True,
    tokens: range | None = None,
    heads: range | None = None,
) -> None:
    """Join `parts` into the call's result, for some of its `tokens` and `heads` or, as the last must, for all."""
    exact = call.exact if finish else ExactParts()
    layout = spec.cache.layout
    tokens, heads = tokens or range(spec.n_rows), heads or range(spec.n_heads)
    graph.launch(
        merge_kernel(layout, grouped, parts.half),
        len(tokens) * len(heads),
        grain=ceil_div(16, max(parts.count, 1)),
        parts=parts.out,
        part_lse=parts.lse,
        n_parts=parts.count,
        part_rows=parts.steps[0],
        token_rows=parts.steps[1],
        head_rows=parts.steps[2],
        row_pitch=parts.row_pitch,
        staged=parts.seen is not None,
        seen=parts.seen,
        part_scale=parts.scale,
        n_part_heads=len(heads),
        out=call.out.place.at(4 * (tokens.start * call.out.stride + heads.start * layout.head_dim_v)),
        out_stride=call.out.stride,
        lse=call.lse.at(4 * (tokens.start * spec.n_heads + heads.start)),
        n_heads=spec.n_heads,
        carry=carry,
        finish=finish,
        has_sinks=spec.sinks,
        sinks=call.sinks.at(4 * heads.start) if call.sinks else None,
        exact=exact.out,
        exact_lse=exact.lse,
        n_exact_parts=exact.n_parts,
        exact_rows=spec.n_rows * spec.n_heads,
    )
