"""Weight matrices, and the operations that read them."""

from graphs.matmul.embed import embed
from graphs.matmul.matrix import Matrix
from graphs.matmul.multiply import matmul

__all__ = ["Matrix", "embed", "matmul"]
