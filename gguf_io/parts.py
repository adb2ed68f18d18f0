"""Handles the names of a split model's files: `model-00001-of-00003.gguf` and so on."""

import re

_PART_ENDING = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf\Z", re.ASCII)


def part_ending(number: int, count: int) -> str:
    return f"-{number:05}-of-{count:05}.gguf"


def model_stem(name: str) -> str:
    """Return a file's name without its part number and without `.gguf`."""
    return _PART_ENDING.sub("", name).removesuffix(".gguf")


def part_names(name: str) -> list[str]:
    """Return all files of the model that `name` belongs to, in order. A name with no part number stands alone."""
    match = _PART_ENDING.search(name)
    if match is None:
        return [name]
    count = int(match["count"])
    if not 1 <= int(match["number"]) <= count:
        return [name]
    stem = name[: match.start()]
    return [stem + part_ending(number, count) for number in range(1, count + 1)]
