"""Bindings for oneDNN's fused attention and its matmul. The library loads on first use."""

from sycl_backend.onednn.graph import SdpaShape, partition
from sycl_backend.onednn.library import clear_library_caches
from sycl_backend.onednn.matmul import TYPE_BITS, MatmulCall, MatmulShape, matmul_primitive
from sycl_backend.onednn.sdpa import compiled_sdpa

__all__ = ["TYPE_BITS", "MatmulCall", "MatmulShape", "SdpaShape", "clear_caches", "compiled_sdpa", "partition"]


def clear_caches() -> None:
    """Free every compiled attention and matmul that no graph uses. They are compiled again when they are needed."""
    compiled_sdpa.cache_clear()
    matmul_primitive.cache_clear()
    clear_library_caches()
