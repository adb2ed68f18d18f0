"""The description of one matmul, and of the parts into which the allocations of its weights cut it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphs.int8 import Int8Prefill
from graphs.matmul.matrix import Matrix, Slab
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows

# From this many tokens on, arithmetic limits a matmul and not memory. In an MoE layer the count is for each expert.
MIN_PREFILL_TOKENS = 64
MIN_PREFILL_TOKENS_PER_EXPERT = 12


class Subproblem(NamedTuple):
    """The part of a matmul that reads one slab, that is, one allocation of the weights. It takes one kernel launch."""

    slab: Slab
    n_rows: int
    """Each token meets this many weight rows: the slab's, or in an MoE layer those of one expert."""
    first_column: int
    """The results go to the output from this column on."""
    first_row: int
    """In an MoE layer, the slab starts at this row of the tensor. It is negative if the slab starts before it."""


@dataclass(frozen=True)
class MatmulProblem:
    """Stands for `out = input @ matrix.T`, or `out += ...` with `accumulate`."""

    input: LazyRows
    """These are the activations, perhaps with a norm or a gated activation that the matmul has yet to apply."""
    matrix: Matrix
    out: Rows
    accumulate: bool
    routes: Routes | None
    """In an MoE layer, this says which experts each token chose. Each tensor of the matrix is then a stack of them."""
    int8: Int8Prefill = Int8Prefill.OFF

    @property
    def n_input_rows(self) -> int:
        return self.input.x.count

    @property
    def is_prefill(self) -> bool:
        """Whether there are so many tokens that arithmetic is the limit. Only then is there a choice of kernels."""
        if self.routes:
            is_sorted = self.routes.tile > 1
            return is_sorted and self.routes.n_choices >= MIN_PREFILL_TOKENS_PER_EXPERT * self.routes.n_experts
        return self.n_input_rows >= MIN_PREFILL_TOKENS

    def subproblems(self) -> Iterator[Subproblem]:
        """Yield one for each slab, or in an MoE layer one for each tensor that has rows in each slab."""
        for slab in self.matrix.slabs:
            if not self.routes:
                yield Subproblem(slab, slab.n_rows, slab.first_row, 0)
                continue
            n_experts = self.routes.n_matrices
            for start, (_, n_rows) in zip(self.matrix.first_rows, self.matrix.tensors, strict=True):
                if start < slab.first_row + slab.n_rows and slab.first_row < start + n_rows:
                    yield Subproblem(slab, n_rows // n_experts, start // n_experts, slab.first_row - start)
