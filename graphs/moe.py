"""Routing for a mixture of experts (MoE): selecting each token's top-k experts, and summing their results.

All of it runs on the device, so Python never waits for the router. A *choice* is one expert of one token: choice
`token * n_used + j` is the token's j-th best. `route` makes the tables of choices, the experts' matmuls read them, and
`combine` sums their rows. The kernels are in moe.cl.
"""

from array import array
from collections import defaultdict
from functools import cache
from itertools import accumulate as running_sums
from typing import NamedTuple

import numpy as np

from graphs.rows import Rows, real_count
from sycl_backend import (
    Argument,
    CommandGraph,
    DeviceFacts,
    Kernel,
    Place,
    Pointer,
    Scratch,
    ceil_div,
    constants,
    read_cl,
    round_up,
)

# Each expert's sorted rows are padded to a multiple of this, which the cpu and dot kernels take at a time.
CPU_TILE = 4
DOT_TILE = 8
# The grouped matmul takes up to this many choices of one expert at a time, and its tiles come in bands.
GROUPED_TILE = 64
TILES_IN_BAND = 8
_SORT_CHUNK = 256  # The sort takes a histogram of each so many choices.


class SharedExpert(NamedTuple):
    """A shared expert's `output`, [tokens, width], and the logit of its sigmoid `gate`, [tokens, 1], if it has one."""

    output: Rows
    gate: Rows | None = None

    def part(self, first: int, count: int) -> "SharedExpert":
        return SharedExpert(self.output.part(first, count), self.gate and self.gate.part(first, count))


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


def _int_tables(kind: str, *lengths: int, memory: Pointer | None = None) -> list[Pointer]:
    """Return tables of 4-byte entries that follow each other at `memory`, or in one new scratch buffer."""
    memory = memory or Scratch(kind, 4 * sum(lengths)).at(0)
    return [memory.at(4 * start) for start in running_sums(lengths[:-1], initial=0)]


