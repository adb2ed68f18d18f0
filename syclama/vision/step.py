"""The operations that image encoders are written in, as `syclama/layers/step.py` has those of language models.

A tile has a row for each patch. The patches that merge into one token are neighbours, in reading order, and so are the
tokens. Attention does not depend on the order, and merging patches then needs no shuffle.

The last rows may be padding, in whole tokens. No real row sees them.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from graphs.average_pool import Standardization, average_pool
from graphs.clamp import clamp
from graphs.matmul import matmul
from graphs.norm import Norm, RowSlices, norm_gate_add
from graphs.patches import PatchRope
from graphs.rows import Rows
from graphs.rowwise import LazyRows, evaluate
from sycl_backend import CommandGraph, Place
from syclama.weights import Projection


class PatchAttention(NamedTuple):
    """The attention of all of an encoder's blocks. Every patch sees all patches of its tile."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    scale: float | None = None
    """The factor on the scores. None means 1 / sqrt(head_dim)."""
    rope: PatchRope | None = None


class EncoderStep(ABC):
    """One tile's pass while it is being recorded. Each method appends kernel launches, and runs nothing.

    The abstract methods need the tile's buffers, so `syclama/runtime/encoder/forward.py` provides them.
    """

    def __init__(self, graph: CommandGraph) -> None:
        self.graph = graph

    def matmul(self, x: Rows | LazyRows, projection: Projection, onto: Rows | None = None) -> list[Rows]:
        """Return one product for each output that the projection declares. With `onto`, add to that in place."""
        products = matmul(self.graph, x, projection.matrix, onto, accumulate=onto is not None, int16=True)
        results = []
        for product, widths in zip(products, projection.widths, strict=True):
            results += product.split_columns(*widths)
        return results

    def norm(self, x: Rows, norm: Norm, *, head_dim: int | None = None, onto: Rows | None = None) -> Rows:
        """Return norm(x), or add it to `onto` in place. With `head_dim`, each head is normalized separately."""
        return norm_gate_add(self.graph, RowSlices.of(x, head_dim), norm, base=onto, out=onto)

    def add(self, x: Rows, onto: Rows) -> Rows:
        """Add `x` to `onto` in place, and return `onto`."""
        return norm_gate_add(self.graph, x, base=onto, out=onto)

    def clamp(self, x: Rows | LazyRows, low: float, high: float, *, in_place: bool = False) -> Rows:
        """Return `x` with its values limited to the range from `low` to `high`."""
        if isinstance(x, Rows):
            return clamp(self.graph, x, low, high, out=x if in_place else None)
        computed = Rows.scratch(x.x.count, x.x.width)
        evaluate(self.graph, x, computed)
        return clamp(self.graph, computed, low, high, out=computed)

    def average_patches(
        self, x: Rows, n_patches: int, factor: float = 1.0, standardization: Standardization | None = None
    ) -> Rows:
        """Return the mean of each token's `n_patches` rows, times `factor`, and then standardized."""
        return average_pool(self.graph, x, n_patches, factor, standardization)

    def concatenate_patches(self, x: Rows, n_patches: int) -> Rows:
        """Put each token's `n_patches` rows side by side, which is a pixel shuffle. This may be a view of `x`."""
        rows = Rows(x.place, x.count // n_patches, n_patches * x.stride, n_patches * x.stride)
        if x.width == x.stride:
            return rows
        return norm_gate_add(self.graph, RowSlices(rows, n_patches, x.width, x.stride))

    @abstractmethod
    def patches(self) -> Rows:
        """Return each patch's normalized pixels as a row, in a convolution's order: [channel][y][x]."""

    @abstractmethod
    def add_positions(self, x: Rows, table: Place) -> Rows:
        """Add to each patch, in place, the rows of f32 [rows, x.width] `table` that `position_terms` names."""

    @abstractmethod
    def attention(self, q: Rows, k: Rows, v: Rows) -> Rows:
        """Apply the encoder's RoPE, if it has any, and attend. All are [patches, heads * head_dim]."""
