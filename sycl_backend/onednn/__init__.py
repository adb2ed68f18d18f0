"""oneDNN's fused attention graph, through its Graph API. The library loads on first use."""

from sycl_backend.onednn.graph import SdpaShape, partition
from sycl_backend.onednn.sdpa import compiled_sdpa

__all__ = ["SdpaShape", "compiled_sdpa", "partition"]
