"""The `syclama` command. Each subcommand is a module with `HELP`, `add_arguments` and `run`.

Modules are imported only when they are needed, since importing takes much of the time to the first token.
"""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

_MODEL_COMMANDS = ("run", "chat", "serve", "perplexity", "plan", "tune")  # These also take llama.cpp's flags.
COMMANDS = (*_MODEL_COMMANDS, "convert", "list", "pull", "rm", "devices", "completion")
_WITHOUT_OUTPUT = ("serve", "convert", "rm")  # These can run with standard output closed.


def command_module(name: str) -> ModuleType:
    module_name = "listing" if name == "list" else name
    return import_module(f"syclama.cli.{module_name}")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    from syclama.cli import console, llama_cpp_flags

    name = argv[0] if argv else ""
    if name not in COMMANDS:
        # This prints the help or an error, and exits.
        parser = console.Parser(prog="syclama", description="Run GGUF language models on SYCL devices.")
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for each in COMMANDS:
            commands.add_parser(each, help=command_module(each).HELP)
        parser.parse_args(argv[:1])
        parser.error("the command must come first")
    command = command_module(name)
    parser = console.Parser(prog=f"syclama {name}", description=command.HELP)
    parser.set_defaults(action=command.run, has_output=name not in _WITHOUT_OUTPUT, usage_error=parser.error)
    command.add_arguments(parser)
    if name in _MODEL_COMMANDS:
        return llama_cpp_flags.parse(parser, name, argv[1:])
    return parser.parse_args(argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    is_own_process = argv is None
    if argv is None:
        # The process is ours. At Python's usual pace, the collector takes a tenth of the time to the first token.
        gc.set_threshold(20_000)
        argv = sys.argv[1:]
    from syclama.cli.console import guarded

    arguments = _parse(list(argv))
    if is_own_process:
        gc.freeze()  # No later collection, nor the one at exit, need visit what the imports have made.
    return guarded(lambda: arguments.action(arguments), arguments.has_output)
