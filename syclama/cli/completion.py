"""`syclama completion` prints a shell's completion script, which shtab writes from the commands' own parsers.

The script holds all that it offers, so Tab starts no Python, and no other command imports shtab.
"""

import argparse
import re
from pathlib import Path

from syclama.cli import COMMANDS, command_module
from syclama.cli.console import Parser, write

HELP = "print the script that completes commands, flags and files in a shell"
# Arguments with these placeholders name a path.
_FILES = ("FILE", "FILE:SCALE", "PATH")
_FOLDERS = ("DIR", "FOLDER", "SOURCE", "MODEL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", type=str.lower, choices=("bash", "zsh", "fish"))


def run(arguments: argparse.Namespace) -> None:
    import shtab

    script = shtab.complete(_whole_parser(), arguments.shell)
    if arguments.shell == "fish":
        # shtab declares -ctk with -s, which fish reads as -c, -t and -k. With -o, each flag is a word of its own.
        script = re.sub(r"(?m)^(complete -c .*?) -d ", lambda flags: flags[0].replace(" -s ", " -o "), script)
    write(f"{script}\n")


def _whole_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="syclama")
    commands = parser.add_subparsers()
    for name in COMMANDS:
        module = command_module(name)
        command = commands.add_parser(name, help=module.HELP)
        module.add_arguments(command)
        for action in command._actions:  # noqa: SLF001 - argparse has no public way to list a parser's arguments.
            _describe_value(action)
    return parser


def _describe_value(action: argparse.Action) -> None:
    """Tell shtab whether an argument is a path, in the attribute that it looks for."""
    import shtab

    is_file = action.metavar in _FILES or action.type is Path
    if action.metavar in _FOLDERS:
        vars(action)["complete"] = shtab.DIRECTORY
    elif is_file and not action.choices and action.dest != "hf_file":  # That file is in a repository.
        vars(action)["complete"] = shtab.FILE
    if isinstance(action.metavar, str):
        action.metavar = action.metavar.replace(":", r"\:")  # In zsh's script, a colon would end the placeholder.
