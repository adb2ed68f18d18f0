"""The `syclama` command. Each subcommand is a module with HELP, `add_arguments` and `run`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

_OF_A_MODEL = "run", "chat", "serve", "perplexity", "plan", "tune"
_COMMANDS = *_OF_A_MODEL, "convert", "list", "pull", "rm", "devices"


def _module(name: str) -> ModuleType:
    return import_module(f"syclama.cli.{'listing' if name == 'list' else name}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    from syclama.cli import console, pasted

    if (name := argv[0] if argv else "") not in _COMMANDS:
        parser = console.Parser(prog="syclama", description="Run GGUF language models on SYCL devices.")
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for each in _COMMANDS:
            commands.add_parser(each, help=_module(each).HELP)
        parser.parse_args(argv[:1])
        parser.error("the command must come first")
    parser = console.Parser(prog=f"syclama {name}", description=_module(name).HELP)
    parser.set_defaults(
        action=_module(name).run, has_output=name not in ("serve", "convert", "rm"), misuse=parser.error
    )
    _module(name).add_arguments(parser)
    return pasted.parse(parser, name, argv[1:]) if name in _OF_A_MODEL else parser.parse_args(argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours. At Python's pace, collecting takes a tenth of the time to the first token
        gc.set_threshold(20_000)
    from syclama.cli.console import guarded

    arguments = _parse(sys.argv[1:] if argv is None else list(argv))
    return guarded(lambda: arguments.action(arguments), arguments.has_output)
