"""`syclama pull` downloads models ahead of their use."""

import argparse

from syclama.cli.progress import progress
from syclama.files import open_model_file

HELP = "fetch a model from Hugging Face, unless it is on disk, and print its path"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="OWNER/MODEL[:QUANT]")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.names:
        with progress() as report:
            path = open_model_file(name, True, report).path
        print(path)
