"""The card's memory for the cached experts of some layers, and the copies that fill it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from graphs.matmul import Matrix
from graphs.matmul.host_rows import fetch, host_rows
from sycl_backend import Buffer, CommandGraph, Device, DeviceFacts, ExecutableGraph
from sycl_backend.copy_queue import Copy
from syclama.layers.step import Experts, ExpertWeights
from syclama.runtime.expert_cache.slots import MAX_COPIES, ExpertSlots
from syclama.weights import Projection

_FLOAT_BYTES = 4


def _matrices(experts: Experts) -> list[Matrix]:
    """A LoRA adapter has matrices for each expert too, which are cached with it."""
    projections = (experts.gate_up, experts.down)
    return [matrix for projection in projections for matrix in (projection.matrix, *(projection.adapter or ()))]


def layout_of(experts: Experts) -> Hashable:
    """Layers can share slots if they agree in this."""
    shapes = [(matrix.columns, *matrix.tensors, bool(matrix.affine)) for matrix in _matrices(experts)]
    return bool(experts.gate_up.adapter), *shapes


def expert_bytes(experts: Experts) -> int:
    """Return the size of one of a layer's experts on the card."""
    return sum(buffer.nbytes for matrix in _matrices(experts) for buffer in matrix.buffers) // experts.n_experts


class ExpertPool:
    """Matrices like those of one layer's experts, but with a slot in the place of each expert."""

    def __init__(self, facts: DeviceFacts, like: Experts, n_slots: int) -> None:
        self.n_slots = n_slots
        self.slots = ExpertSlots(n_slots)
        self._n_experts = like.n_experts
        self._matrices = [self._with_slots(facts, matrix) for matrix in _matrices(like)]
        # Where the host's layout is not the card's, each copy that is under way lands in one of these.
        self._landings = [Buffer(expert_bytes(like)) for _ in range(MAX_COPIES)]

    def _with_slots(self, facts: DeviceFacts, matrix: Matrix) -> Matrix:
        tensors = [(format, n_rows // self._n_experts * self.n_slots) for format, n_rows in matrix.tensors]
        return Matrix(facts, matrix.columns, tensors, affine=matrix.affine is not None)

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for matrix in self._matrices for buffer in matrix.buffers] + self._landings

    def in_place_of(self, weights: ExpertWeights) -> ExpertWeights:
        """Return a layer's `weights`, with the pool's matrices for its own."""
        matrices = iter(self._matrices)

        def cached(projection: Projection) -> Projection:
            matrix = next(matrices)
            adapter = (next(matrices), next(matrices)) if projection.adapter else None
            return replace(projection, matrix=matrix, adapter=adapter, is_offloaded=False)

        return weights._replace(gate_up=cached(weights.gate_up), down=cached(weights.down))

    def start_copy(self, card: Device, source: Experts, expert: int, slot: int, landing: int) -> Callable[[], bool]:
        """Start to bring one of the host's experts into `slot`. Return the function that tells whether it has arrived.

        The copy queue starts after all kernels that the card has been given, so none of those still reads the slot.
        """
        rearranging = CommandGraph(card.facts)
        has_ended = card.copy_queue.start(list(self._copies(rearranging, source, expert, slot, landing)))
        rearrange = ExecutableGraph(card, rearranging) if rearranging.steps else None

        def has_arrived() -> bool:
            if not has_ended():
                return False
            if rearrange:
                rearrange.run()
            return True

        return has_arrived

    def _copies(self, graph: CommandGraph, source: Experts, expert: int, slot: int, landing: int) -> Iterator[Copy]:
        """Yield the copies for one expert, and record in `graph` what must follow them."""
        landed = self._landings[landing].at(0)
        for held, cached in zip(_matrices(source), self._matrices, strict=True):
            for index, (_, n_stacked_rows) in enumerate(held.tensors):
                n_rows = n_stacked_rows // self._n_experts
                held_row = held.first_rows[index] + expert * n_rows
                cached_row = cached.first_rows[index] + slot * n_rows
                # The slot may lie in two allocations, and so may the expert.
                for slab in cached.slabs:
                    start = held_row + slab.first_row - cached_row  # The slab's first row stands for this one.
                    wanted = range(max(start, held_row), min(start + slab.n_rows, held_row + n_rows))
                    row_bytes = slab.format.row_bytes(cached.padded_columns)
                    for first, rows in host_rows(held, wanted):
                        yield fetch(graph, rows, slab.buffer.at((first - start) * row_bytes), landed)
                        landed = landed.at(rows.n_rows * row_bytes)
                if held.affine and cached.affine:
                    for half in range(2):  # These are the factors and the biases.
                        target = cached.affine.at(_FLOAT_BYTES * (half * cached.padded_rows + cached_row))
                        values = held.affine.at(_FLOAT_BYTES * (half * held.padded_rows + held_row))
                        yield Copy(target, values, _FLOAT_BYTES * n_rows)
