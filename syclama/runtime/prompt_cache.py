"""Reads and writes prompt cache files. Each is a GGUF file with one sequence's tokens and its cache, still quantized.

docs/prompt-cache.md describes the format. The cache manager says which tensors a sequence has, and moves their bytes.
"""

import os
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

import gguf_io
from gguf_io import GGUFFile, LazyTensor
from gguf_io.writer import PRIVATE_MODE
from sycl_backend import Error
from syclama.files import file_errors
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fingerprint import cache_flags, fingerprint
from syclama.runtime.kv_cache import KVCacheManager
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.prompt import are_plain_tokens, common_prefix_length
from syclama.runtime.states import SavedTensor, in_file_order

_ARCHITECTURE = "syclama-prompt-cache"
_VERSION = 3
# Version 3 has the prefix cache's keys in place of tokens. Only images need those, so text is saved as version 2.
_VERSION_WITH_TOKENS = 2
_DRAFT_HEAD_PREFIX = "head."  # A draft head's tensors start with this. A reader may do without them.


class _TensorHeader(NamedTuple):
    """What a file's header says of one tensor."""

    name: str
    type: str
    shape: tuple[int, ...]


def _tensor_name(tensor: SavedTensor) -> str:
    prefix = _DRAFT_HEAD_PREFIX if tensor.of_draft_head else ""
    return f"{prefix}blk.{tensor.layer}.{tensor.name}"


@lru_cache(maxsize=8)
def _fingerprint(model: GGUFFile) -> str:
    return fingerprint(model)


def save(
    path: str | os.PathLike[str],
    executor: ModelExecutor,
    seq_id: Hashable,
    tokens: Sequence[int],
    positions: Sequence[int],
) -> None:
    """Write a sequence to `path`. Its cache may have fewer positions than `tokens`.

    An existing file is replaced only if it is a prompt cache of this model with these cache settings.
    """
    if not len(tokens):
        raise Error(f"{path}: there is nothing to save, as the context is empty")
    rows = np.array([tokens, positions], np.int32)
    _write(path, executor, seq_id, _VERSION_WITH_TOKENS, _TensorHeader("tokens", "i32", rows.shape), rows)


def save_prefix(path: str | os.PathLike[str], executor: ModelExecutor, seq_id: Hashable, keys: np.ndarray) -> None:
    """Write a request's sequence as `save` does. `keys` has the prefix cache's key for each position in its cache."""
    if are_plain_tokens(keys):
        save(path, executor, seq_id, keys.tolist(), range(len(keys)))
    else:
        _write(path, executor, seq_id, _VERSION, _TensorHeader("keys", "i64", keys.shape), keys)


@file_errors()
def _write(
    path: str | os.PathLike[str],
    executor: ModelExecutor,
    seq_id: Hashable,
    version: int,
    first: _TensorHeader,
    first_data: np.ndarray,
) -> None:
    """The `first` tensor says what the sequence is, by its tokens or by its keys."""
    memory_plan = executor.memory_plan
    if os.path.exists(path):
        _open_checked(path, memory_plan)
    cache = executor.cache
    length = cache.length(seq_id)
    checksum = length

    def read_and_sum(read: Callable[[], np.ndarray]) -> np.ndarray:
        """Read one tensor as the writer reaches it, so that only one is in host memory at a time."""
        nonlocal checksum
        data = np.ascontiguousarray(read())
        checksum = zlib.crc32(data.data, checksum)
        return data

    tensors = [LazyTensor(first.name, first.type, first.shape, partial(read_and_sum, lambda: first_data))]
    for tensor in cache.tensors_to_save(seq_id):
        read = partial(cache.read_tensor, seq_id, tensor)
        tensors.append(LazyTensor(_tensor_name(tensor), "i8", tensor.shape, partial(read_and_sum, read)))
    tensors.append(LazyTensor("checksum", "i32", (1,), lambda: np.array([checksum], np.uint32)))
    metadata: dict[str, Any] = {
        "general.architecture": _ARCHITECTURE,
        f"{_ARCHITECTURE}.version": version,
        f"{_ARCHITECTURE}.length": length,
        f"{_ARCHITECTURE}.flags": cache_flags(memory_plan),
        f"{_ARCHITECTURE}.exact": int(memory_plan.settings.kv_exact),
        f"{_ARCHITECTURE}.model": _fingerprint(memory_plan.network.weights.file),
    }
    gguf_io.write(path, metadata, tensors, mode=PRIVATE_MODE)  # The tokens spell out a conversation.


def _n_exact(file: GGUFFile) -> int:
    """Return how many of the last positions the file has in FP16 as well. Version 1 had none."""
    return file.get(f"{_ARCHITECTURE}.exact", int, 0)


def _has_keys(file: GGUFFile) -> bool:
    return file.require(f"{_ARCHITECTURE}.version", int) > _VERSION_WITH_TOKENS


def _refusal(path: str | os.PathLike[str], reason: str) -> Error:
    return Error(f"{path}: {reason}; it was left alone, so delete it or name another file")


