"""Reads `--models-preset FILE`, llama.cpp's INI file with a section of flags for each model.

A key is a flag without its dashes, or its `LLAMA_ARG_*` variable. Each line goes through the command's own parser, so
it means what it would on the command line.
"""

import argparse
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from sycl_backend import Error
from syclama.cli import llama_cpp_flags
from syclama.cli.console import Parser, RunInstead, say
from syclama.files import read_text

ALL_MODELS = "*"
_BEFORE_ANY_SECTION = "default"
_HEADER = re.compile(r"\[\s*([^\]]*?)\s*\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)\s*=([^;#]*)(?:[;#].*)?")
# These keys have nothing to control here. llama.cpp's router overwrites the last two as well.
_WITHOUT_EFFECT = ("stop-timeout", "dedup-cache-models", "host", "port")
UNSET = object()  # A switch that is set to false has this value, which undoes that of `[*]`.


@dataclass
class Preset:
    """One section. Its `values` are named as in the parsed arguments."""

    place: str
    values: dict[str, Any] = field(default_factory=dict)


class _LineParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise Error(message)


class PresetReader:
    """Turns settings into the values that a command's parser gives them."""

    def __init__(self, add_arguments: Callable[[argparse.ArgumentParser], None], server_wide: Collection[str]) -> None:
        """A preset must not set the arguments that are `server_wide`."""
        self._parser = _LineParser()
        add_arguments(self._parser)
        self._actions = self._parser._option_string_actions  # noqa: SLF001 - argparse has no public list of flags.
        self._server_wide = server_wide
        self.defaults = vars(self._parser.parse_args([]))

    def given(self, arguments: argparse.Namespace) -> dict[str, Any]:
        """Return the arguments that are not the parser's defaults."""
        return {name: value for name, value in vars(arguments).items() if value != self.defaults.get(name, UNSET)}

    def read(self, path: Path) -> dict[str, Preset]:
        presets: dict[str, Preset] = {}
        section = _BEFORE_ANY_SECTION
        for number, line in enumerate(read_text(path).split("\n"), 1):
            line = line.strip()
            place = f"{path}:{number}"
            if not line or line.startswith((";", "#")):
                continue
            if header := _HEADER.fullmatch(line):
                section = header[1] or _BEFORE_ANY_SECTION
                presets.setdefault(section, Preset(place))
            elif setting := _SETTING.fullmatch(line):
                try:
                    values = self._values(setting[1], setting[2].strip(), place)
                except Error as error:
                    raise Error(f"{place}: {error}") from None
                if values:
                    presets.setdefault(section, Preset(place)).values |= values
            else:
                raise Error(f"{place}: this line is neither [MODEL] nor KEY = VALUE")
        return presets

    def _values(self, key: str, value: str, place: str) -> dict[str, Any]:
        name = key.lower().replace("_", "-")
        if name == "version":
            return {}
        if name in _WITHOUT_EFFECT:
            say(f"note: {place}: {key} is ignored in a preset")
            return {}
        if name == "load-on-startup":
            return {"load_on_startup": _is_true(key, value)}
        flag, is_inverted = self._flag_of(key)
        if self._takes_value(flag, value):
            if not value:
                raise Error(f"{key} needs a value")
            return self._parse([f"{flag}={value}"], place)
        if _is_true(key, value) != is_inverted:
            return self._parse([flag], place)
        opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else flag.replace("--", "--no-")
        if opposite != flag and self._is_flag(opposite) and not self._takes_value(opposite, value):
            return self._parse([opposite], place)
        return {self._actions[flag].dest: UNSET} if flag in self._actions else {}

    def _is_flag(self, flag: str) -> bool:
        return flag in self._actions or any(flag in entry.flags for entry in llama_cpp_flags.table())

    def _flag_of(self, key: str) -> tuple[str, bool]:
        """Return the flag that a key names, and whether that says the opposite of the key."""
        for entry in llama_cpp_flags.table():
            if entry.variable and key.upper() in (entry.variable, entry.variable.replace("_NO_", "_", 1)):
                return max(entry.flags, key=len), key.upper() != entry.variable
        # Letter case tells some short flags apart, such as -c and -C.
        for name in (key, key.lower().replace("_", "-")):
            for flag in (f"--{name}", f"-{name}"):
                action = self._actions.get(flag)
                only_prints = isinstance(action, RunInstead) or (action is not None and action.dest == "help")
                if self._is_flag(flag) and not only_prints:
                    return flag, False
        raise Error(f"there is no setting {key}; a key is a flag of `syclama serve --help` without its dashes")

    def _takes_value(self, flag: str, value: str) -> bool:
        entries = [entry for entry in llama_cpp_flags.table() if flag in entry.flags]
        if entry := llama_cpp_flags.entry_for("serve", flag, [value]) or next(iter(entries), None):
            return bool(entry.values)
        return self._actions[flag].nargs != 0

    def _parse(self, words: list[str], place: str) -> dict[str, Any]:
        line, notices = llama_cpp_flags.translate(self._parser, "serve", words)
        for notice in notices:
            say(notice.replace("note: ", f"note: {place}: ", 1))
        # A value that only repeats the default counts too, since it must overrule that of `[*]`.
        arguments = self._parser.parse_args(line)
        flags = [word.partition("=")[0] for word in line]
        named = {self._actions[flag].dest for flag in flags if flag in self._actions}
        if not named.isdisjoint(self._server_wide):
            raise Error(f"{words[0].partition('=')[0]} applies to the whole server; give it on the command line")
        return self.given(arguments) | {name: value for name, value in vars(arguments).items() if name in named}


def _is_true(key: str, value: str) -> bool:
    if value.lower() not in llama_cpp_flags.TRUE + llama_cpp_flags.FALSE:
        raise Error(f"{key} is {value!r}, and should be true or false")
    return value.lower() in llama_cpp_flags.TRUE
