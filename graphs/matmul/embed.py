"""Looks up token embeddings. It reads a matrix in matmul's layout, so a model with tied embeddings needs one copy."""

from functools import cache
from typing import Any

from dequant import Format
from graphs.matmul.matrix import Matrix
from graphs.rows import Rows
from sycl_backend import CommandGraph, Kernel, Place, read_cl

_VALUES_PER_TASK = 16


@cache
def _kernel(format: Format) -> Kernel:
    return Kernel("embed", format.interleaved_code(), read_cl(__file__, "embed"))


@cache
def _mapped_kernel(format: Format) -> Kernel:
    return Kernel("embed_mapped", format.row_code(), read_cl(__file__, "embed_mapped_cpu"))


def embed(graph: CommandGraph, matrix: Matrix, tokens: Place, n_tokens: int, factor: float = 1.0) -> Rows:
    """Record the lookup of int32 [n_tokens] `tokens`. Return their rows of `matrix`, dequantized and times `factor`."""
    out = Rows.scratch(n_tokens, matrix.columns)
    kernel_for = _mapped_kernel if matrix.is_mapped else _kernel
    mapped_arguments: dict[str, Any] = {"damage": matrix.damage} if matrix.is_mapped else {}
    # Each allocation of the matrix gets a launch, which skips the tokens whose rows lie in another.
    for slab in matrix.slabs:
        graph.launch(
            kernel_for(slab.format),
            n_tokens * out.stride // _VALUES_PER_TASK,
            grain=64,
            slab=slab.buffer,
            first_row=slab.first_row,
            n_rows=slab.n_rows,
            columns=out.stride,
            tokens=tokens,
            factor=factor,
            out=out.place,
            **mapped_arguments,
        )
    return out
