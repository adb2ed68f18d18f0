"""Activations times a weight matrix, or times the experts that each token chose."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from dequant import Format
from graphs.matmul import onednn, own
from graphs.matmul.matrix import Matrix
from graphs.matmul.methods import variant_name
from graphs.matmul.product import Piece, Product
from graphs.routing import Routes
from graphs.rows import Rows
from graphs.rowwise import Pending
from sycl_backend import DeviceFacts, Recording


class Multiplier(Protocol):
    def candidates(self, facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
        """Its ways to multiply a prompt, the likeliest to be fastest first."""

    def record(self, recording: Recording, product: Product, pieces: Mapping[Piece, str | None]) -> None:
        """Each piece has its candidate, or None if there was no choice or none is allowed."""


MULTIPLIERS: dict[str, Multiplier] = {"own": own, "onednn": onednn}


def prompt_variants(facts: DeviceFacts, format: Format, routed: bool) -> dict[str, tuple[str, str]]:
    """The multiplier and candidate that each variant's name stands for."""
    return {
        variant_name(candidate, format, routed): (name, candidate)
        for name, multiplier in MULTIPLIERS.items()
        if facts.matmul in (None, name)
        for candidate in multiplier.candidates(facts, format, routed)
    }


def job_name(format: Format, n_rows: int, columns: int, n_experts: int) -> str:
    return f"prompt matmul of {f'{n_experts} experts of ' if n_experts else ''}{n_rows} x {columns} in {format}"


def _choose(facts: DeviceFacts, product: Product, piece: Piece) -> tuple[str, str | None]:
    if not product.is_prompt:
        return "own", None
    format, n_experts = piece.slab.format, product.routes.n_experts if product.routes else 0
    variants = prompt_variants(facts, format, bool(n_experts))
    variant = facts.pick(job_name(format, piece.n_rows, product.matrix.columns, n_experts), variants)
    return variants[variant] if variant else ("own", None)


def matmul(
    recording: Recording,
    x: Rows | Pending,
    matrix: Matrix,
    out: Rows | None = None,
    accumulate: bool = False,
    routes: Routes | None = None,
) -> list[Rows]:
    """`x` times each tensor of `matrix`. With `accumulate`, the product is added to what `out` holds.

    With `routes`, each tensor is a stack of experts. `x` has a row for each token or choice, and the products have
    one for each choice.
    """
    pending, n_experts = x if isinstance(x, Pending) else Pending(x), routes.n_experts if routes else 1
    assert pending.x.width == matrix.columns
    out = out or Rows.scratch(routes.n_choices if routes else pending.x.count, matrix.padded_rows // n_experts)
    product, shares = Product(pending, matrix, out, accumulate, routes), defaultdict[str, dict[Piece, str | None]](dict)
    for piece in product.pieces() if out.count else ():
        name, candidate = _choose(recording.facts, product, piece)
        shares[name][piece] = candidate
    for name, pieces in shares.items():
        MULTIPLIERS[name].record(recording, product, pieces)
    tensors = zip(matrix.first_rows, matrix.tensors, strict=True)
    return [out.columns(first // n_experts, rows // n_experts) for first, (_, rows) in tensors]
