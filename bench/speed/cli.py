"""The syclama-bench command: it checks what it will need, and then prints each measurement as it is made."""

import argparse
import sys
from collections.abc import Sequence

from bench.speed import flags, output, plot
from bench.speed.peers.registry import PEERS
from bench.speed.runner import measure_all
from syclama.cli.console import guarded, say


def _changed_settings(arguments: argparse.Namespace) -> list[str]:
    """Return the output fields whose flags are not at their defaults. A Markdown table has a column for each."""

    def is_default(name: str) -> bool:
        return getattr(arguments, name) == flags.DEFAULTS[name]

    at_default = {
        "n_batch": is_default("batch_size"),
        "n_ubatch": is_default("ubatch_size"),
        "type_k": is_default("cache_type_k") and not arguments.cache_type,
        "type_v": is_default("cache_type_v") and not arguments.cache_type,
        "kv_exact": is_default("kv_exact"),
        "devices": is_default("device") and len(arguments.n_gpu_layers) == 1,
        "tensor_buft_overrides": is_default("override_tensor"),
        "attn": is_default("attn"),
        "int8_prefill": is_default("int8_prefill"),
    }
    return [field for field in at_default if not at_default[field]]


def _run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plot.check(arguments.plot)
    versions = [PEERS[name].check(arguments) for name in arguments.peer]
    for version in versions:
        say(f"peer: {version}")
    if "off" in arguments.flash_attn:
        say("warning: every attention path here is flash attention, so -fa off adds no rows; --attn chooses the path")

    changed = _changed_settings(arguments)
    printers = [output.FORMATS[arguments.output](sys.stdout, changed)]
    if arguments.output_err:
        printers.append(output.FORMATS[arguments.output_err](sys.stderr, changed))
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
