"""Activations times a weight matrix, or times the experts that each token chose."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from dequant import F32, Format
from graphs.matmul import onednn, own
from graphs.matmul.kernels import variant_name
from graphs.matmul.matrix import Matrix
from graphs.matmul.product import Piece, Product
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from sycl_backend import CommandGraph, DeviceFacts, Error, TuningKey
from sycl_backend.command_graph import Probe


class Multiplier(Protocol):
    def candidates(self, facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
        """Its ways to multiply a prompt, the likeliest to be fastest first."""

    def record(self, graph: CommandGraph, product: Product, pieces: Mapping[Piece, str | None]) -> None:
        """Each piece has its candidate, or None if there was no choice or none is allowed."""


MULTIPLIERS: dict[str, Multiplier] = {"own": own, "onednn": onednn}


def prefill_variants(facts: DeviceFacts, format: Format, routed: bool) -> dict[str, tuple[str, str]]:
    """The multiplier and candidate that each variant's name stands for."""
    return {
        variant_name(candidate, format, routed): (name, candidate)
        for name, multiplier in MULTIPLIERS.items()
        if facts.overrides.matmul in (None, name) or format == F32
        for candidate in multiplier.candidates(facts, format, routed)
    }


class MatmulCase(NamedTuple):
    """All of a piece that the choice of a kernel, or its code, may depend on."""

    format: Format
    n_rows: int  # of one expert
    columns: int
    n_experts: int  # 0 for a plain matrix
    n_used: int
    is_prefill: bool
    function: RowFunction
    accumulate: bool
    affine: bool

    @property
    def tuning_key(self) -> TuningKey:
        operation = "prefill matmul" if self.is_prefill else "decode matmul"
        return TuningKey.of(
            operation, format=self.format.name, experts=self.n_experts, rows=self.n_rows, columns=self.columns
        )


def _case_of(product: Product, piece: Piece) -> MatmulCase:
    matrix, routes = product.matrix, product.routes
    n_experts, n_used = (routes.n_experts, routes.n_used) if routes else (0, 0)
    features = product.is_prefill, product.x.function, product.accumulate, matrix.affine is not None
    return MatmulCase(piece.slab.format, piece.n_rows, matrix.columns, n_experts, n_used, *features)


def _choose(facts: DeviceFacts, case: MatmulCase) -> tuple[str, str | None]:
    if not case.is_prefill:
        return "own", None
    if facts.overrides.matmul == "onednn" and case.format == F32:
        warnings.warn(
            "SYCLAMA_MATMUL=onednn leaves f32 weights to our own kernel, which keeps them exact", stacklevel=1
        )
    variants = prefill_variants(facts, case.format, bool(case.n_experts))
    if variant := facts.pick(case.tuning_key, variants):
        return variants[variant]
    if facts.overrides.matmul == "onednn" and case.format != F32:
        obstacle = "failed" if variants else "has no optimized kernel"
        raise Error(f"oneDNN {obstacle} on {facts.hardware.name} for the {case.tuning_key}; unset SYCLAMA_MATMUL")
    return "own", None


def matmul(
    graph: CommandGraph,
    x: Rows | LazyRows,
    matrix: Matrix,
    out: Rows | None = None,
    accumulate: bool = False,
    routes: Routes | None = None,
) -> list[Rows]:
    """`x` times each tensor of `matrix`. With `accumulate`, the product is added to what `out` holds.

    With `routes`, each tensor is a stack of experts. `x` has a row for each token or choice, and the products have
    one for each choice.
    """
    pending, n_experts = x if isinstance(x, LazyRows) else LazyRows(x), routes.n_experts if routes else 1
    assert pending.x.width == matrix.columns
    out = out or Rows.scratch(routes.n_choices if routes else pending.x.count, matrix.padded_rows // n_experts)
    product, shares = Product(pending, matrix, out, accumulate, routes), defaultdict[str, dict[Piece, str | None]](dict)
    for piece in product.pieces() if out.count else ():
        graph.tunable_ops[case := _case_of(product, piece)] = None
        name, candidate = _choose(graph.facts, case)
        shares[name][piece] = candidate
    for name, pieces in shares.items():
        first = len(graph.steps)
        MULTIPLIERS[name].record(graph, product, pieces)
        if name == "onednn" and not graph.facts.overrides.matmul:
            variants = tuple(variant_name(c or "", piece.slab.format, bool(routes)) for piece, c in pieces.items())
            (added := CommandGraph(graph.facts)).steps = graph.steps[first:]
            graph.probes += [Probe(variants, call.primitive) for call in onednn.calls_in(added)]
    tensors = zip(matrix.first_rows, matrix.tensors, strict=True)
    return [out.columns(first // n_experts, rows // n_experts) for first, (_, rows) in tensors]
