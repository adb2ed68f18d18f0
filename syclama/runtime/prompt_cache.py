"""A sequence's cache in a file, still quantized. docs/prompt-cache.md describes the format."""

import hashlib
import os
import zlib
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np

import gguf_io
from gguf_io import GGUFFile, LazyTensor, TensorInfo
from gguf_io.writer import PRIVATE_MODE
from sycl_backend import Error
from syclama.files import file_errors
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.head import MtpDrafter
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.states import State
from syclama.runtime.states.state import Saved
from syclama.weights.adjusted import AdjustedFile

_KIND, _VERSION = "syclama-prompt-cache", 2
_HEAD = "head."  # starts the names of a draft head's tensors, which a reader may do without
_PIECE_BYTES = 8 << 20


def _digest(tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256()
    for first in range(0, tensor.nbytes, _PIECE_BYTES):
        digest.update(tensor.read(first, min(_PIECE_BYTES, tensor.nbytes - first)).data)
    return f"{tensor.name} {tensor.type} {tensor.shape}".encode() + digest.digest()


@lru_cache(maxsize=8)
def _fingerprint(model: GGUFFile) -> str:
    """Of all that the cache's values depend on: every tensor, the architecture's keys, overrides and adapters."""
    prefix = f"{model.metadata['general.architecture']}."
    keys = sorted(
        f"{key}={np.asarray(value).tolist()}" for key, value in model.metadata.items() if key.startswith(prefix)
    )
    if isinstance(model, AdjustedFile):
        keys += sorted(f"override {key}={value!r}" for key, value in model.overrides.items())
        keys += sorted(f"adapter {_fingerprint(file)} {float(scale)} {alpha}" for file, scale, alpha in model.adapters)
    try:
        with ThreadPoolExecutor() as pool:
            digests = sorted(pool.map(_digest, model.tensors.values()))
        model.check_unchanged()
    except gguf_io.FileError as error:
        raise Error(f"{error}, so no prompt cache can be matched to the loaded weights; load it again") from None
    return hashlib.sha256("\n".join(keys).encode() + b"".join(digests)).hexdigest()


def _flags(memory_plan: MemoryPlan) -> str:
    settings, edge = memory_plan.settings, memory_plan.network.long_rope_after
    size = f" and a -c {'above' if settings.n_ctx > edge else 'of at most'} {edge}" if edge else ""
    return f"-ctk {settings.type_k} -ctv {settings.type_v}" + " --no-kv-rotate" * (not settings.rotate_kv) + size


def _tensors(memory_plan: MemoryPlan, length: int, n_exact: int, prefix: str = "") -> dict[str, tuple[State, Saved]]:
    """In the file's order: all caches, their exact ends, and then all recurrent states."""
    pairs = sorted(memory_plan.saved(length, n_exact) if length else (), key=lambda p: (p[1].name, p[1].layer))
    return {f"{prefix}blk.{saved.layer}.{saved.name}": (state, saved) for state, saved in pairs}


@file_errors()
def save(
    path: str | os.PathLike[str],
    executor: ModelExecutor,
    seq_id: Hashable,
    tokens: Sequence[int],
    positions: Sequence[int],
    head: MtpDrafter | None = None,
) -> None:
    """Replace `path` if it is this model's prompt cache. The cache may lag behind `tokens`."""
    if not len(tokens):
        raise Error(f"{path}: there is nothing to save, as the context is empty")
    if os.path.exists(path):
        _open(path, executor.memory_plan)
    memory_plan, length = executor.memory_plan, executor.length(seq_id)
    checksum, n_exact = length, int(memory_plan.settings.kv_exact)

    def summed(produce: Callable[[], np.ndarray]) -> np.ndarray:
        nonlocal checksum
        data = np.ascontiguousarray(produce())
        checksum = zlib.crc32(data.data, checksum)
        return data

    tensors = [
        LazyTensor("tokens", "i32", (2, len(tokens)), partial(summed, lambda: np.array([tokens, positions], np.int32)))
    ]
    states = _tensors(memory_plan, length, n_exact)
    if head and head.is_whole(seq_id, length):
        states |= _tensors(head.executor.memory_plan, length - 1, n_exact, _HEAD)
    for name, (state, saved) in states.items():
        tensors.append(LazyTensor(name, "i8", saved.shape, partial(summed, partial(state.save, seq_id, saved))))
    tensors.append(LazyTensor("checksum", "i32", (1,), lambda: np.array([checksum], np.uint32)))
    facts: dict[str, Any] = {"version": _VERSION, "length": length, "flags": _flags(memory_plan), "exact": n_exact}
    facts["model"] = _fingerprint(memory_plan.network.weights.file)
    metadata = {"general.architecture": _KIND} | {f"{_KIND}.{key}": value for key, value in facts.items()}
    gguf_io.write(path, metadata, tensors, mode=PRIVATE_MODE)  # The tokens spell out a conversation.


def can_restore(executor: ModelExecutor, saved_length: int, length: int) -> bool:
    """Whether a file of `saved_length` positions can give its first `length`. A window or a state may have moved on."""
    return all(state.can_restore(saved_length, length) for state in executor.states)


def _n_exact(file: GGUFFile) -> int:
    """Version 1 had no exact ends."""
    return file.get(f"{_KIND}.exact", int, 0)


@file_errors()
def _open(path: str | os.PathLike[str], memory_plan: MemoryPlan) -> GGUFFile:
    def refuse(why: str) -> Error:
        return Error(f"{path}: {why}; it was left alone, so delete it or name another file")

    try:
        file = gguf_io.read(path)
        if file.get("general.architecture", str, "") != _KIND:
            raise refuse("this is not a prompt cache")
        if not 1 <= (version := file.require(f"{_KIND}.version", int)) <= _VERSION:
            raise refuse(f"this prompt cache has version {version}, and this syclama reads versions 1 to {_VERSION}")
        if file.require(f"{_KIND}.model", str) != _fingerprint(memory_plan.network.weights.file):
            raise refuse("this prompt cache belongs to another model")
        if (flags := file.require(f"{_KIND}.flags", str)) != _flags(memory_plan):
            raise refuse(f"this prompt cache was made with {flags!r}, and this context has {_flags(memory_plan)!r}")
        checksum = length = file.require(f"{_KIND}.length", int)
        n_exact = _n_exact(file)
    except gguf_io.FileError as error:
        raise refuse(f"this is not a whole prompt cache ({str(error).removeprefix(f'{path}: ')})") from None
    n_tokens = file.tensors["tokens"].shape[-1] if "tokens" in file.tensors else -1
    expected: list[tuple[str, str, tuple[int, ...]]] = [("tokens", "i32", (2, n_tokens))]
    if plausible := 0 <= length <= n_tokens and n_exact >= 0:
        expected += [(name, "i8", saved.shape) for name, (_, saved) in _tensors(memory_plan, length, n_exact).items()]
    found = [(tensor.name, tensor.type, tuple(tensor.shape)) for tensor in file.tensors.values()]
    expected += [entry for entry in found if entry[0].startswith(_HEAD)]
    if found != [*expected, ("checksum", "i32", (1,))] or not plausible:
        raise refuse("this prompt cache is damaged: its tensors do not suit the model")
    for name, _, _ in expected:
        checksum = zlib.crc32(file.tensors[name].read().data, checksum)
    if checksum != file.tensors["checksum"].read().view(np.uint32)[0]:
        raise refuse("this prompt cache is damaged: its checksum is wrong")
    return file


class PromptCache:
    """A prompt cache that has been checked against a model and its cache settings."""

    def __init__(self, path: str | os.PathLike[str], memory_plan: MemoryPlan) -> None:
        self._file = _open(path, memory_plan)
        self.tokens, self.positions = self._file.tensors["tokens"].read().view(np.int32).reshape(2, -1)
        self.n_exact = _n_exact(self._file)
        self.length = self._file.require(f"{_KIND}.length", int)  # of those tokens, that the cache holds

    @file_errors()
    def load(self, executor: ModelExecutor, seq_id: Hashable, length: int, head: MtpDrafter | None = None) -> None:
        """Give the empty `seq_id` the first `length` positions, or none if a window or a state cannot go back there."""
        length = min(length, self.length)
        if self._restore(executor, seq_id, self.length, length, "") and head and head.has_cache:
            self._restore(head.executor, seq_id, self.length - 1, length - 1, _HEAD)
            head.start_at(seq_id, length)
        self._file.check_unchanged()

    def _restore(self, executor: ModelExecutor, seq_id: Hashable, saved_length: int, length: int, prefix: str) -> bool:
        stored, wanted = self._file.tensors, _tensors(executor.memory_plan, saved_length, _n_exact(self._file), prefix)
        suits = all(name in stored and tuple(stored[name].shape) == saved.shape for name, (_, saved) in wanted.items())
        if not length or not suits or not can_restore(executor, saved_length, length):
            return False
        for state in executor.states:
            state.start_at(seq_id, length)
        for name, (state, saved) in wanted.items():
            state.restore(seq_id, saved, stored[name].read())
        return True
