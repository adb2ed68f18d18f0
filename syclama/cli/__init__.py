"""The `syclama` command. Each subcommand is a module with HELP, `add_arguments` and `run`."""

import argparse
import gc
from collections.abc import Sequence

from syclama.cli import chat, convert, devices, perplexity, plan, run, serve, tune
from syclama.cli.console import Parser, guarded

_COMMANDS = {
    "run": run,
    "chat": chat,
    "serve": serve,
    "perplexity": perplexity,
    "plan": plan,
    "tune": tune,
    "convert": convert,
    "devices": devices,
}


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="syclama", description="Run GGUF language models on SYCL devices.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(action=module.run, has_output=module not in (serve, convert))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours. At Python's pace, collecting takes a tenth of the time to the first token
        gc.set_threshold(20_000)
    arguments = _parse(argv)
    return guarded(lambda: arguments.action(arguments), arguments.has_output)
