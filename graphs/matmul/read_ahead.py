"""Starts the disk on the experts of a mapped matrix that a batch has chosen, before a matmul touches them."""

from functools import cache

import host_os
from graphs.matmul.problem import MatmulProblem
from sycl_backend import CommandGraph, Kernel, read_cl


@cache
def _kernel() -> Kernel:
    return Kernel("read_ahead", read_cl(__file__, "read_ahead_cpu"))


def read_ahead(graph: CommandGraph, problem: MatmulProblem) -> None:
    """Record launches that overlap the step before them, which must itself come after the routing."""
    routes = problem.routes
    if not routes or not problem.matrix.is_mapped or not host_os.HAS_MADVISE:
        return
    for slab in problem.matrix.slabs:
        graph.launch(
            _kernel(),
            routes.n_ranges,
            grain=4,
            independent=True,
            weights=slab.buffer,
            expert_bytes=slab.buffer.nbytes // routes.n_matrices,
            expert_ids=routes.expert_ids,
            sorted_choices=routes.sorted_choices,
            expert_ranges=routes.expert_ranges,
        )
