"""Opening the files that users name: models, through gguf_io, and text."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import gguf_io
from sycl_backend import Error, format_bytes

MAX_TEXT_BYTES = 16 << 20


@contextmanager
def file_errors() -> Iterator[None]:
    """Turn gguf_io's errors into `syclama.Error`, which that package cannot import."""
    try:
        yield
    except gguf_io.FileError as error:
        raise Error(str(error)) from None


def repository_name(repository: str, file: str | None) -> str:
    """Return the name that `open_model_file` takes for `-hf REPOSITORY -hff FILE`. The file overrules a `:QUANT`."""
    if not file:
        return repository
    return f"{repository.partition(':')[0]}:{file.removeprefix('./')}"


@file_errors()
def open_model_file(
    name: str | os.PathLike[str], repository: bool = False, progress: gguf_io.Progress | None = None
) -> gguf_io.GGUFFile:
    """Open a file, or else fetch a Hugging Face `OWNER/MODEL[:QUANT]`. With `repository`, `name` is never a file."""
    locate = gguf_io.fetch if repository else gguf_io.resolve
    return gguf_io.read(locate(os.fspath(name), progress))


@file_errors()
def repository_of(name: str | os.PathLike[str], repository: bool = False) -> str | None:
    """Return the name if `open_model_file` takes it for a repository, and None if it is a file's."""
    return os.fspath(name) if repository or gguf_io.names_repository(os.fspath(name)) else None


@file_errors()
def inspect_model_file(name: str | os.PathLike[str], repository: bool = False) -> gguf_io.GGUFFile:
    """Open a model as `open_model_file` does, but only to plan it. Of one that is not here, the header is fetched."""
    return gguf_io.inspect(os.fspath(name), repository)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return text_of(file, str(path))
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None


def text_of(stream: BinaryIO, name: str) -> str:
    """Read UTF-8 text, without a byte-order mark and with its line ends as \\n. Errors call the stream by `name`."""
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise Error(f"{name} is longer than the limit of {format_bytes(MAX_TEXT_BYTES)}")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise Error(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise Error(f"{name} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8 text")
    return text
