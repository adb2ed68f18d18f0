"""Looks up token embeddings. It reads a matrix in matmul's layout, so a model with tied embeddings needs one copy."""

from functools import cache

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl

_VALUES_PER_TASK = 16


@cache
def _kernel(format: Format) -> Kernel:
    return Kernel("embed", format.interleaved_code(), read_cl(__file__, "embed"))


def embed(graph: CommandGraph, matrix: Matrix, tokens: Place, n_tokens: int, factor: float = 1.0) -> Rows:
    """Record the lookup of int32 [n_tokens] `tokens`. Return their rows of `matrix`, dequantized and times `factor`."""
    out = Rows.scratch(n_tokens, matrix.columns)
    # Each allocation of the matrix gets a launch, which skips the tokens whose rows lie in another.
    for slab in matrix.slabs:
        graph.launch(
            _kernel(slab.format),
            n_tokens * out.stride // _VALUES_PER_TASK,
            grain=64,
            slab=slab.buffer,
            first_row=slab.first_row,
            n_rows=slab.n_rows,
            columns=out.stride,
            tokens=tokens,
            factor=factor,
            out=out.place,
        )
    return out