class Routes:
    """The device tables that say which experts each token goes to.

    A matmul reads one expert's inputs from consecutive rows, so choices are sorted by expert, and each expert's rows
    are padded to a multiple of `tile`. With a `tile` of 1, `route` does not sort them.

    Attributes:
        n_matrices: The matrices in each tensor of the weights. Those are the experts, or else the slots of a cache.
        n_ranges: The most experts that can have a choice.
        n_sorted_rows: The most rows that the sorted choices can take, padding included.
        max_sorted_rows: The same if they are sorted. Memory is sized by it, so the largest batch's serves all others.
        n_tiles: The most tiles that the grouped matmul can have, in whole bands.
        expert_ids: The expert of each choice.
        expert_weights: The weight of each choice's result.
        sorted_rows: The sorted row of each choice.
        sorted_choices: The choice in each sorted row, or -1 for padding.
        expert_ranges: `n_ranges` pairs: an expert's first sorted row, and its number of choices, which may be 0.
        tiles: `n_tiles` triples: a tile's expert, its first sorted row, and its number of choices, which may be 0.
    """

    def __init__(
        self,
        facts: DeviceFacts,
        n_tokens: int,
        n_experts: int,
        n_used: int,
        may_sort: bool = True,
        n_slots: int = 0,
        memory: Pointer | None = None,
    ) -> None:
        """The tables take `nbytes` at `memory`, or else scratch memory of their own.

        With `n_slots`, `expert_ids` names the slots in which a cache holds some of the experts.
        """
        self.n_experts = n_experts
        self.n_matrices = n_slots or n_experts
        self.n_used = n_used
        self.n_choices = n_tokens * n_used
        on_cpu = facts.hardware.family == "cpu"
        sorted_tile = CPU_TILE if on_cpu else DOT_TILE
        if not may_sort:
            sorted_tile = 1
        is_worth_sorting = n_tokens > 1 if on_cpu else self.n_choices > n_experts
        self.tile = sorted_tile if is_worth_sorting else 1
        self.n_ranges = min(self.n_choices, n_experts) if may_sort else self.n_choices
        self.n_sorted_rows = self._count_sorted_rows(self.tile)
        self.max_sorted_rows = self._count_sorted_rows(sorted_tile)
        self.n_tiles = round_up(self._count_sorted_rows(GROUPED_TILE) // GROUPED_TILE, TILES_IN_BAND)

        # Kernels read choices 16 at a time.
        self._padded_choices = round_up(self.n_choices, 16)
        choice_lengths = 3 * [self._padded_choices]
        lengths = [*choice_lengths, self.max_sorted_rows, 2 * self.n_ranges, 3 * self.n_tiles]
        self.nbytes = 4 * sum(lengths)
        tables = _int_tables("routes", *lengths, memory=memory)
        self.expert_ids = tables[0]
        self.expert_weights = tables[1]
        self.sorted_rows = tables[2]
        self.sorted_choices = tables[3]
        self.expert_ranges = tables[4]
        self.tiles = tables[5]

    def _count_sorted_rows(self, tile: int) -> int:
        return round_up(self.n_choices + self.n_ranges * (tile - 1), tile)

    @property
    def choices_bytes(self) -> int:
        """The bytes from `expert_ids` on that `unpack_choices` needs."""
        return 2 * 4 * self._padded_choices

    def unpack_choices(self, data: np.ndarray) -> tuple[list[int], list[int]]:
        """Return each choice's expert and the bits of its weight, from bytes that were read from the device.

        This and `pack` work on lists, since each call of NumPy would cost more than a token's few choices do.
        """
        words = data.view(np.int32).tolist()
        # The host finds weights by these numbers, and a dry run or a faulty kernel may give any.
        expert_ids = [word % self.n_experts for word in words[: self.n_choices]]
        return expert_ids, words[self._padded_choices :][: self.n_choices]

    def pack(self, expert_ids: list[int], weight_bits: list[int]) -> np.ndarray:
        """Return the tables for choices that the host has made, to be written at `expert_ids`. They have no `tiles`.

        The matmuls and `combine` skip a choice whose expert is negative.
        """
        sorted_rows, sorted_choices, ranges = self._sorted(expert_ids) if self.tile > 1 else self._unsorted(expert_ids)
        weights = [bits if expert >= 0 else 0 for expert, bits in zip(expert_ids, weight_bits, strict=True)]
        padding = [0] * (self._padded_choices - self.n_choices)
        words = expert_ids + padding + weights + padding + sorted_rows + padding
        words += sorted_choices + [-1] * (self.max_sorted_rows - len(sorted_choices))
        words += ranges + [0] * (2 * self.n_ranges - len(ranges))
        return np.frombuffer(array("i", words), np.int32)

    def _unsorted(self, expert_ids: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Return `sorted_rows`, `sorted_choices` and `expert_ranges`, with each choice in its own row."""
        choices = [choice if expert >= 0 else -1 for choice, expert in enumerate(expert_ids)]
        ranges = [word for choice in choices if choice >= 0 for word in (choice, 1)]
        return list(range(self.n_choices)), choices, ranges

    def _sorted(self, expert_ids: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Return the same, sorted by expert. The skipped choices come last, where their rows need no padding."""
        choices_of = defaultdict[int, list[int]](list)
        for choice, expert in enumerate(expert_ids):
            choices_of[max(expert, -1)].append(choice)
        sorted_rows = [0] * self.n_choices
        sorted_choices: list[int] = []
        ranges: list[int] = []
        for expert, choices in sorted(choices_of.items(), reverse=True):
            for row, choice in enumerate(choices, len(sorted_choices)):
                sorted_rows[choice] = row
            if expert >= 0:
                ranges += [len(sorted_choices), len(choices)]
                sorted_choices += choices + [-1] * (-len(choices) % self.tile)
        return sorted_rows, sorted_choices, ranges

    @property
    def arguments(self) -> dict[str, Argument]:
        """The arguments for a kernel's ROUTES_PARAMETERS."""
        return {
            "expert_ids": self.expert_ids,
            "expert_weights": self.expert_weights,
            "sorted_rows": self.sorted_rows,
            "sorted_choices": self.sorted_choices,
            "expert_ranges": self.expert_ranges,
            "tiles": self.tiles,
        }


@cache
def _kernel(name: str) -> Kernel:
    return Kernel(name, constants(CHUNK=_SORT_CHUNK, GROUPED_TILE=GROUPED_TILE), read_cl(__file__, "moe"))


def _weigh_experts(graph: CommandGraph, logits: Rows, router: Router) -> tuple[Rows, Rows]:
    """Return the scores by which experts are selected, and the experts' weights. Both are [token][expert]."""
    scores = Rows.scratch(logits.count, logits.width)
    weights = Rows.scratch(logits.count, logits.width)
    graph.launch(
        _kernel("weigh_experts"),
        logits.count * graph.facts.hardware.threads_per_row,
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
    n_experts = routes.n_experts
    n_chunks = ceil_div(routes.n_choices, _SORT_CHUNK)
    n_bins = n_chunks * n_experts
    histograms, earlier_counts, counts, first_rows = _int_tables("sort", n_bins, n_bins, n_experts, n_experts)
    graph.launch(
        _kernel("count_choices"),
        n_bins,
        grain=256,
        expert_ids=routes.expert_ids,
        n_choices=routes.n_choices,
        n_experts=n_experts,
        histograms=histograms,
    )
    graph.launch(
        _kernel("sum_counts"),
        n_experts,
        grain=256,
        histograms=histograms,
        n_chunks=n_chunks,
        n_experts=n_experts,
        earlier_counts=earlier_counts,
        counts=counts,
    )
    graph.launch(
        _kernel("place_experts"),
        n_experts * graph.facts.hardware.threads_per_row,
        grain=16,
        independent=False,
        counts=counts,
        n_experts=n_experts,
        tile=routes.tile,
        n_sorted_rows=routes.n_sorted_rows,
        n_ranges=routes.n_ranges,
        n_tiles=routes.n_tiles,
        first_rows=first_rows,
        **routes.arguments,
    )
    graph.launch(
        _kernel("place_choices"),
        routes.n_choices,
        grain=256,
        independent=False,
        earlier_counts=earlier_counts,
        first_rows=first_rows,
        n_experts=n_experts,
        **routes.arguments,
    )


def route(graph: CommandGraph, logits: Rows, router: Router, into: Routes | None = None) -> Routes:
    """Select each token's experts from its router `logits`, which are [token][expert], and sort them by expert."""
    # The default router selects on the logits themselves, which saves a launch.
    scores = logits
    weights = None
    if router != Router(router.n_used, factor=router.factor):
        scores, weights = _weigh_experts(graph, logits, router)
    routes = into or Routes(graph.facts, scores.count, scores.width, router.n_used)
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
        max(routes.n_sorted_rows, routes.n_tiles),
        grain=256,
        independent=False,
        n_tokens=n_tokens,
        n_experts=n_matrices,
        tile=routes.tile,
        n_sorted_rows=routes.n_sorted_rows,
        n_tiles=routes.n_tiles,
        **routes.arguments,
    )
    return routes


def _sum_arguments(out: Rows, accumulate: bool, shared: SharedExpert | None) -> dict[str, Argument]:
    """Return the arguments that `combine` and `combine_bf16` have in common."""
    shared_result, gates = shared or (None, None)
    return {
        "stride": out.stride,
        "has_shared": shared_result is not None,
        "shared": shared_result.place if shared_result else None,
        "gates": gates.place if gates else None,
        "gate_stride": gates.stride if gates else 0,
        "out": out.place,
        "accumulate": accumulate,
    }


def combine(
    graph: CommandGraph,
    routes: Routes | None,
    results: Rows,
    out: Rows,
    accumulate: bool,
    shared: SharedExpert | None = None,
) -> None:
    """Write the weighted sum of each token's `results` to `out`, or add it to `out` if `accumulate`.

    Args:
        results: A row for each choice. With no `routes`, it has each token's sum already.
        shared: A shared expert's result, which is added too.
    """
    assert results.stride == out.stride
    graph.launch(
        _kernel("combine"),
        out.count * out.stride // 16,
        grain=256,
        independent=False,
        results=results.place,
        expert_weights=routes.expert_weights if routes else None,
        n_used=routes.n_used if routes else 0,
        **_sum_arguments(out, accumulate, shared),
    )


def combine_bf16(
    graph: CommandGraph, routes: Routes, results: Place, out: Rows, accumulate: bool, shared: SharedExpert | None
) -> None:
    """Do as `combine` does, with the sorted rows of BF16 that the grouped matmul writes."""
    graph.launch(
        _kernel("combine_bf16"),
        out.count * out.stride // 8,
        grain=1,
        independent=False,
        results=results,
        expert_weights=routes.expert_weights,
        sorted_rows=routes.sorted_rows,
        n_used=routes.n_used,
        **_sum_arguments(out, accumulate, shared),
    )
