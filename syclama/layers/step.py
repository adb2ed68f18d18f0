"""The operations that an architecture is written in. The runtime records them, and decides which device has which."""

from abc import ABC, abstractmethod
from functools import partial
from itertools import accumulate
from typing import Protocol

from graphs.blend import blend, softcap
from graphs.matmul import Matrix, matmul
from graphs.recurrent import DeltaWeights
from graphs.rope import Rope
from graphs.routing import Routes, combine, route
from graphs.rows import Rows
from graphs.rowwise import Pending
from sycl_backend import Place, Recording
from syclama.weights import Projection

Shared = tuple[Rows, Rows] | None  # a shared expert's result, and the score of its gate


class Experts(Protocol):
    n_experts: int
    down: Projection

    def __call__(self, step: "Step", x: Rows | Pending, scores: Rows, out: Rows, add: bool, shared: Shared) -> None:
        """Write each token's sum over its best experts to `out`, or `add` it there."""


class Step(ABC):
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.blend, self.softcap = partial(blend, recording), partial(softcap, recording)
        self.route, self.combine = partial(route, recording), partial(combine, recording)

    def matmul(
        self, x: Rows | Pending, projection: Projection, out: Rows | None = None, routes: Routes | None = None
    ) -> list[Rows]:
        products = matmul(self.recording, x, projection.matrix, out, routes=routes)
        return [
            product.columns(first, width)
            for product, widths in zip(products, projection.widths, strict=True)
            for first, width in zip(accumulate(widths, initial=0), widths, strict=False)
        ]

    @abstractmethod
    def look_up(self, table: Matrix, factor: float = 1.0) -> Rows:
        """Each token's row of `table`. A position that was given as an embedding counts as token 0."""

    @abstractmethod
    def project(self, x: Rows | Pending, projection: Projection, onto: Rows | None = None) -> Rows:
        """The one product of a projection whose columns may be divided, added `onto` those rows if there are any."""

    @abstractmethod
    def mixture(self, layer: int, x: Pending, scores: Rows, onto: Rows | None, shared: Shared) -> Rows:
        """What the network's `experts` of that layer make of `x`, added `onto` those rows if there are any."""

    @abstractmethod
    def attention(self, layer: int, q: Rows, kv: tuple[Rows, Rows] | None, rope: Rope, sinks: Place | None) -> Rows:
        """Append K and V to the layer's cache, and attend to it. A layer that reads another's cache has no `kv`."""

    @abstractmethod
    def delta_rule(self, layer: int, weights: DeltaWeights, x: Rows, betas: Rows, alphas: Rows) -> Rows:
        """Take the layer's recurrent state through the rows."""
