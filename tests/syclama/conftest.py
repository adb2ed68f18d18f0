"""Fixtures for the tests of the `syclama` package: a tiny model, and a way to run its commands."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import pytest

import gguf_io
import syclama
from syclama.cli import main
from tests.support.models import save_tiny_llama
from tests.support.vocabularies import VOCAB_SIZE, save_tokenizer


class Tiny(NamedTuple):
    """A small random model, in each form that tests need."""

    path: Path
    model: syclama.Model
    reference: Any  # This is the same model in `transformers`.
    tokenizer: Any  # This is its tokenizer in the `tokenizers` library.


class Outcome(NamedTuple):
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random model with f32 weights and a tokenizer. Its BOS is token 1."""
    folder = tmp_path_factory.mktemp("tiny")
    reference = save_tiny_llama(folder, vocab_size=VOCAB_SIZE)
    tokenizer = save_tokenizer(folder, "llama-bpe")
    path = folder / "tiny.gguf"
    gguf_io.convert(folder, path, "f32")
    return Tiny(path, syclama.load(path), reference, tokenizer)


@pytest.fixture
def cli(capsys):
    """`cli(*arguments)` runs the `syclama` command in this process, which has its kernels built already."""

    def call(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def pipe(monkeypatch):
    """`pipe(data)` puts bytes on standard input."""
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))
