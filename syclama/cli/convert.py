"""`syclama convert` writes a GGUF file from a Hugging Face checkpoint."""

import argparse
from pathlib import Path

import gguf_io
from sycl_backend import format_bytes
from syclama.cli.console import say
from syclama.cli.progress import progress

HELP = "convert a Hugging Face model or LoRA adapter to GGUF"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, or a repository's name")
    parser.add_argument("-o", "--outfile", type=Path, required=True, metavar="FILE", help="the GGUF file to write")
    parser.add_argument("--outtype", type=str.lower, choices=gguf_io.OUTTYPES, default="f16", help="(default: f16)")
    parser.add_argument("--base", metavar="MODEL", help="an adapter's model, as a folder or name (default: its own)")


def run(arguments: argparse.Namespace) -> None:
    with progress() as report:
        gguf_io.convert(arguments.source, arguments.outfile, arguments.outtype, report, arguments.base)
    say(f"wrote {arguments.outfile} ({format_bytes(arguments.outfile.stat().st_size)})")