@file_errors()
def _open_checked(path: str | os.PathLike[str], memory_plan: MemoryPlan) -> GGUFFile:
    """Open a file, and refuse it unless it is a whole prompt cache of this model with these cache settings."""
    try:
        file = gguf_io.read(path)
        _check_metadata(path, file, memory_plan)
        length = file.require(f"{_ARCHITECTURE}.length", int)
        n_exact = _n_exact(file)
    except gguf_io.FileError as error:
        detail = str(error).removeprefix(f"{path}: ")
        raise _refusal(path, f"this is not a whole prompt cache ({detail})") from None
    if not _has_expected_tensors(file, memory_plan, length, n_exact):
        raise _refusal(path, "this prompt cache is damaged: its tensors do not suit the model")
    *tensors, stored_checksum = file.tensors.values()
    checksum = length
    for tensor in tensors:
        checksum = zlib.crc32(tensor.read().data, checksum)
    if checksum != stored_checksum.read().view(np.uint32)[0]:
        raise _refusal(path, "this prompt cache is damaged: its checksum is wrong")
    return file


def _check_metadata(path: str | os.PathLike[str], file: GGUFFile, memory_plan: MemoryPlan) -> None:
    if file.get("general.architecture", str, "") != _ARCHITECTURE:
        raise _refusal(path, "this is not a prompt cache")
    version = file.require(f"{_ARCHITECTURE}.version", int)
    if not 1 <= version <= _VERSION:
        raise _refusal(
            path, f"this prompt cache has version {version}, and this syclama reads versions 1 to {_VERSION}"
        )
    if file.require(f"{_ARCHITECTURE}.model", str) != _fingerprint(memory_plan.network.weights.file):
        raise _refusal(path, "this prompt cache belongs to another model")
    saved_flags = file.require(f"{_ARCHITECTURE}.flags", str)
    flags = cache_flags(memory_plan)
    if saved_flags != flags:
        raise _refusal(path, f"this prompt cache was made with {saved_flags!r}, and this context has {flags!r}")


def _has_expected_tensors(file: GGUFFile, memory_plan: MemoryPlan, length: int, n_exact: int) -> bool:
    """Say whether the file has the tokens, the model's tensors, any of a draft head's, and the checksum, in order."""
    if _has_keys(file):
        first = _TensorHeader("keys", "i64", (length,))
    else:
        n_tokens = file.tensors["tokens"].shape[-1] if "tokens" in file.tensors else -1
        first = _TensorHeader("tokens", "i32", (2, n_tokens))
    if not 0 <= length <= first.shape[-1] or n_exact < 0:
        return False
    found = [_TensorHeader(tensor.name, tensor.type, tuple(tensor.shape)) for tensor in file.tensors.values()]
    expected = [first]
    if length:
        for tensor in in_file_order(memory_plan.saved_tensors(length, n_exact)):
            expected.append(_TensorHeader(_tensor_name(tensor), "i8", tensor.shape))
    expected += [header for header in found if header.name.startswith(_DRAFT_HEAD_PREFIX)]
    expected.append(_TensorHeader("checksum", "i32", (1,)))
    return found == expected


class PromptCache:
    """A prompt cache file that has been checked against a model and its cache settings."""

    def __init__(self, path: str | os.PathLike[str], memory_plan: MemoryPlan) -> None:
        self._file = _open_checked(path, memory_plan)
        self.length = self._file.require(f"{_ARCHITECTURE}.length", int)  # The cache has this many of the tokens.
        self.n_exact = _n_exact(self._file)

    @file_errors()
    def tokens_and_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all that a `Context` needs to evaluate the sequence again."""
        if _has_keys(self._file):
            raise Error(f"{self._file.path}: this prompt cache has images, which a Context cannot hold; give it to LLM")
        tokens, positions = self._file.tensors["tokens"].read().view(np.int32).reshape(2, -1)
        return tokens, positions

    @file_errors()
    def keys(self) -> np.ndarray:
        """Return the prefix cache's keys for the positions that a request can reuse."""
        if _has_keys(self._file):
            return self._file.tensors["keys"].read().view(np.int64).reshape(-1).copy()
        tokens, positions = self.tokens_and_positions()
        # A `Context` may have saved tokens at positions of its own, which no request can have.
        return tokens[: common_prefix_length(positions, np.arange(self.length))].astype(np.int64)

    @file_errors()
    def load(self, cache: KVCacheManager, seq_id: Hashable, length: int) -> None:
        """Give the empty `seq_id` the first `length` tokens, or none if a window or a recurrent state has moved on."""
        cache.restore(seq_id, min(length, self.length), self)
        self._file.check_unchanged()

    def has_tensor(self, tensor: SavedTensor) -> bool:
        stored = self._file.tensors.get(_tensor_name(tensor))
        return stored is not None and tuple(stored.shape) == tensor.shape

    def read_tensor(self, tensor: SavedTensor) -> np.ndarray:
        return self._file.tensors[_tensor_name(tensor)].read()
