"""One matmul, and the pieces of it that a launch or a call takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphs.matmul.matrix import Matrix, Slab
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows

MIN_PREFILL_TOKENS = 64
PROMPT_CHOICES = 12  # for each expert


class Piece(NamedTuple):
    slab: Slab
    n_rows: int  # of the result
    first_column: int  # of the result
    first_row: int  # of its tensor, at which the slab starts


@dataclass(frozen=True)
class Product:
    x: LazyRows
    matrix: Matrix
    out: Rows
    accumulate: bool
    routes: Routes | None

    @property
    def is_prefill(self) -> bool:
        """Whether arithmetic limits it, and not memory. Only then is there a choice of candidates."""
        if self.routes:
            return self.routes.n_choices >= PROMPT_CHOICES * self.routes.n_experts
        return self.x.x.count >= MIN_PREFILL_TOKENS

    def pieces(self) -> Iterator[Piece]:
        matrix, routes = self.matrix, self.routes
        for slab in matrix.slabs:
            if not routes:
                yield Piece(slab, slab.n_rows, slab.first_row, 0)
                continue
            for origin, (_, rows) in zip(matrix.first_rows, matrix.tensors, strict=True):
                if origin < slab.first_row + slab.n_rows and slab.first_row < origin + rows:
                    yield Piece(slab, rows // routes.n_experts, origin // routes.n_experts, slab.first_row - origin)
