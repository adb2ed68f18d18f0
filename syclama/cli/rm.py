"""`syclama rm` deletes models from syclama's own cache."""

import argparse

import gguf_io
from sycl_backend import format_bytes
from syclama.cli.console import say

HELP = "delete a model that syclama fetched; with no :QUANT, all of its quantizations"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="OWNER/MODEL[:QUANT]")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.names:
        n_bytes = gguf_io.remove(name)
        say(f"removed {name} ({format_bytes(n_bytes)})")
