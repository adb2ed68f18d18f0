"""The operations that an architecture is written in. The runtime records them, and decides which device has which."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Protocol

from graphs.matmul import Matrix, matmul
from graphs.moe import Routes, combine, route, route_to_all
from graphs.norm import norm_gate_add, softcap
from graphs.recurrent import DeltaWeights
from graphs.rope import Rope
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from sycl_backend import CommandGraph, Place
from syclama.weights import Projection

SharedExpert = tuple[Rows, Rows | None] | None  # a shared expert's result, and the score of its gate


class Experts(Protocol):
    n_experts: int
    width: int
    down: Projection

    def __call__(
        self, step: "Step", x: Rows | LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert
    ) -> None:
        """Write each token's sum over its best experts to `out`, or `add` it there."""


class Step(ABC):
    def __init__(self, graph: CommandGraph) -> None:
        self.graph = graph
        self.norm_gate_add, self.softcap = partial(norm_gate_add, graph), partial(softcap, graph)
        self.route, self.combine = partial(route, graph), partial(combine, graph)
        self.route_to_all = partial(route_to_all, graph)

    def _multiply(
        self, x: Rows | LazyRows, projection: Projection, out: Rows | None, add: bool, routes: Routes | None = None
    ) -> list[Rows]:
        if not projection.adapter:
            return matmul(self.graph, x, projection.matrix, out, add, routes)
        down, up = projection.adapter
        (thin,) = matmul(self.graph, x, down, routes=routes)  # first, since `out` may be the input
        out = out or Rows.scratch(thin.count, up.padded_rows // (routes.n_experts if routes else 1))
        matmul(self.graph, x, projection.matrix, out, add, routes)
        return matmul(self.graph, thin, up, out, True, routes)

    def matmul(
        self, x: Rows | LazyRows, projection: Projection, out: Rows | None = None, routes: Routes | None = None
    ) -> list[Rows]:
        products = zip(self._multiply(x, projection, out, False, routes), projection.widths, strict=True)
        return [part for product, widths in products for part in product.split_columns(*widths)]

    @abstractmethod
    def get_rows(self, table: Matrix, factor: float = 1.0, by_position: bool = False) -> Rows:
        """Each token's row of `table`. A position that was given as an embedding counts as token 0."""

    @abstractmethod
    def target_hidden_states(self) -> Rows:
        """The hidden states that a draft head is given with its tokens."""

    @abstractmethod
    def project(self, x: Rows | LazyRows, projection: Projection, onto: Rows | None = None) -> Rows:
        """The one product of a projection whose columns may be divided, added `onto` those rows if there are any."""

    @abstractmethod
    def moe(self, layer: int, x: LazyRows, scores: Rows, onto: Rows | None, shared: SharedExpert) -> Rows:
        """What the network's `experts` of that layer make of `x`, added `onto` those rows if there are any."""

    @abstractmethod
    def attention(
        self, layer: int, q: Rows, kv: tuple[Rows, Rows] | None, rope: Rope | None, sinks: Place | None
    ) -> Rows:
        """Append K and V to the layer's cache, and attend to it. A layer that reads another's cache has no `kv`."""

    @abstractmethod
    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        """Take the layer's recurrent state through the rows."""
