"""Reads the names of files as people give them: to a flag, or typed or dropped into a terminal."""

import argparse
import csv
import os
import shlex
from contextlib import suppress


def comma_separated(text: str) -> list[str]:
    """Read a flag's value as llama.cpp does, as a row of CSV. A file whose own name has a comma needs no quotes."""
    if _exists(text):
        return [os.path.expanduser(text)]
    try:
        (names,) = csv.reader([text], strict=True)
    except csv.Error:
        raise argparse.ArgumentTypeError(f"{text!r} has a stray quote; put commas between the files") from None
    if not any(names):
        raise argparse.ArgumentTypeError("it needs the name of a file")
    return [os.path.expanduser(name) for name in names if name]


def typed_paths(text: str) -> list[str]:
    """Read what follows a chat's command: one name as it is, or names that are quoted or escaped as for a shell.

    Terminals differ in what they write for a dropped file, so the first reading whose files all exist is taken.
    """
    unquoted = text.strip("\"'")
    readings = [[text], [unquoted]]
    with suppress(ValueError):
        readings.append(shlex.split(text))
    with suppress(ValueError):  # On Windows, a backslash is part of the path.
        readings.append([word.strip("\"'") for word in shlex.split(text, posix=False)])
    for reading in readings:
        names = [_without_scheme(name) for name in reading]
        if names and all(map(_exists, names)):
            return [os.path.expanduser(name) for name in names]
    return [os.path.expanduser(unquoted)]


def _without_scheme(name: str) -> str:
    """Some terminals write a file's URL."""
    if not name.lower().startswith("file:///"):
        return name
    from urllib.request import url2pathname  # It is slow to import.

    return url2pathname(name[len("file://") :])


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))
