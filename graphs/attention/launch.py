"""Launches the kernels of the `tiled` and `split` paths, which read the paged cache directly.

Such a kernel can divide each sequence's keys into splits. Every split writes an output and a log-sum-exp of its own to
the workspace, and the merge kernel joins them.
"""

from dataclasses import dataclass

from graphs.attention.call import AttentionCall
from graphs.attention.merge import PartialResults, merge
from graphs.attention.spec import AttentionSpec
from sycl_backend import Argument, CommandGraph, Kernel, Place

_FLOAT_BYTES = 4


@dataclass(frozen=True)
class KernelChoice:
    """The kernel that was chosen for a spec, and how to launch it."""

    kernel: Kernel
    tasks_per_split: int
    """The number of tasks, or on a GPU of work-groups, for each split of the keys."""
    detail: str
    """A description for the plan."""
    launches: tuple[dict[str, Argument], ...] = ({},)
    """The kernel's extra arguments for each launch. Only a GPU's watchdog calls for more than one."""


def split_workspace_bytes(spec: AttentionSpec, n_splits: int) -> int:
    """Return the size of the splits' outputs and log-sum-exps. A single split writes straight to the call's result."""
    if n_splits <= 1:
        return 0
    floats_per_row = spec.cache.layout.head_dim_v + 1
    return _FLOAT_BYTES * n_splits * spec.n_rows * spec.n_heads * floats_per_row


def record_splits(
    graph: CommandGraph,
    spec: AttentionSpec,
    call: AttentionCall,
    choice: KernelChoice,
    n_splits: int,
    workspace: Place,
) -> None:
    """Add the kernel's launches to `graph`, and then the merge if one is needed."""
    head_dim_v = spec.cache.layout.head_dim_v
    arguments = call.arguments(spec)
    arguments |= {"n_tokens": spec.n_rows, "n_splits": n_splits, "has_first_split": 0}
    if n_splits == 1:
        parts = PartialResults()
        arguments |= {"out": call.out.place, "out_stride": call.out.stride, "lse": call.lse}
    else:
        rows_per_split = spec.n_rows * spec.n_heads
        lse = workspace.at(_FLOAT_BYTES * n_splits * rows_per_split * head_dim_v)
        parts = PartialResults(
            workspace, lse, n_splits, row_strides=(rows_per_split, spec.n_heads, 1), row_pitch=head_dim_v
        )
        arguments |= {"out": workspace, "out_stride": spec.n_heads * head_dim_v, "lse": lse}

    n_tasks = choice.tasks_per_split * n_splits
    for number, extra_arguments in enumerate(choice.launches):
        # The launch before the first is that over the cache's FP16 pages, if there is one. The two may overlap.
        independent = number == 0 and call.exact.n_parts > 0
        graph.launch(choice.kernel, n_tasks, 0, independent, **arguments, **extra_arguments)
    if n_splits > 1 or call.needs_last_merge(spec):
        in_work_groups = choice.kernel.group_size is not None
        merge(graph, spec, call, parts, accumulate=n_splits == 1, grouped=in_work_groups)
