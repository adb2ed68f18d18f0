"""Translating a command line and `LLAMA_ARG_*` variables that were meant for llama.cpp into our own flags.

llama_cpp.toml lists every flag of llama.cpp with a verdict: it works here, it is ignored with a notice, or it is
refused with what to use instead. The top of that file explains its notation.
"""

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

TRUE = ("1", "on", "true", "enabled")
FALSE = ("0", "off", "false", "disabled")
_OPTIONAL_VALUE = "[X]"


class Entry(NamedTuple):
    """One line of llama_cpp.toml."""

    flags: list[str]  # These are the spellings of one flag.
    values: list[str]  # Each stands for a value. One between slashes is a pattern that the value must match.
    variable: str | None
    verdict: str  # It is "works", "ignored" or "refused".
    group: Mapping[str, Any]  # This is the line's group, with the reason and the commands that it is for.

    def suits(self, command: str, following: Sequence[str]) -> bool:
        """Whether this line applies to a command, when these words follow the flag."""
        if command not in self.group.get("for", command).split():
            return False
        patterns = [value[1:-1] for value in self.values if value.startswith("/")]
        return not patterns or bool(following and re.fullmatch(patterns[0], following[0], re.IGNORECASE))


@cache
def table() -> list[Entry]:
    text = Path(__file__).with_name("llama_cpp.toml").read_text(encoding="utf-8")
    entries = []
    for group in tomllib.loads(text)["group"]:
        (verdict,) = group.keys() & {"works", "ignored", "refused"}
        for line in group[verdict]:
            words = line.split()
            variable = None
            if words[-1].startswith("$"):
                name = words.pop().removeprefix("$")
                variable = name if name.startswith("LLAMA_") else f"LLAMA_ARG_{name}"
            flags = [word for word in words if word.startswith("-")]
            entries.append(Entry(flags, words[len(flags) :], variable, verdict, group))
    return entries


def entry_for(command: str, flag: str, following: Sequence[str]) -> Entry | None:
    return next((entry for entry in table() if flag in entry.flags and entry.suits(command, following)), None)


def parse(parser: argparse.ArgumentParser, command: str, words: Sequence[str]) -> argparse.Namespace:
    """Parse a command's words and its variables, and print a notice for each flag that is ignored."""
    translator = _Translator(parser, command)
    line = list(translator.translate_line(words))
    inherited = []
    if command != "bench":  # llama-bench reads no variables, and our flags there are lists that they would add to.
        inherited = list(translator.translate_environment([*words, *line]))
    arguments = parser.parse_args([*inherited, *line])
    if sys.stderr:
        for notice in translator.notices:
            print(notice, file=sys.stderr)
    return arguments


