"""The runtime's way into gguf_io."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import gguf_io
from dequant import FORMATS
from sycl_backend import Error

# A repository's files, best first, each with the weight type that it needs.
_QUANTIZATIONS = {"Q4_K_M": "q4_k", "Q8_0": "q8_0", "Q4_0": "q4_0", "F16": "f16", "BF16": "bf16"}


@contextmanager
def file_errors() -> Iterator[None]:
    """gguf_io imports nothing of ours, so its errors become `Error` here."""
    try:
        yield
    except gguf_io.FileError as error:
        raise Error(str(error)) from None


@file_errors()
def open_model_file(
    name: str | os.PathLike[str], repository: bool = False, progress: gguf_io.Progress | None = None
) -> gguf_io.GGUFFile:
    """`name` is a file or else a Hugging Face `OWNER/MODEL[:QUANT]`; with `repository`, never a file."""
    prefer = tuple(label for label, needs in _QUANTIZATIONS.items() if needs in FORMATS)
    locate = gguf_io.fetch if repository else gguf_io.resolve
    return gguf_io.read(locate(os.fspath(name), progress, prefer))
