"""Opens `--prompt-cache FOLDER` for one model. runtime/kv_cache/disk_cache.py decides what is written and loaded."""

import hashlib
import os
import time
from collections.abc import Callable
from functools import partial

from gguf_io import GGUFFile
from sycl_backend import Error
from syclama.runtime.fingerprint import cache_flags, fingerprint, hash_tensors
from syclama.runtime.kv_cache import DiskEntries, KVCacheManager
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.prefix_folder import KEY_BYTES, PrefixFolder

_VERSION = 1  # Every key depends on this, so entries of another layout are never found, and are evicted in time.
# File systems keep times in steps of up to two seconds. A file that is newer could change and keep its times.
_SETTLED_NANOSECONDS = 2_000_000_000


def names_folder(path: str | os.PathLike[str]) -> bool:
    """A prompt cache is a folder if it is an existing one or ends in a slash, and otherwise one file."""
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path)


class CacheFolder:
    """A prompt cache's folder, and the hashes under which one model's prefixes are found in it."""

    def __init__(self, path: str | os.PathLike[str], size_mib: int, read_only: bool, memory_plan: MemoryPlan) -> None:
        """Check the folder, so that a wrong one is refused before any weight is loaded."""
        if memory_plan.shard.size > 1:
            raise Error("--prompt-cache cannot be combined with several ranks")
        self._path = path
        self._folder = PrefixFolder(path, size_mib << 20, read_only)
        self._model_id = self._identify(memory_plan)
        self._head_id = self._identify(memory_plan.head) if memory_plan.head else b""
        self._entries = DiskEntries(self._folder)

    def attach(self, cache: KVCacheManager, tell: Callable[[str], None]) -> None:
        """Make the folder the last tier of `cache`, which must already know of any draft head."""
        cache.add_disk_tier(self._entries, self._model_id, self._head_id, partial(_tell_loaded, tell, self._path))

    def close(self) -> None:
        """Finish the writes."""
        self._entries.close()

    def _identify(self, memory_plan: MemoryPlan) -> bytes:
        model = fingerprint(memory_plan.network.weights.file, self._tensors_hash)
        return f"{_VERSION} {model} {cache_flags(memory_plan)}".encode()

    def _tensors_hash(self, model: GGUFFile) -> bytes:
        """Hash a model's tensors. The folder remembers the result for as long as the model's files are untouched."""
        statuses = model.file_statuses()
        identity = [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
        paths = sorted({os.path.realpath(path) for path in {tensor.path for tensor in model.tensors.values()}})
        key = hashlib.sha256(ascii(("tensors", paths, identity)).encode()).digest()[:KEY_BYTES]
        remembered = self._folder.get(key)
        if remembered is not None:
            return remembered.tobytes()
        latest_change = max((max(each.st_mtime_ns, each.st_ctime_ns) for each in statuses), default=0)
        is_settled = abs(time.time_ns() - latest_change) > _SETTLED_NANOSECONDS
        digest = hashlib.sha256(hash_tensors(model)).digest()
        if is_settled:
            self._folder.put(key, None, [digest])
        return digest


def _tell_loaded(tell: Callable[[str], None], path: str | os.PathLike[str], n_tokens: int) -> None:
    tell(f"prompt cache: {n_tokens} tokens restored from {os.fspath(path)}")