def translate(parser: argparse.ArgumentParser, command: str, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our words for llama.cpp's, and a notice for each flag that is ignored. No variable is read."""
    translator = _Translator(parser, command)
    line = list(translator.translate_line(words))
    return line, list(translator.notices)


class _Translator:
    """Rewrites llama.cpp's flags for one command's parser, and gathers the notices."""

    def __init__(self, parser: argparse.ArgumentParser, command: str) -> None:
        self._parser = parser
        self._command = command
        # argparse has no public way to list a parser's flags, or those that exclude each other.
        self._actions = parser._option_string_actions  # noqa: SLF001
        self._exclusive_groups = [set(group._group_actions) for group in parser._mutually_exclusive_groups]  # noqa: SLF001
        self.notices: dict[str, None] = {}  # The keys are the notices, in order and without repeats.

    def translate_line(self, words: Sequence[str]) -> Iterator[str]:
        rest = deque(words)
        while rest:
            word = rest.popleft()
            flag, equals_sign, value = word.partition("=")
            if flag.startswith("--"):
                flag = flag.replace("_", "-")
            is_known = any(flag in entry.flags for entry in table())
            if not is_known or (equals_sign and self._has_value_only_here(flag)):
                yield word
            elif equals_sign:
                unused = deque([value])
                yield from self._translate_flag(flag, unused)
                if unused:
                    self._parser.error(f"argument {flag}: it takes no value")
            else:
                yield from self._translate_flag(flag, rest)

    def translate_environment(self, line: Sequence[str]) -> Iterator[str]:
        """Yield the flags that variables stand for. As in llama.cpp, the command `line` overrules them."""
        for entry in table():
            if not entry.variable:
                continue
            name, value = _read_variable(entry, entry.variable)
            if not value or self._is_overruled(entry, line) or not entry_for(self._command, entry.flags[0], [value]):
                continue
            if not entry.values and value.lower() not in TRUE + FALSE:
                self._parser.error(f"{name} is {value!r}, and should be 1 or 0")
            if entry.values or value.lower() in TRUE:
                yield from self._translate_flag(entry.flags[0], deque([value]), name)

    def _translate_flag(self, flag: str, rest: deque[str], variable: str | None = None) -> list[str]:
        """Take a flag's values from `rest`, and return our words for it. It may have come from a `variable`."""
        entry = entry_for(self._command, flag, rest)
        if not entry:
            self._refuse_if_for_other_command(flag)
            return [flag]  # The parser judges it.
        values = self._take_values(entry, flag, rest)
        our_flag = entry.group.get("becomes", flag)
        action = self._actions.get(our_flag.partition("=")[0])
        if entry.verdict == "works" and action:
            if our_flag != flag or not values:
                return [our_flag]
            if action.nargs == "+" or values[0] in ("", "--"):
                return [flag, *values]
            # When it is joined to its flag, a value may start with a dash.
            return [f"{max(action.option_strings, key=len)}={values[0]}"]

        verdict_depends_on_value = bool(entry.values) and entry.values[0].startswith("/")
        quoted = variable or (" ".join([flag, *values]) if verdict_depends_on_value else flag)
        if entry.verdict == "refused" or (not variable and "elsewhere" in entry.group):
            self._parser.error(f"{quoted} is not supported: {entry.group.get('why') or entry.group['elsewhere']}")
        # A variable that another command reads, such as the server's port, needs no notice.
        if entry.verdict == "ignored" or not variable:
            reason = entry.group.get("why", "this command has no use for it")
            self.notices[f"note: {quoted} is ignored: {reason}"] = None
        return []

    def _take_values(self, entry: Entry, flag: str, rest: deque[str]) -> list[str]:
        values = []
        for kind in entry.values:
            if kind == _OPTIONAL_VALUE:
                if rest and not rest[0].startswith("-"):
                    values.append(rest.popleft())
            elif rest:
                values.append(rest.popleft())
            else:
                self._parser.error(f"argument {flag}: expected a value")
        return values

    def _refuse_if_for_other_command(self, flag: str) -> None:
        for entry in table():
            if flag in entry.flags and "for" in entry.group:
                command = entry.group["for"].split()[0]
                program = "syclama-bench" if command == "bench" else f"syclama {command}"
                self._parser.error(f"{flag} is not supported by this command; see `{program}`")

    def _has_value_only_here(self, flag: str) -> bool:
        """Whether our flag takes a value where llama.cpp's takes none."""
        entry = entry_for(self._command, flag, ())
        takes_value = flag in self._actions and self._actions[flag].nargs != 0
        return takes_value and entry is not None and not entry.values

    def _is_overruled(self, entry: Entry, line: Sequence[str]) -> bool:
        """Whether the command line has this flag, or one that excludes it, as -hf excludes -m."""
        actions = {self._actions[flag] for flag in entry.flags if flag in self._actions}
        for group in self._exclusive_groups:
            if actions & group:
                actions |= group
        flags = {*entry.flags, *(flag for action in actions for flag in action.option_strings)}
        return any(word.partition("=")[0] in flags for word in line)


def _read_variable(entry: Entry, name: str) -> tuple[str, str]:
    """Return the variable that counts for an entry, and its value. X=0 also turns on the switch whose name is NO_X."""
    opposite = name.replace("_NO_", "_", 1)
    if not entry.values and opposite != name and os.environ.get(opposite, "").strip().lower() in FALSE:
        return opposite, "1"
    return name, os.environ.get(name, "").strip()
