"""`syclama pull` downloads models ahead of their use."""

import argparse
from pathlib import Path

import gguf_io
from syclama.cli.console import say
from syclama.cli.progress import progress
from syclama.files import open_model_file
from syclama.vision import KINDS

HELP = "fetch a model and its projector from Hugging Face, unless they are on disk, and print the model's path"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="OWNER/MODEL[:QUANT]")
    parser.add_argument("--no-mmproj", action="store_true", help="fetch no projector for a model that takes images")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.names:
        with progress() as report:
            path = open_model_file(name, True, report).path
        print(path)
        if not arguments.no_mmproj:
            _pull_projector(name, path)


def _pull_projector(name: str, model: Path) -> None:
    try:
        with progress() as report:
            path = gguf_io.fetch_projector(name, model, KINDS, report, asks_hub=True)
    except gguf_io.UnsupportedFileError as error:
        say(f"note: the model takes text only: {error}")
        return
    if path:
        say(f"projector: {path}")
