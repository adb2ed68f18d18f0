"""The syclama-bench command."""

import argparse
import sys
from collections.abc import Sequence

from bench.speed import flags, output, peer, peer_check, plot
from bench.speed.runner import measure_all
from syclama.cli.console import guarded, say


def _varied(arguments: argparse.Namespace) -> list[str]:
    """The settings that a Markdown table shows: those that are not at their defaults."""
    defaults = {
        "n_batch": arguments.batch_size == [2048],
        "n_ubatch": arguments.ubatch_size == [512],
        "type_k": arguments.cache_type_k == ["f16"] and not arguments.cache_type,
        "type_v": arguments.cache_type_v == ["f16"] and not arguments.cache_type,
        "kv_exact": arguments.kv_exact == [None],
        "devices": arguments.device == [None] and len(arguments.n_gpu_layers) == 1,
        "attn": arguments.attn == ["auto"],
    }
    return [name for name, at_default in defaults.items() if not at_default]


def _run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plot.check(arguments.plot)
    if arguments.peer:
        peer_check.check()
        llama = peer.library(arguments.verbose)
        say(f"peer: llama-cpp-python {llama.__version__}, {llama.llama_print_system_info().decode().strip(' |')}")
    if "off" in arguments.flash_attn:
        say("warning: every attention path here is flash attention, so -fa off adds no rows; --attn chooses the path")
    streams = (arguments.output, sys.stdout), (arguments.output_err, sys.stderr)
    printers = [output.FORMATS[name](stream, _varied(arguments)) for name, stream in streams if name]
    rows = []
    try:
        for row in measure_all(arguments):
            rows.append(row)
            for printer in printers:
                printer.add(row)
    finally:
        for printer in printers:
            printer.close()
    if arguments.plot:
        plot.draw(rows, arguments.plot)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = flags.parse(argv)
    return guarded(lambda: _run(arguments))
