"""Routing for a mixture of experts (MoE): selecting each token's top-k experts, and summing their results.

All of it runs on the device, so Python never waits for the router. A *choice* is one expert of one token: choice
`token * n_used + j` is the token's j-th best. `route` makes the tables of choices, the experts' matmuls read them, and
`combine` sums their rows. The kernels are in moe.cl.
"""

from functools import cache
from itertools import accumulate as running_sums
from typing import NamedTuple

from graphs.rows import Rows, real_count
from sycl_backend import Argument, CommandGraph, DeviceFacts, Kernel, Place, Scratch, read_cl, round_up

# Each kind of matmul takes this many choices of one expert at a time.
CPU_TILE = 4
DOT_TILE = 8
XMX_TILE = 32
_MIN_XMX_CHOICES = 12  # With fewer choices than this for each expert, XMX would multiply mostly padding.


class Router(NamedTuple):
    """How a token's router logits become its experts and their weights.

    By default, the `n_used` highest logits are selected, and their weights are a softmax over those alone.

    Attributes:
        sigmoid: The weights are each logit's sigmoid, in place of a softmax over all experts.
        normalized: The selected weights are divided by their sum.
        factor: The weights are multiplied by this in the end.
        biases: A float for each expert, which is added to its weight for the selection alone.
        n_groups: The experts form this many equal groups, and only those of the best `n_groups_used` are selected.
    """

    n_used: int
    sigmoid: bool = False
    normalized: bool = True
    factor: float = 1.0
    biases: Place | None = None
    n_groups: int = 1
    n_groups_used: int = 1


def _matmul_tile(facts: DeviceFacts, n_tokens: int, n_choices: int, n_experts: int) -> int:
    """Return how many choices of one expert the matmul will take at a time. With 1, they need no sorting."""
    if facts.hardware.family == "cpu":
        return CPU_TILE if n_tokens > 1 else 1
    if n_choices <= n_experts:
        return 1
    return XMX_TILE if n_choices >= _MIN_XMX_CHOICES * n_experts else DOT_TILE


class Routes:
    """The device tables that say which experts each token goes to.

    A matmul reads one expert's inputs from consecutive rows, so choices are sorted by expert, and each expert's rows
    are padded to a multiple of `tile`. With a `tile` of 1, `route` does not sort them.

    Attributes:
        n_ranges: The most experts that can have a choice.
        n_sorted_rows: The most rows that the sorted choices can take, padding included.
        max_sorted_rows: The same for the widest tile. Memory is sized by it, so the largest batch's serves all others.
        expert_ids: The expert of each choice.
        expert_weights: The weight of each choice's result.
        sorted_rows: The sorted row of each choice.
        sorted_choices: The choice in each sorted row, or -1 for padding.
        expert_ranges: `n_ranges` pairs: an expert's first sorted row, and its number of choices, which may be 0.
        counts: The number of choices of each expert.
    """

    def __init__(self, facts: DeviceFacts, n_tokens: int, n_experts: int, n_used: int) -> None:
        self.n_experts = n_experts
        self.n_used = n_used
        self.n_choices = n_tokens * n_used
        self.tile = _matmul_tile(facts, n_tokens, self.n_choices, n_experts)
        self.n_ranges = min(self.n_choices, n_experts)
        self.n_sorted_rows = self._count_sorted_rows(self.tile)
        self.max_sorted_rows = self._count_sorted_rows(CPU_TILE if facts.hardware.family == "cpu" else XMX_TILE)

        # The tables share one allocation. Their entries have 4 bytes, and kernels read choices 16 at a time.
        padded_choices = round_up(self.n_choices, 16)
        lengths = [padded_choices, padded_choices, padded_choices, self.max_sorted_rows, 2 * self.n_ranges, n_experts]
        memory = Scratch("routes", 4 * sum(lengths))
        tables = [memory.at(4 * start) for start in running_sums(lengths[:-1], initial=0)]
        self.expert_ids = tables[0]
        self.expert_weights = tables[1]
        self.sorted_rows = tables[2]
        self.sorted_choices = tables[3]
        self.expert_ranges = tables[4]
        self.counts = tables[5]

    def _count_sorted_rows(self, tile: int) -> int:
        return round_up(self.n_choices + self.n_ranges * (tile - 1), tile)

    @property
    def arguments(self) -> dict[str, Argument]:
        """The arguments for a kernel's ROUTES_PARAMETERS."""
        return {
            "expert_ids": self.expert_ids,
            "expert_weights": self.expert_weights,
            "sorted_rows": self.sorted_rows,
            "sorted_choices": self.sorted_choices,
            "expert_ranges": self.expert_ranges,
        }


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, "moe"))


