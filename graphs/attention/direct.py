"""What `tiled` and `split` share: kernels that read the cache directly, over one or more splits of the keys."""

from dataclasses import dataclass

from graphs.attention.call import AttentionCall
from graphs.attention.merge import PartialResults, merge
from graphs.attention.spec import AttentionSpec
from sycl_backend import Argument, CommandGraph, Kernel, Place


@dataclass(frozen=True)
class Variant:
    """A kernel and how to launch it for one split."""

    kernel: Kernel
    tasks: int
    about: str  # for the plan
    launches: tuple[dict[str, Argument], ...] = ({},)  # the arguments of each


def parts_bytes(spec: AttentionSpec, n_splits: int) -> int:
    """A single split writes the result itself."""
    return 4 * n_splits * spec.n_rows * spec.n_heads * (spec.cache.layout.head_dim_v + 1) if n_splits > 1 else 0


def record_splits(
    graph: CommandGraph, spec: AttentionSpec, call: AttentionCall, variant: Variant, n_splits: int, workspace: Place
) -> None:
    layout, rows = spec.cache.layout, spec.n_rows * spec.n_heads
    parts = PartialResults()
    results: dict[str, Argument] = {"out": call.out.place, "out_stride": call.out.stride, "lse": call.lse}
    if n_splits > 1:
        lse = workspace.at(4 * n_splits * rows * layout.head_dim_v)
        parts = PartialResults(workspace, lse, n_splits, (rows, spec.n_heads, 1), layout.head_dim_v)
        results = {"out": workspace, "out_stride": spec.n_heads * layout.head_dim_v, "lse": lse}
    arguments = call.arguments(spec) | results | {"n_tokens": spec.n_rows, "n_splits": n_splits, "with_first": 0}
    for number, own in enumerate(variant.launches):
        beside_ends = number == 0 and call.exact.n_parts > 0
        graph.launch(variant.kernel, variant.tasks * n_splits, 0, beside_ends, **arguments, **own)
    if n_splits > 1 or call.needs_last_merge(spec):
        merge(graph, spec, call, parts, carry=n_splits == 1, grouped=variant.kernel.group_size is not None)
