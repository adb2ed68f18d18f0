"""Several models in one process, which share its devices and take turns where they do not all fit.

`catalog` finds and describes models without loading them. `ModelPool` loads and unloads them, and `memory` counts their
bytes.
"""

from syclama.pool.catalog import ModelFiles, ModelInfo, describe, models_in
from syclama.pool.pool import Lease, ModelPool, ModelSpec, PoolClosed, PooledModel

__all__ = [
    "Lease",
    "ModelFiles",
    "ModelInfo",
    "ModelPool",
    "ModelSpec",
    "PoolClosed",
    "PooledModel",
    "describe",
    "models_in",
]
