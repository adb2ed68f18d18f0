"""A model's weights: declared from the file's header, shared out among devices, and then loaded."""

from syclama.weights.shard import Extent, Indivisible, Offload, Selection, Shard
from syclama.weights.weights import Parts, Projection, Weights

__all__ = ["Extent", "Indivisible", "Offload", "Parts", "Projection", "Selection", "Shard", "Weights"]
