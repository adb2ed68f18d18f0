"""Sending tokens to experts and bringing their results back, all on the device: see routing.cl."""

from functools import cache
from itertools import accumulate as running_sums

from graphs.rows import Rows, real_count
from sycl_backend import Argument, DeviceFacts, Kernel, Recording, Scratch, read_cl, round_up

CPU_TILE, DOT_TILE, XMX_TILE = 4, 8, 32  # choices that each kind of matmul takes at a time
_XMX_CHOICES = 12  # for each expert; with fewer, XMX would multiply mostly padding


class Routes:
    """Which experts each of `n_tokens` goes to."""

    def __init__(self, facts: DeviceFacts, n_tokens: int, n_experts: int, n_used: int) -> None:
        self.n_experts, self.n_used, self.n_choices = n_experts, n_used, n_tokens * n_used
        if facts.family == "cpu":
            self.tile = CPU_TILE if n_tokens > 1 else 1
        elif self.n_choices > n_experts:
            self.tile = XMX_TILE if self.n_choices >= _XMX_CHOICES * n_experts else DOT_TILE
        else:
            self.tile = 1
        self.n_spans = min(self.n_choices, n_experts)
        self.n_places = self._count_places(self.tile)
        # Memory follows the widest tile, so that the largest batch's serves every smaller one.
        self.most_places = self._count_places(CPU_TILE if facts.family == "cpu" else XMX_TILE)
        sizes = *[round_up(self.n_choices, 16)] * 3, self.most_places, 2 * self.n_spans, n_experts
        *starts, end = running_sums(sizes, initial=0)
        tables = Scratch("routes", 4 * end)
        self.chosen, self.shares, self.places, self.owners, self.spans, self.counts = (tables.at(4 * i) for i in starts)

    def _count_places(self, tile: int) -> int:
        return round_up(self.n_choices + self.n_spans * (tile - 1), tile)

    @property
    def arguments(self) -> dict[str, Argument]:
        """A kernel's ROUTES_PARAMETERS."""
        return {name: getattr(self, name) for name in ("chosen", "shares", "places", "owners", "spans")}


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, read_cl(__file__, "routing"))


def route(recording: Recording, scores: Rows, n_used: int) -> Routes:
    """Choose the `n_used` experts with the highest scores for each token, and group the choices by expert."""
    routes = Routes(recording.facts, scores.count, scores.width, n_used)
    n_experts, n_choices = routes.n_experts, routes.n_choices
    recording.launch(
        _kernel("choose"),
        scores.count * recording.facts.crew,
        8,
        False,
        scores=scores.place,
        stride=scores.stride,
        n_experts=n_experts,
        n_used=n_used,
        grouped=routes.tile > 1,
        **real_count(scores.count),
        **routes.arguments,
    )
    if routes.tile > 1:
        counts = routes.counts
        recording.launch(
            _kernel("count_choices"), n_experts, 16, chosen=routes.chosen, n_choices=n_choices, counts=counts
        )
        sizes = {"n_experts": n_experts, "n_choices": n_choices, "n_places": routes.n_places, "n_spans": routes.n_spans}
        recording.launch(
            _kernel("place_choices"), n_experts, 16, False, counts=counts, tile=routes.tile, **sizes, **routes.arguments
        )
    return routes


def combine(
    recording: Recording,
    routes: Routes | None,
    results: Rows,
    out: Rows,
    accumulate: bool,
    shared: tuple[Rows, Rows] | None = None,
) -> None:
    """`results` has a row for each choice, or with no `routes` each token's sum already.

    `shared` is a shared expert's result, and the score of its gate.
    """
    assert results.stride == out.stride
    recording.launch(
        _kernel("combine"),
        out.count * out.stride // 16,
        grain=256,
        results=results.place,
        shares=routes.shares if routes else None,
        n_used=routes.n_used if routes else 0,
        stride=out.stride,
        has_shared=shared is not None,
        shared=shared[0].place if shared else None,
        gates=shared[1].place if shared else None,
        gate_stride=shared[1].stride if shared else 0,
        out=out.place,
        accumulate=accumulate,
    )
