"""Opens a GGUF file that is on Hugging Face by fetching only its header. Nothing is stored.

That is enough to plan a model's memory. The few small tensors that declaring a model reads are fetched when it does.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gguf_io import hub
from gguf_io.header import HeaderParser, TensorEntry
from gguf_io.reader import GGUFFile, TensorInfo, read_parts
from gguf_io.transfer import RemoteFile

# A header's length is known only once it is parsed. A vocabulary takes some MiB, and a later part has none.
_FIRST_REQUEST_BYTES = 64 << 10
_REQUEST_BYTES = 4 << 20
_PARALLEL_REQUESTS = 8


class _RemotePart:
    """One file of a model, and the bytes that have been fetched of it."""

    def __init__(self, repo: str, name: str) -> None:
        self.path = Path(repo, name)
        self._repo = repo
        self._start = bytearray()
        self._tensor_bytes: dict[str, bytes] = {}
        with hub.as_file_errors(repo):
            self._file = RemoteFile(repo, name, None)
            parser = HeaderParser(self.path, self._start, self._file.size, self._fetch_up_to)
            self.metadata, self.entries = parser.parse(with_vocabulary=False)

    def _fetch_up_to(self, end: int) -> None:
        done = len(self._start)
        # A damaged header may run to the parser's limit, which must not take many requests.
        ahead = max(_REQUEST_BYTES, done // 2) if done else _FIRST_REQUEST_BYTES
        self._start += self._file.read(done, min(max(end, done + ahead), self._file.size))

    def _fetch_tensor(self, name: str) -> bytes:
        entry = self.entries[name]
        end = entry.start + entry.nbytes
        if end <= len(self._start):
            return bytes(self._start[entry.start : end])
        return self._file.read(entry.start, end)

    def tensor_bytes(self, name: str) -> bytes:
        """Return a tensor's data. The same tensor of all other layers will be read next, so they are fetched too."""
        if name not in self._tensor_bytes:
            names = [other for other in self.entries if _role(other) == _role(name)]
            with hub.as_file_errors(self._repo), ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                self._tensor_bytes.update(zip(names, pool.map(self._fetch_tensor, names), strict=True))
        return self._tensor_bytes[name]


def _role(tensor_name: str) -> str:
    """Return a tensor's name without its layer."""
    return tensor_name.split(".", 2)[-1] if tensor_name.startswith("blk.") else tensor_name


class _RemoteTensor(TensorInfo):
    """A tensor that can be read, but has no `data` to load a model from."""

    def __init__(self, name: str, entry: TensorEntry, part: _RemotePart) -> None:
        self.name = name
        self.type = entry.type
        self.shape = entry.shape
        self.nbytes = entry.nbytes
        self.path = part.path
        self._part = part

    def read(self, first: int = 0, nbytes: int | None = None) -> np.ndarray:
        data = np.frombuffer(self._part.tensor_bytes(self.name), np.uint8)
        return data[first:][:nbytes].copy()


def read_header(repo: str, name: str) -> GGUFFile:
    """Open a repository's model, given the name of its first part. Its `path` is `OWNER/MODEL/NAME`."""

    def read_part(path: Path) -> GGUFFile:
        part = _RemotePart(repo, path.relative_to(repo).as_posix())
        tensors: dict[str, TensorInfo] = {
            tensor_name: _RemoteTensor(tensor_name, entry, part) for tensor_name, entry in part.entries.items()
        }
        return GGUFFile(path, part.metadata, tensors)

    return read_parts(Path(repo, name), read_part, exists=lambda path: True)
