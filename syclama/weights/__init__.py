"""A model's weights. They are declared from the file's header, sharded among devices, and only then loaded."""

from syclama.weights.selection import Extent, Selection
from syclama.weights.shard import Indivisible, Offload, Shard
from syclama.weights.weights import OutputRows, Projection, Weights

__all__ = ["Extent", "Indivisible", "Offload", "OutputRows", "Projection", "Selection", "Shard", "Weights"]
