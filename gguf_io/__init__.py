"""Reads, writes, converts and downloads GGUF files. This package has no device code.

Opening a local or cached model imports only NumPy. `gguf`, `safetensors` and `huggingface_hub` are slow to import, so
the functions that need them import them when called.
"""

from gguf_io.conversion import OUTTYPES, convert
from gguf_io.errors import FileError, UnsupportedFileError
from gguf_io.hub import offline
from gguf_io.locate import fetch, inspect, names_repository, resolve
from gguf_io.progress import Progress
from gguf_io.projectors import fetch_projector, inspect_projector, projector_type
from gguf_io.reader import GGUFFile, TensorInfo, read
from gguf_io.store import remove, stored_models
from gguf_io.writer import LazyTensor, write

__all__ = [
    "OUTTYPES",
    "FileError",
    "GGUFFile",
    "LazyTensor",
    "Progress",
    "TensorInfo",
    "UnsupportedFileError",
    "convert",
    "fetch",
    "fetch_projector",
    "inspect",
    "inspect_projector",
    "names_repository",
    "offline",
    "projector_type",
    "read",
    "remove",
    "resolve",
    "stored_models",
    "write",
]
