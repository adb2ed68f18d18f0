"""Identifies all that a saved cache depends on, other than its tokens: the model's values and the cache's settings."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gguf_io
from gguf_io import GGUFFile, TensorInfo
from sycl_backend import Error
from syclama.runtime.memory_plan import MemoryPlan
from syclama.weights.adjusted import AdjustedFile

_HASHED_PIECE_BYTES = 8 << 20


def _digest(tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256()
    for first in range(0, tensor.nbytes, _HASHED_PIECE_BYTES):
        digest.update(tensor.read(first, min(_HASHED_PIECE_BYTES, tensor.nbytes - first)).data)
    return f"{tensor.name} {tensor.type} {tensor.shape}".encode() + digest.digest()


def hash_tensors(model: GGUFFile) -> bytes:
    """Read the whole file, and return each tensor's name, type, shape and SHA-256."""
    try:
        with ThreadPoolExecutor() as pool:
            digests = sorted(pool.map(_digest, model.tensors.values()))
        model.check_unchanged()
    except gguf_io.FileError as error:
        raise Error(f"{error}, so no prompt cache can be matched to the loaded weights; load it again") from None
    return b"".join(digests)


def fingerprint(model: GGUFFile, tensor_hashes: Callable[[GGUFFile], bytes] = hash_tensors) -> str:
    """Hash all that the cache's values depend on: every tensor, the architecture's keys, overrides and adapters."""
    prefix = f"{model.metadata['general.architecture']}."
    lines = sorted(
        f"{key}={np.asarray(value).tolist()}" for key, value in model.metadata.items() if key.startswith(prefix)
    )
    if isinstance(model, AdjustedFile):
        lines += sorted(f"override {key}={value!r}" for key, value in model.overrides.items())
        lines += sorted(
            f"adapter {fingerprint(file, tensor_hashes)} {float(scale)} {alpha}"
            for file, scale, alpha in model.adapters
        )
    return hashlib.sha256("\n".join(lines).encode() + tensor_hashes(model)).hexdigest()


def cache_flags(memory_plan: MemoryPlan) -> str:
    """Describe the settings that the cache's bytes depend on. Files store this text, so it must not change."""
    settings = memory_plan.settings
    flags = f"-ctk {settings.type_k} -ctv {settings.type_v}"
    if not settings.rotate_kv:
        flags += " --no-kv-rotate"
    # With LongRoPE, a context above this length rotates its keys at other frequencies.
    threshold = memory_plan.network.long_rope_after
    if threshold:
        side = "above" if settings.n_ctx > threshold else "of at most"
        flags += f" and a -c {side} {threshold}"
    return flags
