"""`syclama list` prints the models that can be opened without a download."""

import argparse

import gguf_io
from sycl_backend import format_bytes
from syclama.cli.console import say

HELP = "list the models on disk, in our cache and in Hugging Face's and llama.cpp's"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(arguments: argparse.Namespace | None = None) -> None:
    models = gguf_io.stored_models()
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        print(f"{model.name:<{width}}  {format_bytes(model.nbytes):>10}  {model.owner:<12}  {model.parts[0]}")
    if not models:
        say("There are none; `syclama pull OWNER/MODEL` fetches one.")
