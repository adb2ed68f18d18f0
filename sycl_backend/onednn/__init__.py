"""Bindings for oneDNN's fused attention and its matmul. The library loads on first use."""

from sycl_backend.onednn.graph import SdpaShape, partition
from sycl_backend.onednn.matmul import TYPE_BITS, MatmulCall, MatmulShape
from sycl_backend.onednn.sdpa import compiled_sdpa

__all__ = ["TYPE_BITS", "MatmulCall", "MatmulShape", "SdpaShape", "compiled_sdpa", "partition"]
