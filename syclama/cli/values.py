"""Parsers for the values of flags, in llama.cpp's spellings. Each serves as an argparse `type` or `action`."""

import argparse
import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sycl_backend import Error
from syclama.cli.console import bounded
from syclama.files import read_text
from syclama.options import LONGEST_CONTEXT, UpTo, checks

_BOOLEANS = {"true": True, "false": False}


def logit_bias(text: str) -> tuple[int, float]:
    parts = re.fullmatch(r"(\d{1,9})([+-](?:\d+\.?\d*|\.\d+)|-inf)", text.strip().lower())
    if not parts:
        raise argparse.ArgumentTypeError(f"{text!r} is not a token and its bias, such as 15043+1 or 15043-inf")
    return int(parts[1]), float(parts[2])


def metadata_overrides(text: str) -> list[tuple[str, Any]]:
    """Read KEY=TYPE:VALUE items. A comma separates two items only if another key follows it."""
    parsers: dict[str, Callable[[str], Any]] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": lambda value: _BOOLEANS[value.lower()],
    }
    pairs = []
    for item in re.split(r",(?=[\w.-]+=\w+:)", text):
        key, _, typed_value = item.partition("=")
        kind, _, value = typed_value.partition(":")
        try:
            pairs.append((key, parsers[kind.lower()](value)))
        except (KeyError, ValueError):
            raise argparse.ArgumentTypeError(f"{item!r} is not KEY=TYPE:VALUE with int, float, bool or str") from None
    return pairs


class ScaledAdapters(argparse.Action):
    """Collects LoRA adapters from `FILE:SCALE,...`, or from `FILE SCALE` as older llama.cpp has it."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        pairs = [values]
        if len(values) == 1:
            parts = (item.rpartition(":") for item in values[0].split(","))
            pairs = [(file, scale) for file, _, scale in parts]
        try:
            adapters = [(file, float(scale)) for file, scale in pairs]
        except ValueError:
            raise argparse.ArgumentError(self, f"{' '.join(values)!r} is not FILE:SCALE") from None
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *adapters])


def gpu_layers(text: str) -> float | str:
    if text.lower() in ("all", "auto"):
        return text
    return bounded(int, checks.ALL_GPU_LAYERS)(text)


def on_or_off(text: str) -> bool:
    try:
        return checks.on_or_off("it", text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def margins(text: str) -> list[float]:
    """llama.cpp takes commas or slashes between the cards' margins."""
    return [bounded(int, 0, 1 << 30)(part) for part in re.split("[,/]", text)]


def token_limit(text: str) -> float | None:
    """llama.cpp takes -1 and -2, and here both stand for no limit."""
    limit = bounded(int, -2)(text)
    return limit if limit >= 0 else None


def context_size(text: str) -> float | UpTo:
    """0 stands for the training length, which is known only once the model is open."""
    if text.strip().lower() == "max":
        return UpTo(LONGEST_CONTEXT)
    return bounded(int, 0)(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it is not a JSON object")
    return value


def from_file(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a parser that takes a file's name, and applies `parse` to the file's text."""

    def read(name: str) -> Any:
        try:
            text = read_text(Path(name))
        except Error as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if not text.strip():
            raise argparse.ArgumentTypeError(f"{name} is empty")
        return parse(text)

    return read


def unescaped(text: str) -> str:
    """Replace the escapes that llama.cpp's -e knows. A backslash before anything else stays."""

    def meaning(match: re.Match[bytes]) -> bytes:
        return codecs.decode(match[0], "unicode_escape").encode("latin-1")

    # An escape such as \xc3 stands for one byte of UTF-8, so the text is changed as bytes.
    escaped = text.encode(errors="surrogatepass")
    return re.sub(rb"\\([nrt'\"\\]|x[0-9a-fA-F]{2})", meaning, escaped).decode(errors="surrogateescape")
