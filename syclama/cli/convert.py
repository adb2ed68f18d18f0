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
    base_help = "the model of an adapter (default: its own) or of a DFlash drafter, as a folder or name"
    parser.add_argument("--base", "--target-model-dir", metavar="MODEL", help=base_help)
    parser.add_argument("--no-mmproj", action="store_true", help="write no projector for a model that takes images")


def run(arguments: argparse.Namespace) -> None:
    with progress() as report:
        model, *projectors = gguf_io.convert(
            arguments.source, arguments.outfile, arguments.outtype, report, arguments.base, not arguments.no_mmproj
        )
    say(f"wrote {model} ({format_bytes(model.stat().st_size)})")
    for projector in projectors:
        say(f"wrote {projector} ({format_bytes(projector.stat().st_size)}), the projector; give it to --mmproj")
