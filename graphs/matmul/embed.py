"""Looking up token embeddings, in the same repacked matrix that tied models multiply by for their logits."""

from functools import cache

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl


@cache
def _kernel(format: Format) -> Kernel:
    return Kernel("embed", format.interleaved_code(), read_cl(__file__, "embed"))


def embed(graph: CommandGraph, matrix: Matrix, tokens: Place, n_tokens: int, factor: float = 1.0) -> Rows:
    out = Rows.scratch(n_tokens, matrix.columns)
    for slab in matrix.slabs:
        graph.launch(
            _kernel(slab.format),
            n_tokens * out.stride // 16,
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
