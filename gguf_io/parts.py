"""The names of a split model's files: `model-00001-of-00003.gguf` and so on."""

import re

_PART_ENDING = re.compile(r"-(\d{5})-of-(\d{5})\.gguf\Z", re.ASCII)


def part_ending(number: int, count: int) -> str:
    return f"-{number:05}-of-{count:05}.gguf"


def model_stem(name: str) -> str:
    """What the names of all of a model's files start with."""
    return _PART_ENDING.sub("", name).removesuffix(".gguf")


def part_names(name: str) -> list[str]:
    """All files of the model that `name` belongs to, in order. A name with no part number stands alone."""
    match = _PART_ENDING.search(name)
    if match is None or not 1 <= int(match[1]) <= (count := int(match[2])):
        return [name]
    return [name[: match.start()] + part_ending(number, count) for number in range(1, count + 1)]
