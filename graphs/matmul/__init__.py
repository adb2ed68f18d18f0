"""Quantized weight matrices on the device, and the two operations that read them: matmul and embedding lookup."""

from graphs.matmul.embed import embed
from graphs.matmul.matrix import Matrix
from graphs.matmul.multiply import matmul

__all__ = ["Matrix", "embed", "matmul"]
