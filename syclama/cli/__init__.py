"""The `syclama` command. Each subcommand is a module with HELP, `add_arguments` and `run`."""

import argparse
import gc
import sys
from collections.abc import Sequence

from syclama.cli import chat, convert, devices, listing, pasted, perplexity, plan, pull, rm, run, serve, tune
from syclama.cli.console import Parser, guarded

_OF_A_MODEL = {"run": run, "chat": chat, "serve": serve, "perplexity": perplexity, "plan": plan, "tune": tune}
_COMMANDS = _OF_A_MODEL | {"convert": convert, "list": listing, "pull": pull, "rm": rm, "devices": devices}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="syclama", description="Run GGUF language models on SYCL devices.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        command.set_defaults(action=module.run, has_output=module not in (serve, convert, rm), misuse=command.error)
        if name in argv[:1]:
            module.add_arguments(command)
            return pasted.parse(command, name, argv[1:]) if name in _OF_A_MODEL else command.parse_args(argv[1:])
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours. At Python's pace, collecting takes a tenth of the time to the first token
        gc.set_threshold(20_000)
    arguments = _parse(sys.argv[1:] if argv is None else list(argv))
    return guarded(lambda: arguments.action(arguments), arguments.has_output)
