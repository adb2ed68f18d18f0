"""syclama rm"""

import argparse

import gguf_io
from sycl_backend import format_bytes
from syclama.cli.console import say

HELP = "delete a model that syclama fetched; with no :QUANT, all of its quantizations"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="OWNER/MODEL[:QUANT]")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.names:
        say(f"removed {name} ({format_bytes(gguf_io.remove(name))})")
