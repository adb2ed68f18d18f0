"""A sequence's cache in a file, still quantized. docs/prompt-cache.md describes the format."""

import hashlib
import os
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np

import gguf_io
from gguf_io import GGUFFile, LazyTensor, TensorInfo
from sycl_backend import Error, ceil_div
from syclama.files import file_errors
from syclama.runtime.engine import Engine
from syclama.runtime.layout import PAGE_SIZE, Layout

_KIND, _VERSION = "syclama-prompt-cache", 1


def _digest(tensor: TensorInfo) -> bytes:
    digest = hashlib.sha256(tensor.data.data).digest()
    tensor.release()
    return f"{tensor.name} {tensor.type} {tensor.shape}".encode() + digest


@lru_cache(maxsize=2)
def _fingerprint(model: GGUFFile) -> str:
    """Of all that the cache's values depend on: every tensor, and the architecture's keys."""
    prefix = f"{model.metadata['general.architecture']}."
    keys = sorted(
        f"{key}={np.asarray(value).tolist()}" for key, value in model.metadata.items() if key.startswith(prefix)
    )
    with ThreadPoolExecutor() as pool:
        digests = sorted(pool.map(_digest, model.tensors.values()))
    return hashlib.sha256("\n".join(keys).encode() + b"".join(digests)).hexdigest()


def _flags(layout: Layout) -> str:
    settings = layout.settings
    return f"-ctk {settings.type_k} -ctv {settings.type_v}" + " --no-kv-rotate" * (not settings.rotate_kv)


def _first_saved(window: int | None, length: int) -> int:
    return max(0, length - (window or length)) // PAGE_SIZE * PAGE_SIZE


def _shapes(layout: Layout, length: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    for index, pool in (item for site in layout.sites for item in site.pools.items()) if length else ():
        count = length - _first_saved(pool.shape.window, length)
        yield f"blk.{index}.kv", (count, pool.shape.n_kv_heads, pool.shape.layout.token_bytes)
    for index, states in (item for site in layout.sites for item in site.state_pools.items()) if length else ():
        yield f"blk.{index}.state", (states.shape.state_bytes,)


def _read_layer(engine: Engine, seq: Hashable, name: str, shape: tuple[int, ...]) -> np.ndarray:
    site = engine.site_of(index := int(name.split(".")[1]))
    if engine.checkpoints and (states := site.layout.state_pools.get(index)):
        return site.device.read(states.slot(engine.checkpoints.sequences[seq][-1].slot), shape, np.uint8)
    pool = site.layout.pools[index]
    pages = engine.tables[pool.shape.window][seq].pages[-ceil_div(shape[0], PAGE_SIZE) :]
    return pool.read_tokens(site.device, pages)[: shape[0]]


@file_errors()
def save(
    path: str | os.PathLike[str], engine: Engine, seq: Hashable, tokens: Sequence[int], positions: Sequence[int]
) -> None:
    """Replace `path` if it is this model's prompt cache. The cache may lag behind `tokens`."""
    if not len(tokens):
        raise Error(f"{path}: there is nothing to save, as the context is empty")
    if os.path.exists(path):
        _open(path, engine.layout)
    layout, length = engine.layout, engine.length(seq)
    checksum = length

    def summed(produce: Callable[[], np.ndarray]) -> np.ndarray:
        nonlocal checksum
        data = np.ascontiguousarray(produce())
        checksum = zlib.crc32(data.data, checksum)
        return data

    tensors = [
        LazyTensor("tokens", "i32", (2, len(tokens)), partial(summed, lambda: np.array([tokens, positions], np.int32)))
    ]
    for name, shape in _shapes(layout, length):
        tensors.append(LazyTensor(name, "i8", shape, partial(summed, partial(_read_layer, engine, seq, name, shape))))
    tensors.append(LazyTensor("checksum", "i32", (1,), lambda: np.array([checksum], np.uint32)))
    facts: dict[str, Any] = {"version": _VERSION, "length": length, "flags": _flags(layout)}
    facts["model"] = _fingerprint(layout.network.weights.file)
    gguf_io.write(path, {"general.architecture": _KIND} | {f"{_KIND}.{key}": v for key, v in facts.items()}, tensors)


def _open(path: str | os.PathLike[str], layout: Layout) -> GGUFFile:
    def refuse(why: str) -> Error:
        return Error(f"{path}: {why}; it was left alone, so delete it or name another file")

    try:
        file = gguf_io.read(path)
        if file.get("general.architecture", str, "") != _KIND:
            raise refuse("this is not a prompt cache")
        if (version := file.require(f"{_KIND}.version", int)) != _VERSION:
            raise refuse(f"this prompt cache has version {version}, and this syclama reads version {_VERSION}")
        if file.require(f"{_KIND}.model", str) != _fingerprint(layout.network.weights.file):
            raise refuse("this prompt cache belongs to another model")
        if (flags := file.require(f"{_KIND}.flags", str)) != _flags(layout):
            raise refuse(f"this prompt cache was made with {flags!r}, and this context has {_flags(layout)!r}")
        checksum = length = file.require(f"{_KIND}.length", int)
    except gguf_io.FileError as error:
        raise refuse(f"this is not a whole prompt cache ({str(error).removeprefix(f'{path}: ')})") from None
    n_tokens = file.tensors["tokens"].shape[-1] if "tokens" in file.tensors else -1
    expected = [("tokens", "i32", (2, n_tokens)), *((name, "i8", shape) for name, shape in _shapes(layout, length))]
    found = [(tensor.name, tensor.type, tuple(tensor.shape)) for tensor in file.tensors.values()]
    if found != [*expected, ("checksum", "i32", (1,))] or not 0 <= length <= n_tokens:
        raise refuse("this prompt cache is damaged: its tensors do not suit the model")
    for name, _, _ in expected:
        checksum = zlib.crc32(file.tensors[name].data.data, checksum)
        file.tensors[name].release()
    if checksum != file.tensors["checksum"].data.view(np.uint32)[0]:
        raise refuse("this prompt cache is damaged: its checksum is wrong")
    return file


class Saved:
    """A prompt cache that has been checked against a model and its cache settings."""

    def __init__(self, path: str | os.PathLike[str], layout: Layout) -> None:
        self._file = _open(path, layout)
        self.tokens, self.positions = self._file.tensors["tokens"].data.view(np.int32).reshape(2, -1).copy()
        self.length = self._file.require(f"{_KIND}.length", int)  # of those tokens, that the cache holds

    def load(self, engine: Engine, seq: Hashable, length: int) -> None:
        """Give the empty `seq` the first `length` positions, or none if a window or a state cannot go back there."""
        length = min(length, self.length)
        lost = any(_first_saved(window, length) < _first_saved(window, self.length) for window in engine.tables)
        if not length or lost or (engine.checkpoints and length < self.length):
            return
        for window, table in engine.tables.items():
            table.start(seq, _first_saved(window, length))
            table.append({seq: length - table[seq].length})
        slot = engine.checkpoints.append({seq: length})[0].target if engine.checkpoints else 0
        for name, shape in _shapes(engine.layout, self.length):
            site, tensor = engine.site_of(index := int(name.split(".")[1])), self._file.tensors[name]
            layout, device = site.layout, site.device
            if pool := layout.pools.get(index):
                pool.write_tokens(device, engine.tables[pool.shape.window][seq].pages, tensor.data.reshape(shape))
            else:
                device.write(layout.state_pools[index].slot(slot), tensor.data)
            tensor.release()
