"""A command line and an environment that were meant for llama.cpp, brought to ours by the table in llama_cpp.toml."""

import argparse
import os
import re
import sys
import tomllib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

_TRUE, _FALSE = ("1", "on", "true", "enabled"), ("0", "off", "false", "disabled")


class Entry(NamedTuple):
    flags: list[str]
    values: list[str]
    variable: str | None
    verdict: str
    group: Mapping[str, Any]

    def suits(self, command: str, following: Sequence[str]) -> bool:
        pattern = next((value[1:-1] for value in self.values if value.startswith("/")), None)
        fits = pattern is None or bool(following and re.fullmatch(pattern, following[0], re.IGNORECASE))
        return fits and command in self.group.get("for", command).split()


@cache
def table() -> list[Entry]:
    entries = []
    for group in tomllib.loads(Path(__file__).with_name("llama_cpp.toml").read_text(encoding="utf-8"))["group"]:
        (verdict,) = group.keys() & {"works", "ignored", "refused"}
        for words in map(str.split, group[verdict]):
            name = words.pop()[1:] if words[-1].startswith("$") else None
            flags = [word for word in words if word.startswith("-")]
            variable = name and "LLAMA_ARG_" * (not name.startswith("LLAMA_")) + name
            entries.append(Entry(flags, words[len(flags) :], variable, verdict, group))
    return entries


def entry_for(command: str, flag: str, following: Sequence[str]) -> Entry | None:
    return next((entry for entry in table() if flag in entry.flags and entry.suits(command, following)), None)


class _Translation:
    def __init__(self, parser: argparse.ArgumentParser, command: str) -> None:
        self._parser, self._command, self._actions = parser, command, parser._option_string_actions
        self.notices: dict[str, None] = {}

    def _check_not_for_others(self, flag: str) -> None:
        for entry in (entry for entry in table() if flag in entry.flags and "for" in entry.group):
            other = f"syclama {entry.group['for'].split()[0]}".replace(" bench", "-bench")
            self._parser.error(f"{flag} is not supported by this command; see `{other}`")

    def of_flag(self, flag: str, rest: deque[str], variable: str | None = None) -> list[str]:
        """Takes the flag's values from `rest`. An unknown one stays, for the parser to judge."""
        if not (entry := entry_for(self._command, flag, rest)):
            self._check_not_for_others(flag)
            return [flag]
        values = []
        for kind in entry.values:
            if rest and (kind != "[X]" or not rest[0].startswith("-")):
                values.append(rest.popleft())
            elif kind != "[X]":
                self._parser.error(f"argument {flag}: expected a value")
        said = variable or " ".join([flag, *(values if entry.values[:1] and entry.values[0].startswith("/") else ())])
        ours = entry.group.get("becomes", flag)
        if entry.verdict == "works" and (action := self._actions.get(ours.partition("=")[0])):
            if ours != flag or not values:
                return [ours]
            if action.nargs == "+" or values[0] in ("", "--"):
                return [flag, *values]
            return [f"{max(action.option_strings, key=len)}={values[0]}"]  # joined, a value may start with a dash
        if entry.verdict == "refused" or (not variable and "elsewhere" in entry.group):
            self._parser.error(f"{said} is not supported: {entry.group.get('why') or entry.group['elsewhere']}")
        if entry.verdict == "ignored" or not variable:
            self.notices[f"note: {said} is ignored: {entry.group.get('why', 'this command has no use for it')}"] = None
        return []

    def of_line(self, words: Sequence[str]) -> Iterator[str]:
        rest = deque(words)
        while rest:
            flag, joined, value = (word := rest.popleft()).partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            if not any(flag in entry.flags for entry in table()) or (joined and self._takes_more(flag)):
                yield word
            elif joined:
                yield from self.of_flag(flag, own := deque([value]))
                if own:
                    self._parser.error(f"argument {flag}: it takes no value")
            else:
                yield from self.of_flag(flag, rest)

    def _takes_more(self, flag: str) -> bool:
        """Whether ours has a value where llama.cpp's has none."""
        entry = entry_for(self._command, flag, ())
        return bool(flag in self._actions and self._actions[flag].nargs != 0 and entry and not entry.values)

    def _is_overruled(self, entry: Entry, line: Sequence[str]) -> bool:
        actions = {self._actions[flag] for flag in entry.flags if flag in self._actions}
        for group in self._parser._mutually_exclusive_groups:
            actions |= set(group._group_actions) if actions & set(group._group_actions) else set()
        flags = {*entry.flags, *(flag for action in actions for flag in action.option_strings)}
        return any(word.partition("=")[0] in flags for word in line)

    def of_environment(self, line: Sequence[str]) -> Iterator[str]:
        """As in llama.cpp, the command line goes first, and a switch's variable may say no."""
        for entry in table():
            if not (name := entry.variable):
                continue
            value, opposite = os.environ.get(name, "").strip(), name.replace("_NO_", "_", 1)
            if not entry.values and opposite != name and os.environ.get(opposite, "").strip().lower() in _FALSE:
                name, value = opposite, "1"
            if not value or self._is_overruled(entry, line) or not entry_for(self._command, entry.flags[0], [value]):
                continue
            if not entry.values and value.lower() not in _TRUE + _FALSE:
                self._parser.error(f"{name} is {value!r}, and should be 1 or 0")
            if entry.values or value.lower() in _TRUE:
                yield from self.of_flag(entry.flags[0], deque([value]), name)


def parse(parser: argparse.ArgumentParser, command: str, words: Sequence[str]) -> argparse.Namespace:
    translation = _Translation(parser, command)
    line = list(translation.of_line(words))
    # llama-bench reads no variables, and our flags there are lists that they would add to.
    inherited = [] if command == "bench" else list(translation.of_environment([*words, *line]))
    arguments = parser.parse_args([*inherited, *line])
    for notice in translation.notices if sys.stderr else ():
        print(notice, file=sys.stderr)
    return arguments
