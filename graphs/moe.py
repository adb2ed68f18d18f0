"""Sending tokens to experts and bringing their results back, all on the device: see moe.cl."""

from functools import cache
from itertools import accumulate as running_sums
from typing import NamedTuple

from graphs.rows import Rows, real_count
from sycl_backend import Argument, CommandGraph, DeviceFacts, Kernel, Place, Scratch, read_cl, round_up

CPU_TILE, DOT_TILE, XMX_TILE = 4, 8, 32  # choices that each kind of matmul takes at a time
_XMX_CHOICES = 12  # for each expert; with fewer, XMX would multiply mostly padding


class Router(NamedTuple):
    """How a token's scores become its experts and their shares. By default, a softmax over the best alone."""

    n_used: int
    sigmoid: bool = False  # in place of a softmax over all
    normalized: bool = True  # the chosen shares add up to `factor`
    factor: float = 1.0
    biases: Place | None = None  # added to the shares for choosing alone
    n_groups: int = 1
    n_groups_used: int = 1


class Routes:
    """Which experts each of `n_tokens` goes to."""

    def __init__(self, facts: DeviceFacts, n_tokens: int, n_experts: int, n_used: int) -> None:
        self.n_experts, self.n_used, self.n_choices = n_experts, n_used, n_tokens * n_used
        if facts.hardware.family == "cpu":
            self.tile = CPU_TILE if n_tokens > 1 else 1
        elif self.n_choices > n_experts:
            self.tile = XMX_TILE if self.n_choices >= _XMX_CHOICES * n_experts else DOT_TILE
        else:
            self.tile = 1
        self.n_ranges = min(self.n_choices, n_experts)
        self.n_sorted_rows = self._count_places(self.tile)
        # Memory follows the widest tile, so that the largest batch's serves every smaller one.
        self.max_sorted_rows = self._count_places(CPU_TILE if facts.hardware.family == "cpu" else XMX_TILE)
        sizes = *[round_up(self.n_choices, 16)] * 3, self.max_sorted_rows, 2 * self.n_ranges, n_experts
        *starts, end = running_sums(sizes, initial=0)
        tables = Scratch("routes", 4 * end)
        self.expert_ids, self.expert_weights, self.sorted_rows, self.sorted_choices, self.expert_ranges, self.counts = (
            tables.at(4 * i) for i in starts
        )

    def _count_places(self, tile: int) -> int:
        return round_up(self.n_choices + self.n_ranges * (tile - 1), tile)

    @property
    def arguments(self) -> dict[str, Argument]:
        """A kernel's ROUTES_PARAMETERS."""
        return {
            name: getattr(self, name)
            for name in ("expert_ids", "expert_weights", "sorted_rows", "sorted_choices", "expert_ranges")
        }


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, "moe"))


def _weigh(graph: CommandGraph, scores: Rows, router: Router) -> tuple[Rows, Rows]:
    """What the experts are ranked by, and their shares."""
    ranks, weights = Rows.scratch(scores.count, scores.width), Rows.scratch(scores.count, scores.width)
    graph.launch(
        _kernel("weigh_experts"),
        scores.count,
        8,
        scores=scores.place,
        scores_stride=scores.stride,
        n_experts=scores.width,
        sigmoid=router.sigmoid,
        has_biases=router.biases is not None,
        biases=router.biases,
        n_groups=router.n_groups,
        n_groups_used=router.n_groups_used,
        ranks=ranks.place,
        weights=weights.place,
        stride=ranks.stride,
    )
    return ranks, weights


def route_to_all(graph: CommandGraph, n_tokens: int, n_matrices: int) -> Routes:
    """Each token goes to every matrix in turn, as its heads do to their own."""
    routes = Routes(graph.facts, n_tokens, n_matrices, n_matrices)
    sizes = {"n_tokens": n_tokens, "n_experts": n_matrices, "tile": routes.tile}
    graph.launch(_kernel("sort_all_choices"), routes.n_sorted_rows, 256, False, **sizes, **routes.arguments)
    return routes


def route(graph: CommandGraph, scores: Rows, router: Router) -> Routes:
    """Choose each token's experts, and group the choices by expert."""
    n_used, is_plain = router.n_used, router == Router(router.n_used, factor=router.factor)
    scores, weights = (scores, None) if is_plain else _weigh(graph, scores, router)
    routes = Routes(graph.facts, scores.count, scores.width, n_used)
    n_experts, n_choices = routes.n_experts, routes.n_choices
    graph.launch(
        _kernel("select_top_k"),
        scores.count * graph.facts.hardware.threads_per_row,
        8,
        False,
        scores=scores.place,
        stride=scores.stride,
        n_experts=n_experts,
        n_used=n_used,
        grouped=routes.tile > 1,
        has_weights=weights is not None,
        weights=weights.place if weights else None,
        normalized=router.normalized,
        factor=router.factor,
        **real_count(scores.count),
        **routes.arguments,
    )
    if routes.tile > 1:
        counts = routes.counts
        graph.launch(
            _kernel("count_choices"), n_experts, 16, expert_ids=routes.expert_ids, n_choices=n_choices, counts=counts
        )
        sizes = {
            "n_experts": n_experts,
            "n_choices": n_choices,
            "n_sorted_rows": routes.n_sorted_rows,
            "n_ranges": routes.n_ranges,
        }
        graph.launch(
            _kernel("sort_choices"), n_experts, 16, False, counts=counts, tile=routes.tile, **sizes, **routes.arguments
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
    """`results` has a row for each choice, or with no `routes` each token's sum already.

    `shared` is a shared expert's result, and the score of its gate if it has one.
    """
    gates = shared[1] if shared else None
    assert results.stride == out.stride
    graph.launch(
        _kernel("combine"),
        out.count * out.stride // 16,
        grain=256,
        results=results.place,
        expert_weights=routes.expert_weights if routes else None,
        n_used=routes.n_used if routes else 0,
        stride=out.stride,
        has_shared=shared is not None,
        shared=shared[0].place if shared else None,
        gates=gates.place if gates else None,
        gate_stride=gates.stride if gates else 0,
        out=out.place,
        accumulate=accumulate,
    )