def _weigh_experts(graph: CommandGraph, logits: Rows, router: Router) -> tuple[Rows, Rows]:
    """Return the scores by which experts are selected, and the experts' weights. Both are [token][expert]."""
    scores = Rows.scratch(logits.count, logits.width)
    weights = Rows.scratch(logits.count, logits.width)
    graph.launch(
        _kernel("weigh_experts"),
        logits.count,
        grain=8,
        logits=logits.place,
        logits_stride=logits.stride,
        n_experts=logits.width,
        sigmoid=router.sigmoid,
        has_biases=router.biases is not None,
        biases=router.biases,
        n_groups=router.n_groups,
        n_groups_used=router.n_groups_used,
        scores=scores.place,
        weights=weights.place,
        stride=scores.stride,
    )
    return scores, weights


def _sort_by_expert(graph: CommandGraph, routes: Routes) -> None:
    graph.launch(
        _kernel("count_choices"),
        routes.n_experts,
        grain=16,
        expert_ids=routes.expert_ids,
        n_choices=routes.n_choices,
        counts=routes.counts,
    )
    graph.launch(
        _kernel("sort_choices"),
        routes.n_experts,
        grain=16,
        independent=False,
        counts=routes.counts,
        tile=routes.tile,
        n_experts=routes.n_experts,
        n_choices=routes.n_choices,
        n_sorted_rows=routes.n_sorted_rows,
        n_ranges=routes.n_ranges,
        **routes.arguments,
    )


def route(graph: CommandGraph, logits: Rows, router: Router) -> Routes:
    """Select each token's experts from its router `logits`, which are [token][expert], and sort them by expert."""
    # The default router selects on the logits themselves, which saves a launch.
    scores = logits
    weights = None
    if router != Router(router.n_used, factor=router.factor):
        scores, weights = _weigh_experts(graph, logits, router)
    routes = Routes(graph.facts, scores.count, scores.width, router.n_used)
    graph.launch(
        _kernel("select_top_k"),
        scores.count * graph.facts.hardware.threads_per_row,
        grain=8,
        independent=False,
        scores=scores.place,
        stride=scores.stride,
        n_experts=routes.n_experts,
        n_used=router.n_used,
        will_be_sorted=routes.tile > 1,
        has_weights=weights is not None,
        weights=weights.place if weights else None,
        normalized=router.normalized,
        factor=router.factor,
        **real_count(scores.count),
        **routes.arguments,
    )
    if routes.tile > 1:
        _sort_by_expert(graph, routes)
    return routes


def route_to_all(graph: CommandGraph, n_tokens: int, n_matrices: int) -> Routes:
    """Return routes in which each token's choice j is matrix j.

    With these, the experts' matmul serves as a batched matmul. Latent attention uses that to multiply each head by its
    own matrix.
    """
    routes = Routes(graph.facts, n_tokens, n_matrices, n_matrices)
    graph.launch(
        _kernel("sort_all_choices"),
        routes.n_sorted_rows,
        grain=256,
        independent=False,
        n_tokens=n_tokens,
        n_experts=n_matrices,
        tile=routes.tile,
        **routes.arguments,
    )
    return routes


def combine(
    graph: CommandGraph,
    routes: Routes | None,
    results: Rows,
    out: Rows,
    accumulate: bool,
    shared: tuple[Rows, Rows | None] | None = None,
) -> None:
    """Write the weighted sum of each token's `results` to `out`, or add it to `out` if `accumulate`.

    Args:
        results: A row for each choice. With no `routes`, it has each token's sum already.
        shared: A shared expert's result, which is added too, and the logit of its sigmoid gate if it has one.
    """
    assert results.stride == out.stride
    shared_result, gates = shared or (None, None)
    graph.launch(
        _kernel("combine"),
        out.count * out.stride // 16,
        grain=256,
        results=results.place,
        expert_weights=routes.expert_weights if routes else None,
        n_used=routes.n_used if routes else 0,
        stride=out.stride,
        has_shared=shared_result is not None,
        shared=shared_result.place if shared_result else None,
        gates=gates.place if gates else None,
        gate_stride=gates.stride if gates else 0,
        out=out.place,
        accumulate=accumulate,
    )
